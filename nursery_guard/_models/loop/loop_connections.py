"""The HTTP client of one tree, whose connections all of its loops share.

The client is made for a request, and closed once it has been idle for as long as a connection is
kept. So it needs no word of the tree's end.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import trio

from nursery_guard import Session, SessionLocal
from nursery_guard._models.loop.endpoints import Endpoint
from nursery_guard._models.loop.routes import Receive
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected

if TYPE_CHECKING:
    from nursery_guard._models.loop.http import HttpClient

KEEP_ALIVE = 4
"""Seconds. vLLM and llama.cpp close an idle connection at 5, and a request sent then is lost."""


@protected
class Connections:
    def __init__(self) -> None:
        self._client: HttpClient | None = None
        self._setting_up = trio.Lock()
        self._requests = 0
        self._idle = trio.CancelScope()

    async def open(self) -> HttpClient:
        """Make the client if there is none. The first time, that can take a second."""
        if self._client is not None:
            return self._client
        async with self._setting_up:
            if self._client is None:
                self._client = await run_blocking(_new_client, abandon=True)
                # A system task, because the tree would wait for a task of its own before it ended.
                trio.lowlevel.spawn_system_task(self._close_when_idle, self._client)
                self._restart_idle_clock()
            return self._client

    async def post(self, endpoint: Endpoint, body: dict[str, Any], receive: Receive) -> None:
        """Be a transport."""
        self._requests += 1
        self._restart_idle_clock()
        try:
            client = await self.open()
            await client.post(endpoint, body, receive)
        finally:
            self._requests -= 1
            self._restart_idle_clock()

    def _restart_idle_clock(self) -> None:
        self._idle.deadline = math.inf if self._requests else trio.current_time() + KEEP_ALIVE

    async def _close_when_idle(self, client: HttpClient) -> None:
        try:
            while True:
                with self._idle:
                    await trio.sleep_forever()
                self._idle = trio.CancelScope()
                if not self._requests:  # one may have begun just as the time ran out
                    break
        finally:
            self._client = None
            with trio.CancelScope(shield=True):
                await client.aclose()


def _new_client() -> HttpClient:
    """The import and the certificates take long enough to hold up other tasks."""
    from nursery_guard._models.loop.http import HttpClient

    return HttpClient(KEEP_ALIVE)


_connections = SessionLocal("HTTP connections", factory=lambda root: Connections())


def connections_of(session: Session) -> Connections:
    return _connections.get(session.root)
