"""The HTTP connections of a tree. Trees inside it share them, and they close with it."""

import functools
from collections.abc import AsyncIterator, Mapping
from typing import Any

import attrs
import httpx2
import trio

from nursery_guard import Session, SessionLocal
from nursery_guard._metering.settings import upward
from nursery_guard._util.interrupts import protected

_KEEP_ALIVE = 4
"""Seconds. vLLM and llama.cpp close an idle connection at 5, and a request sent then is lost."""

_ssl_context = functools.cache(httpx2.create_ssl_context)
_clients = SessionLocal[dict[str, httpx2.AsyncClient]]("HTTP clients", factory=lambda root: {})


@attrs.frozen
class Network:
    """How to reach servers: the options of an httpx2 client that concern its connections."""

    key: str = ""
    """Requests with the same key share their connections."""
    options: Mapping[str, Any] = attrs.Factory(dict)


class Upload(httpx2.AsyncByteStream):
    """A request's body, which knows whether the connection ever asked for it."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.was_read = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._left = [self._content]
        return self

    async def __anext__(self) -> bytes:
        self.was_read = True
        if not self._left:
            raise StopAsyncIteration
        return self._left.pop()


@protected
def connections_of(session: Session, network: Network) -> httpx2.AsyncClient:
    *_, outermost = upward(session)
    clients = _clients.get(outermost)
    if network.key not in clients:
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=_KEEP_ALIVE
        )
        options = {"verify": _ssl_context(), "limits": limits, **network.options}
        clients[network.key] = httpx2.AsyncClient(**options)
        ended = trio.Event()
        outermost.on_end(ended.set)
        # A system task, because the tree would wait for a task of its own before it ended.
        trio.lowlevel.spawn_system_task(_close_after, ended, clients[network.key])
    return clients[network.key]


@protected
async def _close_after(ended: trio.Event, client: httpx2.AsyncClient) -> None:
    try:
        await ended.wait()
    finally:
        with trio.CancelScope(shield=True):
            await client.aclose()
