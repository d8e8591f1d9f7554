"""Requests through the official client. Importing this takes a second, so a thread does it."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import httpx2
import openai
import trio

from nursery_guard._util.text import describe
from nursery_guard.loop._endpoints import Endpoint

_ssl_context = functools.cache(httpx2.create_ssl_context)


class HttpTransport:
    """Keeps no connection between requests, so there is nothing to close."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._url = endpoint.url
        self._headers: dict[str, str | openai.Omit] = dict.fromkeys(
            _ambient_headers() if endpoint.configured else (), openai.omit
        )
        self._headers["Authorization"] = f"Bearer {endpoint.key}" if endpoint.key else openai.omit
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key="unused",  # or it would find one in the environment
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=30),
            http_client=openai.DefaultAsyncHttpxClient(verify=_ssl_context(), limits=limits),
        )

    async def __call__(
        self, body: dict[str, Any], receive: Callable[[dict[str, Any]], None]
    ) -> None:
        """Cancelling this closes the connection, which tells the server to stop.

        A failure is passed on as data, since the client's exceptions can hold the key.
        """
        try:
            # The typed method walks the whole conversation in Python, and holds up other tasks.
            stream = await self._client.post(
                "/chat/completions",
                body=body,
                options={"headers": self._headers},
                cast_to=object,
                stream=True,
                stream_cls=openai.AsyncStream[Any],
            )
            stream.response.stream = _Unwinding(stream.response.stream)
            async with stream:
                while True:  # `async for` makes a generator that a cancel would leave open
                    receive(await anext(stream))
        except StopAsyncIteration:
            return
        except (openai.OpenAIError, httpx2.HTTPError, OSError, ValueError, RecursionError) as error:
            failure = self._in_words(error)
        receive({"error": failure})

    def _in_words(self, error: Exception) -> dict[str, Any]:
        body = error.body if isinstance(error, openai.APIError) else None
        said = body if isinstance(body, dict) else {"message": body}
        if isinstance(error, openai.APIStatusError):
            return {
                "code": error.status_code,
                "type": said.get("type"),
                "message": said.get("message") or body or error.response.reason_phrase,
                "retry_after": error.response.headers.get("retry-after"),
            }
        if body is not None:  # an error inside the stream
            return said
        return {"message": f"no answer from {self._url}: {describe(error.__cause__ or error)}"}


class _Unwinding(httpx2.AsyncByteStream):
    """A response's body that can be left half read, as the client leaves every one at [DONE].

    httpx2 would abandon one of its async generators then, and trio warns of that. A read that is
    cancelled unwinds them all from the inside.
    """

    def __init__(self, body: object) -> None:
        assert isinstance(body, httpx2.AsyncByteStream)
        self._body, self._pieces = body, aiter(body)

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


def _ambient_headers() -> list[str]:
    """Those that the client takes from the environment, which are meant for OpenAI."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in lines if ":" in line]
    return ["OpenAI-Organization", "OpenAI-Project", *names]
