"""Chat completions over HTTP. This is the only module that needs httpx2."""

import functools
import json
import math
import os
import ssl
from contextlib import aclosing, suppress
from typing import Any, Self

import httpx2
import trio

from nursery_guard._metering import error_fields
from nursery_guard._models.loop.endpoints import Endpoint
from nursery_guard._models.loop.routes import Receive
from nursery_guard._models.loop.sse import EventSplitter
from nursery_guard._util.text import describe

MOST_BYTES = 128 * 2**20
"""In one response. Each streamed token comes in a few hundred bytes of wrapping."""
MOST_BYTES_AT_ONCE = 4 * 2**20
"""In one event, or in a reply that is not streamed."""
MOST_ERROR_BYTES = 64 * 2**10
_GRACE = 0.5
"""Seconds to wait after the last event for the body's end, which lets its connection be reused."""

_ssl_context = functools.cache(httpx2.create_ssl_context)


class _Refused(Exception):
    """We will not go on with this response, and another attempt would get the same one."""


class _TooLarge(_Refused):
    def __init__(self, what: str, most: int) -> None:
        super().__init__(f"{what} ran past {most:,} bytes")


class HttpClient:
    def __init__(self, keep_alive: float) -> None:
        self._client = httpx2.AsyncClient(
            verify=_ssl_context(),
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=None, keepalive_expiry=keep_alive
            ),
            follow_redirects=True,
            event_hooks={"response": [_bound_body, _stay_at_origin]},
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def post(self, endpoint: Endpoint, body: dict[str, Any], receive: Receive) -> None:
        """Be a transport. Cancelling this closes the connection, which tells the server to stop.

        A failure is passed on as data, since the client's exceptions can hold the key.
        """
        try:
            base = httpx2.URL(endpoint.url)
            url = base.copy_with(path=f"{base.path.rstrip('/')}/chat/completions")
            headers = _headers(endpoint)
            async with self._client.stream("POST", url, json=body, headers=headers) as response:
                await _read(response, receive)
        except _Refused as error:
            receive({"error": {"message": str(error), "should_retry": False}})
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, RecursionError) as error:
            cause = _innermost(error)
            address = endpoint.url.partition("?")[0]
            failure: dict[str, Any] = {"message": f"no answer from {address}: {describe(cause)}"}
            if isinstance(cause, ssl.SSLCertVerificationError | httpx2.InvalidURL):
                failure["should_retry"] = False
            receive({"error": failure})


def _headers(endpoint: Endpoint) -> httpx2.Headers:
    headers = httpx2.Headers({"User-Agent": "nursery-guard"})
    if endpoint.is_openai:  # the official client reads the same variables
        for name, variable in (("Organization", "OPENAI_ORG_ID"), ("Project", "OPENAI_PROJECT_ID")):
            if os.environ.get(variable):
                headers[f"OpenAI-{name}"] = os.environ[variable]
        for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
            name, colon, value = line.partition(":")
            if colon and name.strip().lower() != "authorization":
                headers[name.strip()] = value.strip()
    if endpoint.key:
        headers["Authorization"] = f"Bearer {endpoint.key}"
    return headers


def _innermost(error: BaseException) -> BaseException:
    """The deepest cause that has something to say."""
    found = error
    for _ in range(10):
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif isinstance(error, json.JSONDecodeError) or not (error.__cause__ or error.__context__):
            break
        else:
            error = error.__cause__ or error.__context__ or error
        if isinstance(error, Exception) and str(error):
            found = error
    return found


async def _read(response: httpx2.Response, receive: Receive) -> None:
    if not response.is_success:
        receive({"error": await _read_error(response)})
        return
    receive({})  # a response has begun
    events = EventSplitter()
    with trio.CancelScope() as after_the_last:
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                for data in events.feed(piece):
                    if not data.startswith("[DONE]"):
                        receive(json.loads(data))
                    elif after_the_last.deadline == math.inf:
                        after_the_last.relative_deadline = _GRACE
                if events.pending > MOST_BYTES_AT_ONCE:
                    raise _TooLarge("one piece of its answer", MOST_BYTES_AT_ONCE)
    for data in events.end():
        with suppress(ValueError):  # [DONE], or an event that was cut
            receive(json.loads(data))


async def _read_error(response: httpx2.Response) -> dict[str, Any]:
    data = b""
    with suppress(httpx2.HTTPError):  # the status says enough
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                data += piece[: MOST_ERROR_BYTES - len(data)]
                if len(data) == MOST_ERROR_BYTES:
                    break
    body = data.decode(errors="replace").strip() or response.reason_phrase
    return error_fields(response.status_code, response.headers, body)


async def _stay_at_origin(response: httpx2.Response) -> None:
    """Refuse a redirect that would take the prompt and the headers to another server."""
    if not response.has_redirect_location:
        return
    here = response.request.url
    there = here.join(response.headers["location"])
    if (there.scheme, there.host, there.port) != (here.scheme, here.host, here.port):
        raise _Refused(
            f"it redirects to {there.scheme}://{there.netloc.decode()}{there.path}, which is "
            "another server. If you trust that server, give its address as the base URL."
        )


async def _bound_body(response: httpx2.Response) -> None:
    """A hook, so that it also covers the body of a redirect, which the client reads whole."""
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _BoundedBody(response.stream)


class _BoundedBody(httpx2.AsyncByteStream):
    """A response's body that ends at `MOST_BYTES`, and that can be left half read.

    httpx2 would abandon one of its async generators then, and trio warns of that. A read that is
    cancelled unwinds them all from the inside.
    """

    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body
        self._pieces = aiter(body)
        self._bytes = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        piece = await anext(self._pieces)
        self._bytes += len(piece)
        if self._bytes > MOST_BYTES:
            raise _TooLarge("its answer", MOST_BYTES)
        return piece

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True) as scope, suppress(httpx2.HTTPError):
            scope.cancel()
            async for _ in self._pieces:
                pass
        await self._body.aclose()
