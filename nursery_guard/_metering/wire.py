"""One HTTP request through the meter, in its tree's trio thread. Clients and the relay call this.

A streamed reply is received by a helper task of the session, and not by whoever reads it. So its
lease comes back when the provider is done, even if the reader has stopped to spawn a subagent or
has forgotten the stream.
"""

import contextvars
import json
import math
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, nullcontext, suppress
from typing import cast

import attrs
import httpx2
import trio

from nursery_guard import NurseryGuardError, Session, SessionClosedError
from nursery_guard._metering import apis, refusals
from nursery_guard._metering.connections import (
    Network,
    Upload,
    connections_of,
    other_origin,
    past_own_relay,
)
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.metered_request import MeteredRequest
from nursery_guard._metering.provider_failures import Failure, FailureKind
from nursery_guard._metering.quotes import ModelCall, size_of
from nursery_guard._metering.receiver import LONGEST_SILENCE, Overrun, Receiver
from nursery_guard._metering.replies import Headers, Reply
from nursery_guard._metering.settings import Meter, has_dollar_cap, meter_of
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import describe, one_line
from nursery_guard.events import Requested

MOST_BYTES = 64 * 2**20
"""In one request to a model, after decompression."""

_SHAPING_QUERY = ("alt", "api-version")
"""The parameters of an address that change its reply. Any other may be a key."""
_OTHER_KEY_HEADERS = (b"x-api-key", b"api-key", b"x-goog-api-key")
_OF_THE_CONNECTION = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"te", b"expect"),
    b"content-length",
}
_NOT_PASSED_BACK = {*_OF_THE_CONNECTION, b"content-encoding"}


@attrs.frozen(kw_only=True)
class WireRequest:
    """An HTTP request as plain data, which can come from another process."""

    method: str
    url: httpx2.URL
    headers: httpx2.Headers
    content: bytes
    timeout: dict[str, float | None] = attrs.Factory(dict)
    """As httpx2 gives it to a transport."""
    network: Network = attrs.Factory(Network)

    is_ready: bool = False
    """Whether an httpx2 client made its headers, so that they fit its content and our decoders."""

    def sent_to(self, address: str) -> "WireRequest":
        if address == str(self.url):
            return self
        url, headers = httpx2.URL(address), self.headers.copy()
        headers["host"] = url.netloc.decode()
        return attrs.evolve(self, url=url, headers=headers)

    def header(self, name: bytes) -> bytes | None:
        return next((value for key, value in self.headers.raw if key.lower() == name), None)

    def headers_for(self, content: bytes) -> httpx2.Headers | Headers:
        """What to send with this content, which is its own or a changed copy, not compressed."""
        is_own = content is self.content
        if is_own and self.is_ready:
            return self.headers
        dropped = {*_OF_THE_CONNECTION, b"accept-encoding", b"" if is_own else b"content-encoding"}
        headers = [(name, value) for name, value in self.headers.raw if name.lower() not in dropped]
        headers.append((b"Accept-Encoding", b"gzip, deflate"))
        if content or self.method != "GET":
            headers.append((b"Content-Length", b"%d" % len(content)))
        return headers

    def outside_the_body(self) -> apis.Json:
        """What shapes the reply as a field does, and so is a part of the request to a journal."""
        betas, query = self.header(b"anthropic-beta"), self.url.params if self.url.query else None
        fields = {f"({name})": query[name] for name in _SHAPING_QUERY if query and name in query}
        return fields if betas is None else fields | {"(betas)": betas.decode("latin-1")}

    def api_keys(self) -> list[str]:
        names = (b"authorization", *_OTHER_KEY_HEADERS)
        given = [(self.header(name) or b"").decode("latin-1").rpartition(" ")[2] for name in names]
        return [key for key in [*given, self.url.params.get("key", "")] if len(key) > 3]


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
        meter = meter_of(session)
        if meter._relays:
            request = request.sent_to(past_own_relay(meter, str(request.url)))
        call = _model_call(meter, session, request)
    except NurseryGuardError as refusal:
        _refuse(session, reply, refusal)
        reply.end()
        return reply

    exchange = _Exchange(meter, session, request, reply)
    if call is None:  # no helper, since the session would wait for ever for an unread download
        reply.is_download = True
        trio.lowlevel.spawn_system_task(exchange.run, call, context=contextvars.copy_context())
    elif call.streams or in_helper:
        session.start_soon(exchange.run, call)
    else:
        await exchange.run(call, is_inline=True)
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


