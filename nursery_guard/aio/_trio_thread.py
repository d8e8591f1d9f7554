"""The trio thread that all of a process's asyncio code shares. It runs while it has users."""

import contextvars
import os
import queue
import threading
from collections.abc import Iterator

import trio

from nursery_guard._crossing.desk import PATIENCE, Desk
from nursery_guard._crossing.line import Line
from nursery_guard._util.interrupts import protected_contextmanager
from nursery_guard.aio._resolver import Resolver

under_shared_thread = contextvars.ContextVar("under the shared trio thread", default=False)
"""Whether this code runs in that thread, or was started from it."""


class _TrioThread:
    def __init__(self) -> None:
        self.users = 0
        started: queue.SimpleQueue[Line | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.Context().run,  # or the first user's variables would reach them all
            args=(self._main, started),
            name="nursery_guard.aio",
            daemon=True,
        )
        self._thread.start()
        line = started.get()
        if isinstance(line, BaseException):
            raise line
        self.line = line

    def _main(self, started: queue.SimpleQueue[Line | BaseException]) -> None:
        try:
            trio.run(self._serve, started)
        except OSError as error:  # such as having no file descriptor left for the event loop
            started.put(error)

    async def _serve(self, started: queue.SimpleQueue[Line | BaseException]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        under_shared_thread.set(True)
        trio.socket.set_custom_hostname_resolver(Resolver())
        self._desk = Desk()
        self._empty = trio.Event()
        line = Line.to_thread(self._token, self._desk.receive)
        self._desk.send = line.receive
        async with trio.open_nursery() as nursery:
            self._desk.open(nursery.start_soon)
            started.put(line)
            await self._empty.wait()

    def stop(self) -> None:
        self._token.run_sync_soon(self._desk.close, self._empty.set)

    def join(self) -> None:
        """The thread has nothing left to do, so this holds a loop up only for a moment.

        The exception is a user whom the collector closes, because its loop was abandoned. Its
        tree may never end, and the collector may be running in this very thread.
        """
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=PATIENCE)


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # the collector may close an abandoned user at any moment
        self.thread: _TrioThread | None = None


_shared = _Shared()
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=lambda: _Shared.__init__(_shared))


@protected_contextmanager
def line_to_shared_thread() -> Iterator[Line]:
    """Start the thread if need be. The last user to leave ends it."""
    with _shared.lock:
        thread = _shared.thread = _shared.thread or _TrioThread()
        thread.users += 1
    try:
        yield thread.line
    finally:
        with _shared.lock:
            thread.users -= 1
            last = thread.users == 0 and thread is _shared.thread
            if last:
                _shared.thread = None
                thread.stop()
        if last:
            thread.join()
