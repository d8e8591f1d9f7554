"""httpx2 clients that hand each request to its session's trio thread, where `wire` sends it.

So one client works on trio, on asyncio and in threads alike, and holds no connection itself.
"""

import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

import attrs
import httpx2
import trio

from nursery_guard import Session, SessionClosedError, current_session
from nursery_guard._metering import refusals, wire
from nursery_guard._metering.connections import Network
from nursery_guard._metering.receiver import LONGEST_SILENCE
from nursery_guard._metering.replies import Headers, Reply, open_replies
from nursery_guard._places import aio
from nursery_guard._places.portals import as_async, as_blocking, current_portal
from nursery_guard._util.interrupts import protected
from nursery_guard.portals import BlockingPortal, Portal

Owner = Session | Portal | BlockingPortal

NO_TREE = (
    "This request belongs to no tree, so it was not sent. Make it inside open_session() or "
    "aio.open_session(). In a thread or task that did not inherit that context, give the client "
    "its session or portal, as in client(session)."
)
_OTHER_LOOP = (
    "This request was not sent, because its event loop has no way to the tree's thread. Start "
    "that code with in_thread or on_asyncio from nursery_guard.portals, or use client()."
)
_TIMEOUT = httpx2.Timeout(LONGEST_SILENCE, connect=5)
"""httpx2's own default of five seconds is too short for a model."""
_OF_THE_NETWORK = {
    *("verify", "cert", "proxy", "trust_env", "http1", "http2", "limits", "transport", "mounts")
}


def async_client(session: Owner | None = None, **options: Any) -> httpx2.AsyncClient:
    """Make an HTTP client whose model requests are metered, for code on trio or asyncio.

    Each request waits at the gate, keeps to the budgets over its session, and is charged. A
    refusal comes back as a 402 reply, which SDKs do not retry. Cancelling a request, or closing
    its stream, ends it at the provider and charges for what was used.

    Requests are sent by the tree's trio thread, on connections that close with the tree. So the
    client can be made at import, be used in any number of trees, and needs no closing.

    Args:
        session: The session, or the portal of the session, that pays for every request. With
            None, each request belongs to the session in which it is made.
        **options: Those of `httpx2.AsyncClient`. By default, `timeout` is ten minutes and
            redirects are followed. A `transport` must work on trio. In another process, the
            options that concern connections must be picklable.

    Raises:
        TypeError: `session` is neither a session nor a portal, or an option is not known.

    Example:
        ```python
        gpt = AsyncOpenAI(http_client=async_client())
        ```
    """
    return httpx2.AsyncClient(transport=_Transport.taking(session, options), **options)


def client(session: Owner | None = None, **options: Any) -> httpx2.Client:
    """Do as `async_client` does, for blocking code in a thread, a process or an actor.

    When its subagent is told to stop, a request ends at once, and raises the place's cancel.

    Args:
        session: As for `async_client`.
        **options: Those of `httpx2.Client`, except that a `transport` must work on trio.

    Raises:
        TypeError: As for `async_client`.

    Example:
        ```python
        claude = Anthropic(http_client=client())
        ```
    """
    return httpx2.Client(transport=_Transport.taking(session, options), **options)


# What runs in the tree's thread. Another process can hold only a number for a reply.

_numbers = itertools.count()


@attrs.frozen
class _Beginning:
    status: int
    headers: Headers
    content: bytes
    number: int | None
    """Under which the rest can be read, if there may be more."""

    @classmethod
    def of(cls, reply: Reply, number: int | None = None) -> "_Beginning":
        assert reply.status is not None
        return cls(reply.status, reply.headers, reply.read_nowait(), number)


@protected
async def _begin(session: Session, request: wire.WireRequest) -> _Beginning:
    if not session.is_in_this_thread:
        raise SessionClosedError(_OTHER_LOOP)
    reply = await wire.send(session, request)
    beginning = _Beginning.of(reply)
    if reply.is_spent:
        return beginning
    number = next(_numbers)
    open_replies.get(session)[number] = reply
    return attrs.evolve(beginning, number=number)


@protected
async def _read(session: Session, number: int) -> bytes:
    reply, piece = open_replies.get(session).get(number), b""
    if reply is None:  # another thread or task has closed it
        raise httpx2.ReadError("the reply was closed")
    try:
        piece = await reply.read()
        return piece
    finally:
        if not piece:
            await _close(session, number)


@protected
async def _close(session: Session, number: int) -> None:
    reply = open_replies.get(session).pop(number, None)
    if reply is not None:
        await reply.aclose()


# What runs in the caller