def _model_call(meter: Meter, session: Session, request: WireRequest) -> ModelCall | None:
    """What the request asks of a model, or None if it is to pass through as it is."""
    url, path = request.url, request.url.path
    api = apis.api_at(path) if request.method == "POST" else None
    content, body = request.content, None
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
    if not apis.is_free(request.method, path) and has_dollar_cap(meter, session):
        raise MeterError(
            f"The meter cannot price this call to {one_line(path, 100)}, so it was not sent "
            "under a cap in dollars. Make it with a client that is not metered, and record its "
            "cost with session.charge."
        )
    return None


def _decompressed(request: WireRequest) -> bytes:
    if request.content.startswith(b"{") and len(request.content) <= MOST_BYTES:
        return request.content
    encoding = request.header(b"content-encoding")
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
    meter: Meter
    session: Session
    request: WireRequest
    reply: Reply

    async def run(self, call: ModelCall | None, is_inline: bool = False) -> None:
        reply = self.reply
        error: Exception | None = httpx2.ReadError("the request was cancelled")
        try:
            with nullcontext() if is_inline else reply.scope:  # a caller's cancel needs no scope
                await (self._pass_through() if call is None else self._meter(call))
                error = None
        except NurseryGuardError as refusal:
            error = _refuse(self.session, reply, refusal)
        except Overrun as overrun:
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

    def _open(self, upload: Upload, patience: float = math.inf) -> Awaitable[httpx2.Response]:
        """A timeout that the caller's `patience` would always beat is not set, to save its cost."""
        request = self.request
        timeout = {name: it for name, it in request.timeout.items() if (it or 0) < patience}
        outgoing = httpx2.Request(
            request.method,
            request.url,
            headers=request.headers_for(upload.content),
            stream=upload,
            extensions={"timeout": timeout},
        )
        # Only the client's choice of a proxy is wanted. The caller's client has done the rest.
        client = connections_of(self.session, request.network)
        return client._transport_for_url(request.url).handle_async_request(outgoing)

    async def _pass_through(self) -> None:
        session, request, sent_at = self.session, self.request, trio.current_time()
        response = await self._open(Upload(request.content))
        async with aclosing(response), aclosing(response.aiter_bytes()) as pieces:
            # A download may be kept elsewhere, and clients take only `authorization` off for that.
            if request.content or any(map(request.header, _OTHER_KEY_HEADERS)):
                self._check_redirect(response)
            self.reply.begin(*_head(response))
            if session.observed and not apis.is_free(request.method, request.url.path):
                session.emit(_unpriced(session, request, response, trio.current_time() - sent_at))
            has_waited = False
            async for piece in pieces:
                self.reply.add(piece)
                if self.reply.is_full and not has_waited:  # its caller may have forgotten it
                    has_waited = True
                    session.on_end(self.reply.scope.cancel)
                await self.reply.wait_for_room()

    async def _meter(self, call: ModelCall) -> None:
        session, asked = self.session, call.body
        metered = MeteredRequest(
            self.meter, session, call, lambda: asked | self.request.outside_the_body()
        )
        if call.streams:
            call = attrs.evolve(call, body=call.api.asking_for_usage(asked))
        patience = max(LONGEST_SILENCE, self.request.timeout.get("read") or 0)
        again: ModelCall | None = call
        while again is not None:
            call, again = again, None
            async with metered.attempt(call) as attempt:
                receiver = Receiver(session, self.reply, attempt, patience)
                if attempt.stored is not None:
                    receiver.take_stored(attempt.stored.content, attempt.stored.is_stream)
                else:
                    again = await self._attempt(call, receiver, asked)
                if attempt.is_recorded:
                    attempt.content = receiver.content
        session.heartbeat()
        receiver.release()

    async def _attempt(
        self, call: ModelCall, receiver: Receiver, asked: apis.Json
    ) -> ModelCall | None:
        """Returns what to send next, if the request is to be sent again."""
        self.session.heartbeat()
        attempt, silence = receiver.attempt, receiver.silence
        is_as_given = attempt.body is asked
        content = self.request.content if is_as_given else json.dumps(attempt.body).encode()
        upload = Upload(content)
        silence.relative_deadline = receiver.patience
        try:
            with silence:
                response = await self._open(upload, receiver.patience)
                headers = {k.decode().lower(): v.decode("latin-1") for k, v in response.headers.raw}
                async with aclosing(response), aclosing(_body_of(response, headers)) as pieces:
                    attempt.heard(response.status_code, headers)
                    if not response.is_success:
                        body = await receiver.take_error(pieces)
                        return self._after_error(response, body, receiver, call, asked)
                    attempt.is_stream = "text/event-stream" in headers.get("content-type", "")
                    if attempt.is_stream or call.streams:
                        self.reply.begin(*_head(response))
                    else:
                        receiver.withheld_head = _head(response)
                    if attempt.is_stream:
                        await receiver.take_events(
                            pieces,
                            hides_usage=call.body is not asked,
                            is_single=call.api.choices(asked) == 1,
                        )
                    else:
                        await receiver.take_whole(pieces, call.streams)
            if silence.cancelled_caught and not self.reply.is_complete:
                raise Overrun(f"the model wrote nothing for {receiver.patience:g} s")
            if attempt.reading.error:
                attempt.error = self._fit_to_show(Failure.reported(attempt.reading.error).why)
            elif call.streams and attempt.reading.ending is None:
                attempt.error = "the stream ended before the answer did"
        except (httpx2.RequestError, Overrun) as error:
            if not self.reply.is_complete:  # after that, a lost connection costs only the usage
                # A server that has begun to send a reply which is no stream has written all of it.
                has_left = isinstance(error, httpx2.TimeoutException | Overrun)
                attempt.was_abandoned = has_left or attempt.status is not None
                attempt.error = self._fit_to_show(describe(error))
                raise
        finally:
            attempt.was_sent = upload.was_read or attempt.status is not None
        return None

    def _after_error(
        self,
        response: httpx2.Response,
        body: bytes,
        receiver: Receiver,
        call: ModelCall,
        asked: apis.Json,
    ) -> ModelCall | None:
        attempt, status = receiver.attempt, response.status_code
        failure = Failure.of_response(status, response.headers, body.decode(errors="replace"))
        attempt.error = self._fit_to_show(failure.why)
        self._check_redirect(response)
        is_refused = failure.kind is FailureKind.REFUSED
        if is_refused and b"stream_options" in body and call.body is not asked:
            return attrs.evolve(call, body=asked)  # it lacks the field by which we ask for usage
        if attempt.cap_was_refused(failure):
            return call

        may_pass = failure.kind is FailureKind.RATE_LIMIT and attempt.rate_limited(
            failure.retry_after
        )
        # A caller that retries at all would give up after two tries, however short the line is.
        if may_pass and self.request.header(b"x-stainless-retry-count") not in (None, b"0"):
            return call
        is_hopeless = status == 429 and not may_pass
        receiver.withheld_head = _head(response, *[(b"x-should-retry", b"false")] * is_hopeless)
        return None

    def _check_redirect(self, response: httpx2.Response) -> None:
        if other_origin(response, self.request.url):
            raise MeterError(
                f"{self.request.url.host} redirects this request to another server, which would "
                "get its prompt and its headers. If you trust that server, use its address."
            )

    def _fit_to_show(self, words: str) -> str:
        """A server may quote the caller's key, which need not be in our environment."""
        for key in self.request.api_keys():
            words = words.replace(key, "[API key]")
        return one_line(Keys(()).hide_in_error(words), 500)


def _body_of(response: httpx2.Response, headers: dict[str, str]) -> AsyncGenerator[bytes]:
    """Decompressed. One that needs no decoder is read directly, which costs much less."""
    if "content-encoding" not in headers and not response.is_stream_consumed:
        pieces = aiter(cast("httpx2.AsyncByteStream", response.stream))
        if isinstance(pieces, AsyncGenerator):
            return pieces
    return response.aiter_bytes()


def _head(response: httpx2.Response, *more: tuple[bytes, bytes]) -> tuple[int, Headers]:
    dropped = _NOT_PASSED_BACK.union(dict(more))
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in dropped]
    return response.status_code, [*headers, *more]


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
