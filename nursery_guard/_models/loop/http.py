"""Chat completions over HTTP."""

import json
import os
import ssl
from contextlib import aclosing, suppress
from typing import Any, Self

import httpx2
import trio

from nursery_guard._metering import (
    CHAT,
    LAST_EVENTS,
    Attempt,
    Failure,
    FrameSplitter,
    Upload,
    data_of,
    error_body,
    error_fields,
    other_origin,
)
from nursery_guard._models.loop.endpoints import Endpoint
from nursery_guard._models.loop.routes import Receive
from nursery_guard._util.text import describe

MOST_BYTES = 128 * 2**20
"""In one response, decompressed. Each streamed token comes in a few hundred bytes of wrapping."""
MOST_BYTES_AT_ONCE = 4 * 2**20
"""In one event, or in a reply that is not streamed."""
_GRACE = 0.5
"""Seconds to wait after the last event for the body's end, which lets its connection be reused."""
_MOST_REDIRECTS = 20
_TIMEOUT = httpx2.Timeout(None, connect=30).as_dict()


class _Refused(Exception):
    """We will not go on with this response, and another attempt would get the same one."""


class _TooLarge(_Refused):
    def __init__(self, what: str, most: int) -> None:
        super().__init__(f"{what} ran past {most:,} bytes")


async def post(
    client: httpx2.AsyncClient, endpoint: Endpoint, attempt: Attempt, receive: Receive
) -> Failure | None:
    """Be a route's `send`. Cancelling this closes the connection, which tells the server to stop.

    A failure is returned as data, since the client's exceptions can hold the key.
    """
    upload = Upload(b"")
    try:
        base = httpx2.URL(endpoint.url)
        request = httpx2.Request(
            "POST",
            base.copy_with(path=f"{base.path.rstrip('/')}/chat/completions"),
            json=attempt.body,
            headers=_headers(endpoint),
            extensions={"timeout": _TIMEOUT},
        )
        request.stream = upload = Upload(request.content)
        for _ in range(_MOST_REDIRECTS):
            async with aclosing(await client.send(request, stream=True)) as response:
                attempt.heard(response.status_code, response.headers)
                if response.next_request is None:
                    await _read(response, attempt, receive)
                    return None
                if there := other_origin(response, request.url):
                    raise _Refused(
                        f"it redirects to {there}, which is another server. If you trust that "
                        "server, give its address as the base URL."
                    )
                request = response.next_request
        raise _Refused(f"it redirects more than {_MOST_REDIRECTS} times")
    except _Refused as error:
        return Failure.reported({"message": str(error), "should_retry": False})
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, RecursionError) as error:
        cause = _innermost(error)
        address = endpoint.url.partition("?")[0]
        fields: dict[str, Any] = {"message": f"no answer from {address}: {describe(cause)}"}
        if isinstance(cause, ssl.SSLCertVerificationError | httpx2.InvalidURL):
            fields["should_retry"] = False
        return Failure.reported(fields)
    finally:
        attempt.was_sent = upload.was_read


def _headers(endpoint: Endpoint) -> httpx2.Headers:
    headers = httpx2.Headers({"User-Agent": "nursery-guard", "Accept": "*/*"})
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


async def _read(response: httpx2.Response, attempt: Attempt, receive: Receive) -> None:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _ClosableBody(response.stream)
    if not response.is_success:
        receive({"error": await _read_error(response)})
        return
    splitter, whole, size = FrameSplitter(), bytearray(), 0
    is_json: bool | None = None  # servers get the content type wrong, both ways
    has_finished = is_done = False
    with trio.CancelScope() as after_the_last:
        async with aclosing(response.aiter_bytes()) as pieces:
            async for piece in pieces:
                size += len(piece)
                if size > MOST_BYTES:
                    raise _TooLarge("its answer", MOST_BYTES)
                if is_json is None and piece.strip():
                    is_json = piece.lstrip().startswith(b"{")
                if is_json:
                    whole += piece
                for frame in () if is_json else splitter.feed(piece):
                    data = data_of(frame).strip()
                    if data and not data.startswith(b"[DONE]"):
                        receive(_parsed(data))
                    elif data and not is_done:
                        is_done, after_the_last.relative_deadline = True, _GRACE
                # A server may send no [DONE], and hold the connection open after a whole reply.
                if not (is_done or has_finished) and attempt.reading.ending is not None:
                    has_finished = True
                    if CHAT.choices(attempt.body) == 1:
                        after_the_last.relative_deadline = LAST_EVENTS
                if len(whole) + splitter.pending > MOST_BYTES_AT_ONCE:
                    raise _TooLarge("one piece of its answer", MOST_BYTES_AT_ONCE)
    with suppress(ValueError):  # nothing, [DONE], or an event that was cut
        receive(_parsed(whole or data_of(splitter.rest())))


def _parsed(data: bytes | bytearray) -> Any:
    return json.loads(data.decode(errors="replace"))


async def _read_error(response: httpx2.Response) -> dict[str, Any]:
    async with aclosing(response.aiter_bytes()) as pieces:
        data = await error_body(pieces)
    body = data.decode(errors="replace").strip() or response.reason_phrase
    return error_fields(response.status_code, response.headers, body)


class _ClosableBody(httpx2.AsyncByteStream):
    """A response's body that can be left half read.

    httpx2 would abandon one of its async generators then, and trio warns of that. A read that is
    cancelled unwinds them all from the inside.
    """

    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body
        self._pieces = aiter(body)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        return await anext(self._pieces)

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True) as scope, suppress(httpx2.HTTPError):
            scope.cancel()
            async for _ in self._pieces:
                pass
        await self._body.aclose()
