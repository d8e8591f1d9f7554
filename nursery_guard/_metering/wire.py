"""One HTTP request through the meter, in its tree's trio thread. Clients and the relay call this.

A streamed reply is received by a helper task of the session, and not by whoever reads it. So its
lease comes back when the provider is done, even if the reader has stopped to spawn a subagent or
has forgotten the stream.
"""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

import attrs
import httpx2
import trio

from nursery_guard import NurseryGuardError, Session, SessionClosedError
from nursery_guard._metering import apis, refusals
from nursery_guard._metering.connections import Network, Upload, connections_of
from nursery_guard._metering.frames import FrameSplitter, data_of
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.metered_request import Attempt, MeteredRequest
from nursery_guard._metering.provider_failures import Failure, FailureKind
from nursery_guard._metering.quotes import ModelCall, size_of
from nursery_guard._metering.replies import Headers, Reply
from nursery_guard._metering.settings import has_dollar_cap, meter_of
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import describe, one_line
from nursery_guard.events import Requested

MOST_BYTES = 64 * 2**20
"""In one request to a model, or in its reply, after decompression."""
MOST_ERROR_BYTES = 64 * 2**10
MOST_CHARACTERS = 2_000_000
"""Of a model's output in one stream. No model may write as much."""

# In seconds.
LONGEST_SILENCE = 600
"""With no output, whatever else the server sends to keep the connection open."""
LAST_EVENTS = 5
"""How long the usage may take to follow the model's last word."""
_BEAT = 0.1

_OF_THE_CONNECTION = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"te", b"expect"),
    b"content-length",
}


@attrs.frozen(kw_only=True)
class WireRequest:
    """An HTTP request as plain data, which can come from another process."""

    method: str
    url: httpx2.URL
    headers: Headers
    content: bytes
    timeout: dict[str, float | None] = attrs.Factory(dict)
    """As httpx2 gives it to a transport."""
    network: Network = attrs.Factory(Network)

    def header(self, name: bytes) -> bytes | None:
        return next((value for key, value in self.headers if key.lower() == name), None)


class _Overrun(Exception):
    """A server went past one of the limits above."""


@protected
async def send(session: Session, request: WireRequest, *, in_helper: bool = False) -> Reply:
    """Send a request, and return once its reply has begun. The caller must `aclose` the reply.

    A refusal comes back as a reply. Cancelling this ends the request, and charges for it.

    Args:
        session: Who pays.
        request: What to send.
        in_helper: Whether even a reply that is not streamed is received by a helper task. That
            costs more, but ends the request with the session if the caller is outside it.

    Raises:
        httpx2.HTTPError: There was no response.
    """
    reply = Reply()
    try:
        if session.state.ended:
            raise SessionClosedError(f"Session {session.id} has ended, so it cannot pay.")
        call = _model_call(session, request)
    except NurseryGuardError as refusal:
        _refuse(session, reply, refusal)
        reply.end()
        return reply

    exchange = _Exchange(session, request, reply)
    if call is not None and not (call.streams or in_helper):
        await exchange.run(call)
    else:
        session.start_soon(exchange.run, call)
    try:
        await reply.wait_for_head()
    except BaseException:
        await reply.aclose()
        raise
    return reply


def _refuse(session: Session, reply: Reply, refusal: NurseryGuardError) -> Exception | None:
    """Returns the error with which to break the reply off, if it has already begun."""
    refusals.remember(session, refusal)
    if reply.status is not None:
        return httpx2.ReadError(f"{refusals.CODE}: {refusal}")
    refusals.refuse(reply, str(refusal))
    return None


