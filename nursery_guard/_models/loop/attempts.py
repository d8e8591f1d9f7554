"""One attempt at a request, once it is through the gate: its silence, charge and event."""

import math

import attrs
import trio

from nursery_guard._metering import Failure, FailureKind
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.cut_prompts import why_prompt_was_cut
from nursery_guard._models.loop.partial_output import PartialOutput
from nursery_guard._models.loop.routes import Route
from nursery_guard._models.loop.stream import OUT_OF_ROOM, TOO_LONG, Stream
from nursery_guard._models.loop.usage import Tokens, estimated_tokens
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import describe
from nursery_guard.events import Requested


@protected
@attrs.define(kw_only=True)
class Attempt:
    request: ChatRequest
    route: Route
    partial: PartialOutput
    number: int
    estimated_input: int
    first_patience: float
    """The seconds of silence that are allowed before the first content."""
    patience: float
    """The same, after it."""
    stream: Stream = attrs.field(init=False)
    cut_prompt: Failure | None = None
    """Set at the end, if the server has read only a part of the request."""
    _queued_at: float = attrs.Factory(trio.current_time)
    _silence: trio.CancelScope = attrs.Factory(trio.CancelScope)

    def __attrs_post_init__(self) -> None:
        self.stream = Stream(may_quote_tag=any("think>" in text for text in self.request.texts()))

    @property
    def failure(self) -> Failure | None:
        """Why there is no turn to take. The turn policy deals with calls that were cut off."""
        failure, tokens = self.cut_prompt or self.stream.failure, self.stream.tokens
        if failure is not TOO_LONG:
            return failure
        # Local servers give a full context window the same finish_reason as `max_tokens`.
        used = 0 if tokens is None else tokens.input + tokens.output
        if used >= (self.route.context or math.inf) - 1:
            return OUT_OF_ROOM
        return None if self.stream.are_calls_cut else TOO_LONG

    async def send(self) -> None:
        """However this ends, what has come is charged for, and kept as partial work."""
        stream, sent_at, raised = self.stream, trio.current_time(), None
        self._silence.relative_deadline = self.first_patience
        try:
            with self._silence:
                await self.route.transport(self.request.body(self.route), self._receive)
            if self._silence.cancelled_caught and stream.fault is None:
                seconds = self.patience if stream.size else self.first_patience
                stream.fault = Failure(FailureKind.SILENCE, f"it sent nothing for {seconds:g} s")
            self._check_for_a_cut_prompt()
        except BaseException as error:
            raised = "cancelled" if isinstance(error, trio.Cancelled) else describe(error)
            raise
        finally:
            if self._has_content() and not self.request.is_summary:
                self.partial.report(stream)
            tokens, usd = self._charge()
            if self.partial.session.observed:
                self._emit(sent_at, tokens, usd, raised)

    def _receive(self, chunk: object) -> None:
        before = self.stream.size
        self.stream.add(chunk)
        if self.stream.fault is not None:
            self._silence.cancel()
        elif self.stream.size > before:  # an empty chunk shows only that a proxy is alive
            self._silence.relative_deadline = self.patience
            self.partial.progress(None if self.request.is_summary else self.stream)

    def _check_for_a_cut_prompt(self) -> None:
        tokens = self.stream.tokens
        if not self.request.is_exact or tokens is None:
            return
        if self.stream.counts_whole_input and tokens.cached < tokens.input:
            why = why_prompt_was_cut(self.request.texts(), tokens.input)
            self.cut_prompt = None if why is None else Failure(FailureKind.OVERFLOW, why)

    def _has_content(self) -> bool:
        return self.stream.size > 0 or self.stream.failure is None

    def _charge(self) -> tuple[Tokens, float]:
        stream = self.stream
        if stream.tokens is not None:
            tokens = stream.tokens
        elif self._has_content() or stream.usd:
            tokens = Tokens(self.estimated_input, estimated_tokens(stream.size))
        else:
            return Tokens(), 0
        usd = tokens.usd(self.route.price) if stream.usd is None else stream.usd
        self.partial.charge(usd, tokens.input + tokens.output, self.route.model)
        return tokens, usd

    def _emit(self, sent_at: float, tokens: Tokens, usd: float, raised: str | None) -> None:
        session, failure = self.partial.session, self.failure
        status, why = self.stream.status, raised
        if failure is not None:
            status, why = failure.status or status, raised or failure.why
        event = Requested(
            session_id=session.id,
            run=session.run,
            model=self.route.model,
            provider=self.route.provider,
            attempt=self.number,
            status=status,
            waited=sent_at - self._queued_at,
            latency=trio.current_time() - sent_at,
            input_tokens=tokens.input,
            cached_tokens=tokens.cached,
            output_tokens=tokens.output,
            usd=usd,
            error=None if why is None else self.partial.fit_to_show(why),
        )
        session.emit(event)
