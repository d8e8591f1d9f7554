"""Getting one whole reply to one request: the gate, retries, silence and charges."""

import itertools
import json
import logging
import math
from collections import Counter
from typing import Any

import attrs
import trio

from nursery_guard import Session
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import describe, encodable, one_line
from nursery_guard.config import Config
from nursery_guard.events import Requested
from nursery_guard.loop._conversation import ModelTurn
from nursery_guard.loop._errors import ProviderError
from nursery_guard.loop._failures import ATTEMPTS, OUTAGES, Failure, Kind
from nursery_guard.loop._outages import Health
from nursery_guard.loop._partial_work import Work
from nursery_guard.loop._routes import Route
from nursery_guard.loop._stream import OUT_OF_ROOM, TOO_LONG, Stream
from nursery_guard.loop._usage import CHARACTERS_PER_TOKEN, Tokens, estimated_tokens
from nursery_guard.quota import Quota
from nursery_guard.quota._place import Place

LONGEST_SILENCE = 600

logger = logging.getLogger("nursery_guard")

_ABOUT_TOOLS = ("tool_choice", "parallel_tool_calls")


@attrs.frozen
class Request:
    system_prompt: str
    tools: list[dict[str, Any]] = attrs.Factory(list)
    messages: list[dict[str, Any]] = attrs.Factory(list)
    is_last: bool = False
    """The model may call no tool. It is still shown them, as its earlier calls name them."""
    is_summary: bool = False
    overdraw: bool = False
    """It may go though a soft budget is used up."""

    def around(self, messages: list[dict[str, Any]]) -> "Request":
        return attrs.evolve(self, messages=messages)

    def all_messages(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system_prompt}, *self.messages]

    def size(self) -> int:
        return len(json.dumps([self.all_messages(), self.tools or None], ensure_ascii=False))

    def body(self, route: Route) -> dict[str, Any]:
        body = {"model": route.name, "stream": True, "stream_options": {"include_usage": True}}
        body |= {**route.params, "messages": self.all_messages()}
        unwanted = [] if body["stream"] and body["stream_options"] else ["stream_options"]
        if not self.tools:  # servers refuse an empty list, and settings for tools without any
            unwanted += _ABOUT_TOOLS
        elif self.is_last:
            body |= {"tools": self.tools, "tool_choice": "none"}
        else:
            body |= {"tools": self.tools}
        if self.is_summary:
            unwanted.append("response_format")
        return {key: value for key, value in body.items() if key not in unwanted}


@attrs.define(auto_exc=True)
class FailedForGood(Exception):
    """Carries an error up to the code that compacts or falls back, which needs its kind."""

    kind: Kind
    error: ProviderError


