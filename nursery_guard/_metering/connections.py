"""HTTP connections. The trees of a trio run share them, and the last of those closes them."""

import functools
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any

import attrs
import httpx2
import trio
from trio.lowlevel import RunVar

from nursery_guard import Session
from nursery_guard._metering.settings import Meter, upward
from nursery_guard._util.interrupts import protected

_KEEP_ALIVE = 4
"""Seconds. vLLM and llama.cpp close an idle connection at 5, and a request sent then is lost."""

_PLAIN = (str, int, tuple, httpx2.Limits, type(None))
"""The options whose `repr` says all that there is to them."""

_usual_ssl_context = functools.cache(httpx2.create_ssl_context)


@attrs.frozen
class Network:
    """How to reach servers: the options of an httpx2 client that concern its connections."""

    key: str = ""
    """Requests with the same key share their connections."""
    options: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Network":
        """Equal options get one key, so that a client for each request does not add a pool."""
        if not options:
            return cls()
        is_plain = all(isinstance(value, _PLAIN) for value in options.values())
        return cls(repr(sorted(options.items())) if is_plain else uuid.uuid4().hex, options)


class Upload(httpx2.AsyncByteStream):
    """A request's body, which knows whether the connection ever asked for it."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.was_read = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._left = [self.content]
        return self

    async def __anext__(self) -> bytes:
        self.was_read = True
        if not self._left:
            raise StopAsyncIteration
        return self._left.pop()


def forwarded(upstream: httpx2.URL, path: bytes, query: bytes) -> httpx2.URL:
    """Where a relay sends a request that has this path and query after the upstream's name."""
    path = upstream.raw_path.partition(b"?")[0].rstrip(b"/") + path
    query = b"&".join(filter(None, [upstream.query, query]))
    return upstream.copy_with(raw_path=(path or b"/") + (query and b"?" + query))


def other_origin(response: httpx2.Response, url: httpx2.URL) -> str | None:
    """Where the response to a request to `url` redirects, if that is another server."""
    if not response.has_redirect_location:
        return None
    there = url.join(response.headers["location"])
    is_same = (there.scheme, there.host, there.port) == (url.scheme, url.host, url.port)
    return None if is_same else f"{there.scheme}://{there.netloc.decode()}{there.path}"


def past_own_relay(meter: Meter, url: str) -> str:
    """A request that is metered already must skip its tree's relay, which would charge it again."""
    for address, upstream in meter._relays.items():
        if url.startswith(address):
            path, _, query = url.removeprefix(address).encode().partition(b"?")
            return str(forwarded(httpx2.URL(upstream), path, query))
    return url


@attrs.frozen
class _Pool:
    client: httpx2.AsyncClient
    trees: set[Session] = attrs.Factory(set)
    unused: trio.Event = attrs.Factory(trio.Event)


_pools: RunVar[dict[str, _Pool] | None] = RunVar("pools of connections", default=None)


@protected
def connections_of(session: Session, network: Network) -> httpx2.AsyncClient:
    pools = _pools.get()
    if pools is None:
        _pools.set(pools := {})
    pool = pools.get(network.key)
    if pool is None:
        pool = pools[network.key] = _Pool(_new_client(network.options))
        # A system task, because a tree would wait for a task of its own before it ended.
        trio.lowlevel.spawn_system_task(_close_when_unused, pool)
    *_, outermost = upward(session)
    if outermost not in pool.trees:
        pool.trees.add(outermost)
        outermost.on_end(functools.partial(_leave, pools, network.key, outermost))
    return pool.client


def _new_client(options: Mapping[str, Any]) -> httpx2.AsyncClient:
    limits = httpx2.Limits(
        max_connections=None, max_keepalive_connections=None, keepalive_expiry=_KEEP_ALIVE
    )
    # Options change the SSL context that they are given, as by adding a client's certificate.
    given: Mapping[str, Any] = options or {"verify": _usual_ssl_context()}
    return httpx2.AsyncClient(**{"limits": limits, **given})


@protected
def _leave(pools: dict[str, _Pool], key: str, tree: Session) -> None:
    pools[key].trees.remove(tree)
    if not pools[key].trees:
        pools.pop(key).unused.set()


@protected
async def _close_when_unused(pool: _Pool) -> None:
    try:
        await pool.unused.wait()
    finally:
        with trio.CancelScope(shield=True):
            await pool.client.aclose()
