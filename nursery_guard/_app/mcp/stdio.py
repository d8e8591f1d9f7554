"""Standard input and output as the connection.

The SDK reads and writes in threads that it waits for, so a client that is silent, or has stopped
reading, would keep the process alive after SIGTERM. These threads are left behind instead.
"""

import os
from collections.abc import Callable
from typing import IO, TypeVar

import anyio
import trio
from mcp.server.stdio import stdio_server

from nursery_guard import RootSession
from nursery_guard._app.mcp.server import serve
from nursery_guard._util.interrupts import protected
from nursery_guard.tools import Toolset

T = TypeVar("T")

FLUSH_WITHIN = 0.5
"""Seconds for the last answers to leave, once the client has closed its side."""


@protected
async def serve_stdio(
    root: RootSession, toolset: Toolset, *, reply_within: float | None = None
) -> None:
    """Serve until the connection closes, then cancel the tree. This keeps both streams for good.

    Cancelling this drops any answer that has not been written.
    """
    with open(os.devnull, "rb") as nothing:  # noqa: ASYNC230 (it cannot block)
        stdin, stdout = _claim(0, "r", instead=nothing.fileno()), _claim(1, "w", instead=2)
    with trio.CancelScope() as connection:
        async with stdio_server(_Wire(stdin, connection), _Wire(stdout, connection)) as streams:
            await serve(root, toolset, streams, reply_within)
            # The tree must not wait for the last answers: the client may be about to kill us.
            connection.deadline = trio.current_time() + FLUSH_WITHIN
            connection.shield = True
            root.cancel()
    root.cancel()


def _claim(fd: int, mode: str, *, instead: int) -> IO[str]:
    """Move a stream out of reach of stray prints and of child processes."""
    private = os.dup(fd)
    os.dup2(instead, fd)
    # Never closed, because a thread may still be blocked on it.
    # Buffered by the line, since the collector would wait for the client to take what is left.
    return open(
        private, mode, buffering=1, encoding="utf-8", errors="replace", newline="\n", closefd=False
    )


class _Wire(anyio.AsyncFile[str]):
    """The part of a file that the SDK uses. An error cancels the connection."""

    def __init__(self, file: IO[str], connection: trio.CancelScope) -> None:
        super().__init__(file)
        self._connection = connection
        self._own = trio.CapacityLimiter(1)  # so that a tree's file work cannot hold it up

    async def readline(self) -> str:
        return await self._in_thread(self.wrapped.readline) or ""

    async def write(self, b: object) -> int:
        return await self._in_thread(lambda: self.wrapped.write(str(b))) or 0

    async def flush(self) -> None:
        await self._in_thread(self.wrapped.flush)

    async def _in_thread(self, fn: Callable[[], T]) -> T | None:
        try:
            return await trio.to_thread.run_sync(fn, abandon_on_cancel=True, limiter=self._own)
        except OSError:
            self._connection.cancel()
            return None
