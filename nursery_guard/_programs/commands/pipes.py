"""A program's three pipes."""

import contextlib
import os
from collections.abc import Callable

import trio
from trio.lowlevel import FdStream

from nursery_guard._util.interrupts import protected

_LARGEST_PIPE = 1 << 20


def open_pipe(
    ours: contextlib.ExitStack, theirs: contextlib.ExitStack, *, we_write: bool
) -> tuple[FdStream, int]:
    """Return our end and the program's. Each is closed with its own stack."""
    read_end, write_end = os.pipe()
    our_end, their_end = (write_end, read_end) if we_write else (read_end, write_end)
    theirs.callback(os.close, their_end)
    return ours.enter_context(contextlib.closing(FdStream(our_end))), their_end


@protected
async def feed(pipe: FdStream, data: bytes) -> None:
    """Write it all, unless the program does not want it. The pipe is closed, even by a cancel."""
    with contextlib.closing(pipe), contextlib.suppress(trio.BrokenResourceError):
        await pipe.send_all(data)


@protected
class PipeReader:
    """Empties a pipe until it closes or `stop` is called."""

    def __init__(self, pipe: FdStream, take: Callable[[bytes], None]) -> None:
        self._pipe = pipe
        self._take = take
        self._scope = trio.CancelScope(shield=True)
        self.ended = trio.Event()

    async def run(self) -> None:
        """This ignores a cancel, since a program that is told to stop may have last words."""
        with self._scope, contextlib.closing(self._pipe):
            try:
                async for chunk in self._pipe:
                    self._take(bytes(chunk))
            except trio.Cancelled:
                # Take what is there and no more: a process that escaped may write for ever.
                with contextlib.suppress(BlockingIOError):
                    self._take(os.read(self._pipe.fileno(), _LARGEST_PIPE))
                raise
        self.ended.set()

    def stop(self) -> None:
        self._scope.cancel()
