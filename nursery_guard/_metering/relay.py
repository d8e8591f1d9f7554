"""The meter behind a loopback port, for other programs.

Each address of a relay is `http://127.0.0.1:PORT/SECRET/NAME`. A request without the secret is
turned away unread. `NAME` chooses one of the upstreams that the relay was opened for, so a caller
cannot choose a server. The caller's headers, with its key, pass through and are kept nowhere.
"""

import hmac
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

import attrs
import httpx2
import trio

from nursery_guard import NurseryGuardError, Session
from nursery_guard._metering import refusals, wire
from nursery_guard._metering.connections import forwarded, past_own_relay
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.replies import Headers, Reply
from nursery_guard._metering.settings import meter_of
from nursery_guard._util.checks import check_type, url_fault
from nursery_guard._util.exceptions import leaves, raise_as_it_is
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.logs import logger
from nursery_guard._util.text import describe

Payer = Callable[[httpx2.Headers], AbstractAsyncContextManager[Session]]
"""Gives the session that pays for a request, for as long as the request lasts.

A `NurseryGuardError` from it is the request's refusal.
"""
Page = Callable[[bytes], Awaitable[bytes]]
"""Answers a request that the relay does not forward, such as a hook's, with JSON."""

# In seconds.
UPLOAD_TIME = 60
_CONNECT_TIME = 30
_KEEP_ALIVE = 120
"""Longer than clients keep an idle connection, so that none sends into one that is closing."""

_USUAL_UPSTREAMS = {
    "OPENAI_BASE_URL": "https://api.openai.com/v1",
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
}

