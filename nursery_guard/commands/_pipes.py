"""A program's three pipes, and what is kept of its output."""

import codecs
import contextlib
import io
import os
from collections.abc import Callable

import trio

from nursery_guard import Session
from nursery_guard._util.keys import Keys

MAX_OUTPUT = 10_000_000
"""Bytes of standard output."""
STDERR_TAIL = 4000
"""Bytes."""
_SHORT = 10_000
"""Up to this many bytes, the partial result is renewed at every read."""
_LARGEST_PIPE = 1 << 20


async def feed(pipe: trio.abc.SendStream | None, data: bytes) -> None:
    """Write it all, unless the program does not want it. The pipe is closed, even by a cancel."""
    assert pipe is not None
    async with pipe:
        with contextlib.suppress(trio.BrokenResourceError):
            await pipe.send_all(data)


class Reader:
    """Empties a pipe until it closes or `stop` is called."""

    def __init__(self, pipe: trio.abc.ReceiveStream | None, take: Callable[[bytes], None]) -> None:
        assert isinstance(pipe, trio.lowlevel.FdStream)
        self._pipe, self._take = pipe, take
        self._scope = trio.CancelScope(shield=True)
        self.ended = trio.Event()

    async def run(self) -> None:
        """This ignores a cancel, since a program that is told to stop may have last words."""
        with self._scope, contextlib.closing(self._pipe):
            try:
                async for chunk in self._pipe:
                    self._take(bytes(chunk))
            except trio.Cancelled:
                # Take what is there and no more: one that left the group may write for ever.
                with contextlib.suppress(BlockingIOError):
                    self._take(os.read(self._pipe.fileno(), _LARGEST_PIPE))
                raise
        self.ended.set()

    def stop(self) -> None:
        self._scope.cancel()


class Output:
    """The start of standard output and the end of standard error. Each is a sign of life."""

    def __init__(self, session: Session, keys: Keys, on_overflow: Callable[[], None]) -> None:
        self._session, self._keys, self._on_overflow = session, keys, on_overflow
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = io.StringIO()
        self._size = self._reported = 0
        self._tail = b""

    @property
    def overflowed(self) -> bool:
        return self._size > MAX_OUTPUT

    @property
    def stderr(self) -> str:
        return self._keys.hide(self._tail.decode(errors="replace"))

    def take_stdout(self, chunk: bytes) -> None:
        self._text.write(self._decoder.decode(chunk[: max(0, MAX_OUTPUT - self._size)]))
        self._size += len(chunk)
        if self.overflowed:
            self._on_overflow()
        elif 0 < self._size <= _SHORT or self._size > self._reported * 1.1:
            # Each report is a copy, so only a growing gap between them keeps the cost linear.
            self._reported = self._size
            self._session.heartbeat(self._keys.hide_in_unfinished(self._text.getvalue()))
        else:
            self._session.heartbeat()

    def take_stderr(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-STDERR_TAIL:]
        self._session.heartbeat()

    def finish(self) -> str:
        """Give all the text, and make it the partial result, in case this end is not a success."""
        if text := self._keys.hide(self._text.getvalue() + self._decoder.decode(b"", final=True)):
            self._session.heartbeat(text)
        return text