@attrs.define(kw_only=True)
class Requester:
    """Makes one run's requests to one model."""

    session: Session
    config: Config
    quota: Quota | None
    route: Route
    work: Work
    health: Health
    has_fallback: bool
    characters_per_token: float = CHARACTERS_PER_TOKEN
    """Lowered if the server's reports show that this conversation's text is denser."""

    @property
    def keys(self) -> Keys:
        return self.work.keys

    async def ask(self, request: Request) -> ModelTurn:
        """Cancelling this charges for what has come, and keeps it as partial work.

        Raises:
            FailedForGood: No more attempts are worth making.
            BudgetExhaustedError: The gate refused it.
        """
        place = Place(self.session, self.route.model, self.quota)
        failures: Counter[Kind] = Counter()
        try:
            for attempt in itertools.count(1):
                self._check_health(may_probe=attempt == 1)
                stream, gate_goes_on = await self._attempt(request, place, attempt)
                failure = self._failure_of(stream)
                if failure is None:
                    break
                failures[failure.kind] += 1
                if not gate_goes_on or failures[failure.kind] >= ATTEMPTS.get(failure.kind, 1):
                    raise self._give_up(failure, attempt)
                await self._wait_to_retry(failure, failures[failure.kind], place)
        finally:
            self.health.stop_retrying(place)
        self.health.mark_up()
        self.work.settle()
        return stream.turn(self.route.origin, lambda text: encodable(self.keys.hide(text)))

    # Between attempts

    def _check_health(self, may_probe: bool) -> None:
        """Leave a model that is down. One with no fallback after it is tried all the same."""
        why = self.health.why_down
        if why is not None and self.has_fallback and not (may_probe and self.health.claim_probe()):
            raise FailedForGood(Kind.UNAVAILABLE, ProviderError(why))

    def _give_up(self, failure: Failure, attempts: int) -> FailedForGood:
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        message = f"{self.route.model} failed{tries}: {self._safe(failure.why)}"
        if failure.kind in OUTAGES:
            self.health.mark_down(message)
        code = None if failure.code is None else self._safe(failure.code)
        return FailedForGood(failure.kind, ProviderError(message, failure.status, code))

    async def _wait_to_retry(self, failure: Failure, count: int, place: Place) -> None:
        logger.info("%s will be asked again: %s", self.route.model, self._safe(failure.why))
        if failure.kind is Kind.RATE_LIMIT:  # the gate does the waiting
            return
        retry_at = trio.current_time() + failure.delay(count)
        if self.has_fallback and self.health.why_down is None:
            await self.health.take_turn_to_retry(place, self.session)
        self._check_health(may_probe=False)
        async with self.session.waiting():
            await trio.sleep_until(retry_at)

    def _safe(self, servers_words: str) -> str:
        return one_line(self.keys.hide_in_error(servers_words), 300)

    def _failure_of(self, stream: Stream) -> Failure | None:
        """Local servers give a full context window the same finish_reason as `max_tokens`."""
        failure, tokens, context = stream.failure, stream.tokens, self.route.context
        if (
            failure is TOO_LONG
            and tokens
            and context
            and tokens.input + tokens.output >= context - 1
        ):
            return OUT_OF_ROOM
        return failure

    # One attempt

    async def _attempt(self, request: Request, place: Place, number: int) -> tuple[Stream, bool]:
        """Returns what came, and False if it was a 429 that the gate has given up on."""
        size, stream, raised = request.size(), Stream(), None
        estimate = Tokens(input=math.ceil(size / self.characters_per_token))
        queued_at = trio.current_time()
        async with place.request(
            input_tokens=estimate.input,
            input_usd=estimate.usd(self.route.price),
            max_output=self.route.max_output,
            overdraw=request.overdraw,
        ):
            sent_at = trio.current_time()
            try:
                await self._read(request, stream)
            except BaseException as error:
                raised = "cancelled" if isinstance(error, trio.Cancelled) else describe(error)
                raise
            finally:
                tokens, usd = self._charge(stream, size, estimate)
                if self.session.observed:
                    failure = stream.failure
                    why = raised or (failure and failure.why)
                    event = Requested(
                        session_id=self.session.id,
                        run=self.session.run,
                        model=self.route.model,
                        provider=self.route.provider,
                        attempt=number,
                        status=(failure and failure.status) or stream.status,
                        waited=sent_at - queued_at,
                        latency=trio.current_time() - sent_at,
                        input_tokens=tokens.input,
                        cached_tokens=tokens.cached,
                        output_tokens=tokens.output,
                        usd=usd,
                        error=self._safe(why) if why else None,
                    )
                    self.session.emit(event)
            failure = stream.failure
            if failure is not None and failure.kind is Kind.RATE_LIMIT:
                return stream, place.rate_limited(failure.retry_after)
        return stream, True

    async def _read(self, request: Request, stream: Stream) -> None:
        silence = trio.move_on_after(self._patience(first=True))

        @protected
        def receive(chunk: dict[str, Any]) -> None:
            before = stream.size
            stream.add(chunk)
            if stream.fault is not None:
                silence.cancel()
            elif stream.size > before:  # an empty chunk shows only that a proxy is alive
                silence.relative_deadline = self._patience(first=False)
                self.work.progress(None if request.is_summary else stream)

        try:
            with silence:
                await self.route.transport(request.body(self.route), receive)
            if silence.cancelled_caught and stream.fault is None:
                seconds = self._patience(first=not stream.size)
                stream.fault = Failure(Kind.SILENCE, f"it sent nothing for {seconds:g} s")
        finally:
            if not request.is_summary and (stream.size or stream.failure is None):
                self.work.report(stream)

    def _patience(self, first: bool) -> float:
        seconds = (first and self.config.first_heartbeat) or self.config.stale_after
        if seconds is None or seconds == math.inf:
            return LONGEST_SILENCE
        # A subagent has a clock of its own with that setting, which is to ring first.
        return seconds if self.session.parent is None else seconds + 1

    def _charge(self, stream: Stream, size: int, estimate: Tokens) -> tuple[Tokens, float]:
        if stream.tokens is not None:
            tokens = stream.tokens
            self.characters_per_token = min(max(size / tokens.input, 1), CHARACTERS_PER_TOKEN)
        elif stream.size or stream.failure is None:
            tokens = Tokens(estimate.input, estimated_tokens(stream.size))
        elif stream.usd:
            tokens = Tokens()
        else:
            return Tokens(), 0
        usd = tokens.usd(self.route.price) if stream.usd is None else stream.usd
        self.work.charge(usd, tokens.input + tokens.output, self.route.model)
        return tokens, usd