@attrs.frozen
class _Transport(httpx2.AsyncBaseTransport, httpx2.BaseTransport):
    _bound: Owner | None
    _network: Network
    _token: trio.lowlevel.TrioToken | None
    """The trio run of a bound session, for threads that trio did not start."""

    @classmethod
    def taking(cls, session: Owner | None, options: dict[str, Any]) -> "_Transport":
        """Move the options that concern connections out of `options`."""
        if not isinstance(session, Owner | None):
            raise TypeError(f"session must be a session or a portal, not {session!r}")
        options.setdefault("timeout", _TIMEOUT)
        options.setdefault("follow_redirects", True)  # as the SDKs' own clients do
        taken = {name: options.pop(name) for name in _OF_THE_NETWORK & options.keys()}
        for transport in [taken.get("transport"), *(taken.get("mounts") or {}).values()]:
            if not isinstance(transport, httpx2.AsyncBaseTransport | None):
                raise TypeError(f"a transport must be async, since trio runs it: {transport!r}")
        is_at_home = isinstance(session, Session) and trio.lowlevel.in_trio_run()
        token = trio.lowlevel.current_trio_token() if is_at_home else None
        return cls(session, Network.of(taken), token)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        owner = self._owner()
        if owner is None:
            return _refused(NO_TREE)
        call: Callable[..., Awaitable[Any]]
        if not isinstance(owner, Session):
            call = as_async(owner).call
        elif trio.lowlevel.in_trio_run():
            call = lambda fn, *args: fn(owner, *args)  # noqa: E731
        else:
            call = lambda fn, *args: aio.run(fn, owner, *args)  # noqa: E731
        try:
            beginning = await call(_begin, self._as_data(request, await request.aread()))
        except SessionClosedError as error:
            return _refused(str(error))
        return _response(beginning, call)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        owner = self._owner()
        if owner is None:
            return _refused(NO_TREE)
        if trio.lowlevel.in_trio_run():
            return _refused("A blocking client would block this trio thread. Use async_client().")
        call: Callable[..., Any]
        if isinstance(owner, Session):
            call = functools.partial(self._call_from_thread, owner)
        else:
            call = as_blocking(owner).call
        try:
            beginning = call(_begin, self._as_data(request, request.read()))
        except SessionClosedError as error:
            return _refused(str(error))
        return _response(beginning, call)

    def _call_from_thread(self, session: Session, fn: Callable[..., Any], *args: Any) -> Any:
        try:
            trio.from_thread.check_cancelled()
        except RuntimeError:  # trio did not start this thread
            if self._token is None:
                raise SessionClosedError(NO_TREE) from None
            try:
                return trio.from_thread.run(fn, session, *args, trio_token=self._token)
            except trio.RunFinishedError:
                raise SessionClosedError(NO_TREE) from None
        return trio.from_thread.run(fn, session, *args)

    def _owner(self) -> Owner | None:
        if self._bound is not None:
            return self._bound
        with suppress(RuntimeError):
            session = current_session()
            return session if session.is_in_this_thread else current_portal() or session
        return current_portal()

    def _as_data(self, request: httpx2.Request, content: bytes) -> wire.WireRequest:
        return wire.WireRequest(
            method=request.method,
            url=request.url,
            headers=request.headers,
            is_ready=True,
            content=content,
            timeout=request.extensions.get("timeout", {}),
            network=self._network,
        )


def _refused(message: str) -> httpx2.Response:
    reply = Reply()
    refusals.refuse(reply, message)
    return _response(_Beginning.of(reply), _close)


def _response(beginning: _Beginning, call: Callable[..., Any]) -> httpx2.Response:
    body = _Body(beginning.content, beginning.number, call)
    return httpx2.Response(beginning.status, headers=beginning.headers, stream=body)


@attrs.define
class _Body(httpx2.AsyncByteStream, httpx2.SyncByteStream):
    """`_call` is async for an async client, and blocks for a blocking one."""

    _first: bytes
    _number: int | None
    _call: Callable[..., Any]

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        while self._number is not None and (piece := self._call(_read, self._number)):
            yield piece
        self._number = None

    def close(self) -> None:
        if self._number is not None and not trio.lowlevel.in_trio_run():  # the collector may ask
            with suppress(SessionClosedError):
                self._call(_close, self._number)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        piece, self._first = self._first, b""
        if not piece and self._number is not None:
            piece = await self._call(_read, self._number)
        if not piece:
            self._number = None
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        if self._number is not None:
            with suppress(SessionClosedError):
                await self._call(_close, self._number)