def _model_call(session: Session, request: WireRequest) -> ModelCall | None:
    """What the request asks of a model, or None if it is to pass through as it is."""
    url, path, meter = request.url, request.url.path, meter_of(session)
    is_free = apis.is_free(request.method, path)
    api, content, body = None if is_free else apis.api_at(path), request.content, None
    if api is not None:
        with suppress(ValueError, RecursionError, httpx2.DecodingError):
            content = _decompressed(request)
            body = json.loads(content)
    model = apis.model_of(path, body) if isinstance(body, dict) else None
    # A background response is billed later, when nobody is watching.
    if api is not None and isinstance(body, dict) and model and not body.get("background"):
        return ModelCall(
            api=api,
            body=body,
            size=size_of(content),
            streams=bool(body.get("stream")) or path.endswith(":streamGenerateContent"),
            model=model,
            url=f"{url.scheme}://{url.netloc.decode()}{path}",
        )
    if meter._is_offline:
        raise MeterError(f"This run is offline, and no call to {one_line(path, 100)} is stored.")
    if not is_free and has_dollar_cap(meter, session):
        raise MeterError(
            f"The meter cannot price this call to {one_line(path, 100)}, so it was not sent "
            "under a cap in dollars. Make it with a client that is not metered, and record its "
            "cost with session.charge."
        )
    return None


def _decompressed(request: WireRequest) -> bytes:
    encoding = request.header(b"content-encoding")
    if encoding is None and len(request.content) <= MOST_BYTES:
        return request.content
    # httpx2 offers its decoders only for responses.
    headers = {b"content-encoding": encoding or b"identity"}
    pieces = httpx2.Response(200, headers=headers, content=iter([request.content])).iter_bytes()
    content = bytearray()
    for piece in pieces:
        content += piece
        if len(content) > MOST_BYTES:
            raise MeterError(f"The request is larger than the limit of {MOST_BYTES:,} bytes.")
    return bytes(content)


