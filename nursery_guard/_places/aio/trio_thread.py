"""The trio thread that all of a process's asyncio code shares. It runs while it has users."""

import asyncio
import contextvars
import os
import queue
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import trio

from nursery_guard import Capacity, open_session
from nursery_guard._places.crossing.call_client import CallClient
from nursery_guard._places.crossing.call_server import PATIENCE, CallServer
from nursery_guard._policy.quota import unlimited
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected_contextmanager

under_shared_thread = contextvars.ContextVar("under the shared trio thread", default=False)
"""Whether this code runs in that thread, or was started from it."""

_unlimited: weakref.WeakKeyDictionary[object, Capacity] = weakref.WeakKeyDictionary()
"""By event loop. It keeps providers' pauses between two blocks, while the thread is gone."""


class _Resolver(trio.abc.HostnameResolver):
    """Looks names up in threads that end. Trio's own way would leave an idle thread behind."""

    async def getaddrinfo(
        self,
        host: bytes | None,
        port: bytes | str | int | None,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        query = host, port, family, type, proto, flags
        return await run_blocking(socket.getaddrinfo, *query, abandon=True)

    async def getnameinfo(
        self, sockaddr: tuple[str, int] | tuple[str, int, int, int], flags: int
    ) -> tuple[str, str]:
        return await run_blocking(socket.getnameinfo, sockaddr, flags, abandon=True)


class _TrioThread:
    def __init__(self) -> None:
        self._unlimited = _unlimited.setdefault(asyncio.get_running_loop(), Capacity(default=None))
        self.users = 0
        started: queue.SimpleQueue[CallClient | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.Context().run,  # or the first user's variables would reach them all
            args=(self._main, started),
            name="nursery_guard.aio",
            daemon=True,
        )
        self._thread.start()
        client = started.get()
        if isinstance(client, BaseException):
            raise client
        self.client = client

    def _main(self, started: queue.SimpleQueue[CallClient | BaseException]) -> None:
        try:
            trio.run(self._serve, started)
        except OSError as error:  # such as having no file descriptor left for the event loop
            started.put(error)

    async def _serve(self, started: queue.SimpleQueue[CallClient | BaseException]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        under_shared_thread.set(True)
        trio.socket.set_custom_hostname_resolver(_Resolver())
        unlimited.set(self._unlimited)
        async with open_session(capacity=self._unlimited):  # this resumes its pauses
            pass
        self._server = CallServer()
        self._empty = trio.Event()
        client = CallClient.to_thread(self._token, self._server.receive)
        self._server.send = client.receive
        async with trio.open_nursery() as nursery:
            self._server.open(nursery.start_soon)
            started.put(client)
            await self._empty.wait()

    def stop(self) -> None:
        self._token.run_sync_soon(self._server.close, self._empty.set)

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
def client_of_shared_thread() -> Iterator[CallClient]:
    """Start the thread if need be. The last user to leave ends it."""
    with _shared.lock:
        thread = _shared.thread = _shared.thread or _TrioThread()
        thread.users += 1
    try:
        yield thread.client
    finally:
        with _shared.lock:
            thread.users -= 1
            last = thread.users == 0 and thread is _shared.thread
            if last:
                _shared.thread = None
                thread.stop()
        if last:
            thread.join()