_Message = dict[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


def open_relay(session: Session) -> AbstractAsyncContextManager[dict[str, str]]:
    """Meter another program's requests as the session's, for an `async with` block.

    The relay listens on loopback, and serves only callers that have its addresses, which hold a
    secret. It forwards to where `OPENAI_BASE_URL` and `ANTHROPIC_BASE_URL` point now, or else to
    OpenAI and Anthropic. The program sends its own key.

    A metered client of the same tree that is given these addresses is charged only once.

    A caller that hangs up ends its request at the provider. Leaving the block, cancelled or not,
    ends the requests that are still open, and charges for them.

    Args:
        session: Who pays.

    Returns:
        An async context manager that gives the variables to add to the program's environment.

    Raises:
        MeterError: One of those two variables is not a URL.

    Example:
        ```python
        async with open_relay(session) as environment:
            await trio.run_process(["python", "agent.py"], env=os.environ | environment)
        ```
    """
    check_type("session", session, Session)
    return _relay_for(session)


@protected_asynccontextmanager
async def _relay_for(session: Session) -> AsyncIterator[dict[str, str]]:
    meter, usual = meter_of(session), usual_upstreams(session, os.environ)
    upstreams = {name: past_own_relay(meter, url) for name, url in usual.items()}
    async with serve_relay(upstreams, lambda headers: nullcontext(session)) as relay:
        addresses = {name: relay.url(name) for name in upstreams}
        meter._relays.update({addresses[name]: url for name, url in upstreams.items()})
        try:
            yield addresses | without_proxy(os.environ)
        finally:
            for address in addresses.values():
                del meter._relays[address]


def usual_upstreams(session: Session, environment: Mapping[str, str]) -> dict[str, str]:
    """Where SDKs would send their requests without a relay, by the variable that says so."""
    upstreams = dict(_USUAL_UPSTREAMS)
    configured = meter_of(session)._providers.get("openai")
    if configured is not None and configured.base_url:
        upstreams["OPENAI_BASE_URL"] = configured.base_url
    return {name: environment.get(name) or url for name, url in upstreams.items()}


def without_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep a program from sending the relay's requests to a proxy."""
    if not {"http_proxy", "https_proxy", "all_proxy"} & {name.lower() for name in environment}:
        return {}
    given = environment.get("no_proxy") or environment.get("NO_PROXY")
    hosts = given if given == "*" else ",".join(filter(None, [given, "127.0.0.1"]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}


@protected_asynccontextmanager
async def serve_relay(
    upstreams: Mapping[str, str], payer: Payer, pages: Mapping[str, Page] = MappingProxyType({})
) -> AsyncIterator["Relay"]:
    """Serve these upstreams and pages, each under its name."""
    import hypercorn.trio  # most programs that meter never need it

    for name, url in upstreams.items():
        if fault := url_fault(url):
            raise MeterError(f"The relay cannot forward to {name}, which {fault}.")
    relay = Relay({name: httpx2.URL(url) for name, url in upstreams.items()}, payer, pages)

    class Settings(hypercorn.Config):
        def create_sockets(self) -> hypercorn.config.Sockets:
            # Its own could be inherited by a program, which would wait for ever on it if we died.
            return hypercorn.config.Sockets([], [listener], [])

    @protected
    async def serve(task_status: trio.TaskStatus[list[str]]) -> None:
        app: Any = relay.answer
        await hypercorn.trio.serve(app, settings, task_status=task_status, mode="asgi")
        raise KeyboardInterrupt  # it returns only when it has swallowed one

    settings = Settings()
    settings.errorlog = logger.getChild("relay")
    settings.include_date_header = settings.include_server_header = False
    settings.keep_alive_timeout = _KEEP_ALIVE
    settings.h11_max_incomplete_size = 2**16

    error: BaseException | None = None  # raised outside the nursery, which would wrap it in a group
    listener = socket.create_server(("127.0.0.1", 0))
    try:
        async with trio.open_nursery() as nursery:
            try:
                (relay.origin,) = await nursery.start(serve)
                yield relay
            except BaseException as raised:
                error = raised
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:  # a Ctrl-C in one of the server's tasks
        error = next(leaves(group))
    finally:
        listener.close()
    if error is not None:
        raise_as_it_is(error)


class _TurnedAway(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@protected
@attrs.define(repr=False)
class Relay:
    _upstreams: Mapping[str, httpx2.URL]
    _payer: Payer
    _pages: Mapping[str, Page]
    origin: str = ""
    _secret: str = attrs.Factory(lambda: secrets.token_hex(16))

    def url(self, name: str) -> str:
        return f"{self.origin}/{self._secret}/{name}"

    async def answer(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        """The ASGI application."""
        if scope["type"] == "lifespan":
            while True:
                await send({"type": f"{(await receive())['type']}.complete"})
        if scope["type"] == "websocket":  # Codex tries one first, and takes this as a clear no
            await send({"type": "websocket.http.response.start", "status": 426, "headers": []})
            await send({"type": "websocket.http.response.body", "body": b""})
            return
        try:
            name, path = self._route(scope["raw_path"])
            content = await _read_body(receive)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_cancel_on_hang_up, receive, nursery.cancel_scope)
                if name in self._pages:
                    page = await self._pages[name](content)
                    await _send_whole(send, 200, [(b"content-type", b"application/json")], page)
                else:
                    await self._forward(scope, self._upstreams[name], path, content, send)
                nursery.cancel_scope.cancel()
        except _TurnedAway as why:
            await _send_refusal(send, why.status, str(why))

    def _route(self, raw_path: bytes) -> tuple[str, bytes]:
        """The name in a request's path, and all that follows it."""
        _, secret, name, *rest = (raw_path + b"//" * (raw_path.count(b"/") < 2)).split(b"/")
        if not hmac.compare_digest(secret, self._secret.encode()):
            raise _TurnedAway(403, "This relay serves only the program that it was opened for.")
        path, text = b"".join(b"/" + part for part in rest), name.decode("latin-1")
        climbs = ".." in unquote(path).replace("\\", "/").split("/")
        if climbs or not path.isascii() or not (text in self._upstreams or text in self._pages):
            raise _TurnedAway(404, "This relay was not opened for that address.")
        return text, path

    async def _forward(
        self, scope: _Message, upstream: httpx2.URL, path: bytes, content: bytes, send: _Send
    ) -> None:
        headers = httpx2.Headers(scope["headers"])
        headers["host"] = upstream.netloc.decode()
        # Codex retries a 402, and shows a 400 at once.
        status = 400 if "thread-id" in headers else refusals.STATUS
        try:
            request = wire.WireRequest(
                method=scope["method"],
                url=forwarded(upstream, path, scope["query_string"]),
                headers=headers,
                content=content,
                timeout={"connect": _CONNECT_TIME},
            )
            async with self._payer(headers) as session:
                reply = await wire.send(session, request, in_helper=True)
                try:
                    await _pass_on(reply, send, status)
                finally:
                    await reply.aclose()
        except NurseryGuardError as refusal:
            await _send_refusal(send, status, str(refusal))
        except (httpx2.InvalidURL, UnicodeError):
            await _send_refusal(send, 400, "The request's address is not a URL.")
        except httpx2.RequestError as error:  # this may pass, so the caller may try again
            why = f"The relay got no answer from {upstream.host}: {describe(error)}"
            await _send_whole(send, 502, [(b"content-type", b"text/plain")], why.encode())


async def _read_body(receive: _Receive) -> bytes:
    body = bytearray()
    with trio.move_on_after(UPLOAD_TIME):
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > wire.MOST_BYTES:
                limit = f"the limit of {wire.MOST_BYTES:,} bytes"
                raise _TurnedAway(413, f"The request is larger than {limit}.")
            if not message.get("more_body"):
                return bytes(body)
    raise _TurnedAway(408, f"The request did not arrive whole within {UPLOAD_TIME} s.")


async def _cancel_on_hang_up(receive: _Receive, scope: trio.CancelScope) -> None:
    await receive()  # after the body, nothing else can come
    scope.cancel()


async def _pass_on(reply: Reply, send: _Send, refusal_status: int) -> None:
    assert reply.status is not None
    is_refusal = reply.status == refusals.STATUS and refusals.MARK in reply.headers
    status, piece = refusal_status if is_refusal else reply.status, reply.read_nowait()
    if reply.is_spent:
        await _send_whole(send, status, reply.headers, piece)
        return
    await send({"type": "http.response.start", "status": status, "headers": reply.headers})
    try:
        while piece or (piece := await reply.read()):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            piece = b""
    except httpx2.RequestError:
        return  # the server then drops the connection, so the caller sees that the reply broke off
    await send({"type": "http.response.body"})


async def _send_refusal(send: _Send, status: int, message: str) -> None:
    await _send_whole(send, status, refusals.HEADERS, refusals.body(message))


async def _send_whole(send: _Send, status: int, headers: Headers, body: bytes) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})