@protected
@attrs.define
class _Exchange:
    session: Session
    request: WireRequest
    reply: Reply
    _withheld: list[bytes] = attrs.Factory(list)
    """The end of the reply. The caller gets it only once it has been charged and stored."""
    _withheld_head: tuple[int, Headers] | None = None
    """The same, for a reply that is not streamed."""
    _passed_on: list[bytes] | None = None
    """The rest of the reply, which is kept only for a journal."""

    async def run(self, call: ModelCall | None) -> None:
        reply = self.reply
        error: Exception | None = httpx2.ReadError("the request was cancelled")
        try:
            with reply.scope:
                await (self._pass_through() if call is None else self._meter(call))
                error = None
        except NurseryGuardError as refusal:
            error = _refuse(self.session, reply, refusal)
        except _Overrun as overrun:
            error = httpx2.ReadError(f"The meter ended the reply: {overrun}.")
            if reply.status is None:  # an SDK would answer an exception by paying again
                refusals.refuse(reply, str(error), status=502)
                error = None
        except httpx2.RequestError as failure:
            # A new one, since this one holds the request, with its key.
            error = type(failure)(str(failure))
        except Exception as failure:  # from the user's transport, and so for the user
            error = failure
        finally:
            reply.end(error)

    async def _open(self, upload: Upload, size: int, dropped: set[bytes]) -> httpx2.Response:
        request = self.request
        dropped = {*_OF_THE_CONNECTION, *dropped, b"accept-encoding"}
        headers = [(name, value) for name, value in request.headers if name.lower() not in dropped]
        headers.append((b"Accept-Encoding", b"gzip, deflate"))
        if size or request.method != "GET":
            headers.append((b"Content-Length", b"%d" % size))
        outgoing = httpx2.Request(
            request.method,
            request.url,
            headers=headers,
            stream=upload,
            extensions={"timeout": request.timeout},
        )
        # Only the client's choice of a proxy is wanted. The caller's client has done the rest.
        client = connections_of(self.session, request.network)
        return await client._transport_for_url(request.url).handle_async_request(outgoing)

    def _pass_on(self, piece: bytes) -> None:
        self.reply.add(piece)
        if self._passed_on is not None:
            self._passed_on.append(piece)

    async def _pass_through(self) -> None:
        session, request, sent_at = self.session, self.request, trio.current_time()
        response = await self._open(Upload(request.content), len(request.content), set())
        async with aclosing(response), aclosing(response.aiter_bytes()) as pieces:
            self.reply.begin(*_head(response))
            if session.observed and not apis.is_free(request.method, request.url.path):
                session.emit(_unpriced(session, request, response, trio.current_time() - sent_at))
            async for piece in pieces:
                self.reply.add(piece)
                await self.reply.wait_for_room()

    async def _meter(self, call: ModelCall) -> None:
        session, asked = self.session, call.body
        betas = self.request.header(b"anthropic-beta")  # they shape the reply as a field does
        with_betas = None if betas is None else lambda: asked | {"(betas)": betas.decode("latin-1")}
        metered = MeteredRequest(meter_of(session), session, call, with_betas)
        call = attrs.evolve(call, body=call.api.asking_for_usage(asked))
        while True:
            async with metered.attempt(call) as attempt:
                self._passed_on = [] if attempt.is_recorded else None
                is_final = self._replay(attempt) or await self._attempt(call, attempt, asked)
                if self._passed_on is not None:
                    attempt.content = b"".join([*self._passed_on, *self._withheld])
            if is_final:
                break
            if b"stream_options" in self._withheld.pop():
                call = attrs.evolve(call, body=asked)
        session.heartbeat()
        if self._withheld_head is not None:
            self.reply.begin(*self._withheld_head)
        self.reply.add(b"".join(self._withheld))

    def _replay(self, attempt: Attempt) -> bool:
        if attempt.stored is not None:
            kind = b"text/event-stream" if attempt.stored.is_stream else b"application/json"
            self._withheld_head = 200, [(b"content-type", kind)]
            self._withheld.append(attempt.stored.content)
        return attempt.stored is not None

    async def _attempt(self, call: ModelCall, attempt: Attempt, asked: apis.Json) -> bool:
        """Returns False if the request is to be sent again."""
        self.session.heartbeat()
        is_as_given = attempt.body is asked
        content = self.request.content if is_as_given else json.dumps(attempt.body).encode()
        upload, dropped = Upload(content), set() if is_as_given else {b"content-encoding"}
        try:
            with trio.move_on_after(self._patience()) as silence:
                response = await self._open(upload, len(content), dropped)
                async with aclosing(response), aclosing(response.aiter_bytes()) as pieces:
                    headers = {
                        k.decode().lower(): v.decode("latin-1") for k, v in response.headers.raw
                    }
                    attempt.heard(response.status_code, headers)
                    if not response.is_success:
                        return await self._take_error(response, pieces, attempt, call.body is asked)
                    if "text/event-stream" in headers.get("content-type", ""):
                        attempt.is_stream = True
                        self.reply.begin(*_head(response))
                        await self._take_events(pieces, attempt, silence, call, asked)
                    else:
                        await self._take_whole(response, pieces, attempt, call.streams)
            if silence.cancelled_caught and not self.reply.is_complete:
                raise _Overrun(f"the model wrote nothing for {self._patience():g} s")
            if attempt.reading.error:
                attempt.error = self._fit_to_show(Failure.reported(attempt.reading.error).why)
            elif call.streams and attempt.reading.ending is None:
                attempt.error = "the stream ended before the answer did"
            return True
        except (httpx2.RequestError, _Overrun) as error:
            if self.reply.is_complete:  # a connection that is lost now costs only the usage
                return True
            attempt.was_abandoned = isinstance(error, httpx2.TimeoutException | _Overrun)
            attempt.error = self._fit_to_show(describe(error))
            raise
        finally:
            attempt.was_sent = upload.was_read or attempt.status is not None

    def _patience(self) -> float:
        return max(LONGEST_SILENCE, self.request.timeout.get("read") or 0)

    async def _take_error(
        self,
        response: httpx2.Response,
        pieces: AsyncIterator[bytes],
        attempt: Attempt,
        is_as_asked: bool,
    ) -> bool:
        body = b""
        with trio.move_on_after(LAST_EVENTS), suppress(httpx2.RequestError):  # the status will do
            async for piece in pieces:
                body += piece[: MOST_ERROR_BYTES - len(body)]
                if len(body) == MOST_ERROR_BYTES:
                    break
        self._withheld.append(body)
        failure = Failure.of_response(
            response.status_code, response.headers, body.decode(errors="replace")
        )
        attempt.error = self._fit_to_show(failure.why)
        if failure.kind is FailureKind.REFUSED and b"stream_options" in body and not is_as_asked:
            return False  # the server does not know the field by which we asked for usage

        may_pass = failure.kind is FailureKind.RATE_LIMIT and attempt.rate_limited(
            failure.retry_after
        )
        # A caller that retries at all would give up after two tries, however short the line is.
        if may_pass and self.request.header(b"x-stainless-retry-count") not in (None, b"0"):
            return False
        is_hopeless = response.status_code == 429 and not may_pass
        self._withheld_head = _head(response, *[(b"x-should-retry", b"false")] * is_hopeless)
        return True

    async def _take_whole(
        self,
        response: httpx2.Response,
        pieces: AsyncIterator[bytes],
        attempt: Attempt,
        streams: bool,
    ) -> None:
        """One JSON value. Gemini can stream a list in this way, an item at a time."""
        if streams:
            self.reply.begin(*_head(response))
        body = bytearray()
        async for piece in pieces:
            body += piece
            _check_size(len(body))
            if streams and self._withheld:
                self._pass_on(self._withheld.pop())
            self._withheld.append(piece)
        with suppress(ValueError, RecursionError):
            whole = json.loads(body)
            for event in whole if isinstance(whole, list) else [whole]:
                attempt.reading.add(event)
        if not streams:
            self._withheld_head = _head(response)

    async def _take_events(
        self,
        pieces: AsyncIterator[bytes],
        attempt: Attempt,
        silence: trio.CancelScope,
        call: ModelCall,
        asked: apis.Json,
    ) -> None:
        reading, reply, splitter = attempt.reading, self.reply, FrameSplitter()
        hides_usage, is_single = call.body is not asked, call.api.choices(asked) == 1
        size, last_beat = 0, trio.current_time()

        def take(frame: bytes) -> None:
            event: Any = None
            with suppress(ValueError, RecursionError):
                event = json.loads(data_of(frame))
                reading.add(event)
            if is_single and reading.ending is not None and not reply.is_complete:
                reply.is_complete, silence.relative_deadline = True, LAST_EVENTS
            if not (hides_usage and _is_only_usage(event)):
                (self._withheld.append if reply.is_complete else self._pass_on)(frame)

        async for piece in pieces:
            size += len(piece)
            _check_size(size)
            written = reading.characters
            for frame in splitter.feed(piece):
                take(frame)
            if reading.characters > MOST_CHARACTERS:
                raise _Overrun(f"it ran past {MOST_CHARACTERS:,} characters")
            now = trio.current_time()
            if reading.characters > written and not reply.is_complete and now > last_beat + _BEAT:
                last_beat, silence.relative_deadline = now, self._patience()
                self.session.heartbeat()
        take(splitter.rest())

    def _fit_to_show(self, words: str) -> str:
        """A server may quote the caller's key, which need not be in our environment."""
        for name in (b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"):
            key = (self.request.header(name) or b"").decode("latin-1").rpartition(" ")[2]
            words = words.replace(key, "[API key]") if len(key) > 3 else words
        return one_line(Keys(()).hide_in_error(words), 500)


def _head(response: httpx2.Response, *more: tuple[bytes, bytes]) -> tuple[int, Headers]:
    dropped = {*_OF_THE_CONNECTION, b"content-encoding", *(name for name, _ in more)}
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in dropped]
    return response.status_code, [*headers, *more]


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise _Overrun(f"it ran past {MOST_BYTES:,} bytes")


def _is_only_usage(event: object) -> bool:
    return isinstance(event, dict) and bool(event.get("usage")) and not event.get("choices")


def _unpriced(
    session: Session, request: WireRequest, response: httpx2.Response, latency: float
) -> Requested:
    """The event for a call that the meter does not understand, under no cap in dollars."""
    return Requested(
        session_id=session.id,
        run=session.run,
        model=one_line(request.url.path, 100),
        attempt=1,
        status=response.status_code,
        waited=0,
        latency=latency,
        input_tokens=0,
        cached_tokens=0,
        output_tokens=0,
        usd=0,
        unpriced=True,
    )
