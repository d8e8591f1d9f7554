"""Getting one whole reply to one request: through the meter, and again after a failure."""

import itertools
import math
from collections import Counter
from http import HTTPStatus
from typing import Any

import attrs
import trio

from nursery_guard._metering import (
    ATTEMPTS,
    LONGEST_SILENCE,
    OUTAGES,
    Failure,
    FailureKind,
    MeteredRequest,
    ModelCall,
)
from nursery_guard._models.loop.attempts import ChatAttempt
from nursery_guard._models.loop.body import CHARACTERS_PER_TOKEN, ChatRequest
from nursery_guard._models.loop.conversation import ModelTurn
from nursery_guard._models.loop.loop_errors import ProviderError
from nursery_guard._models.loop.outages import Health
from nursery_guard._models.loop.routes import Route
from nursery_guard._models.loop.steering import Steering
from nursery_guard._util.logs import logger


@attrs.define(auto_exc=True)
class FailedForGood(Exception):
    """Carries an error up to the code that compacts or falls back, which needs its kind."""

    kind: FailureKind
    error: ProviderError


@attrs.define
class Requester:
    """Makes one run's requests to one model."""

    steering: Steering
    route: Route
    health: Health = attrs.Factory(Health)
    has_fallback: bool = False
    retries: bool = True
    characters_per_token: float = CHARACTERS_PER_TOKEN
    """Lowered if the server's reports show that this conversation's text is denser."""

    async def ask(self, request: ChatRequest) -> ModelTurn:
        """Cancelling this charges for what has come, and keeps it as partial work.

        Raises:
            FailedForGood: No more attempts are worth making.
            BudgetExhaustedError: A budget or a quota's cap has no room for it.
            MeterError: The model has no price, under a cap in dollars.
        """
        steering, call = self.steering, request.call(self.route)

        def asked() -> dict[str, Any]:
            """Whether we ask for usage depends on what the server has refused in this run."""
            return {name: value for name, value in call.body.items() if name != "stream_options"}

        queued = MeteredRequest(steering.meter, steering.session, call, self.route.asked or asked)
        failures: Counter[FailureKind] = Counter()
        try:
            for number in itertools.count(1):
                self._check_health(may_probe=number == 1)
                attempt, gate_goes_on = await self._attempt(request, call, queued)
                failure = attempt.failure
                if failure is None:
                    break
                if attempt.metered.cap_was_refused(failure):
                    continue
                if self._drop_stream_options(failure):
                    call = request.call(self.route)
                    continue
                failures[failure.kind] += 1
                most = ATTEMPTS.get(failure.kind, 1) if self.retries and gate_goes_on else 1
                if failures[failure.kind] >= most:
                    raise self._give_up(failure, number)
                await self._wait_to_retry(failure, failures[failure.kind], queued)
        finally:
            self.health.stop_retrying(queued)
        self.health.mark_up()
        steering.shortfall = attempt.shortfall
        return attempt.stream.turn(self.route.origin, steering.fit_to_keep)

    async def _attempt(
        self, request: ChatRequest, call: ModelCall, queued: MeteredRequest
    ) -> tuple[ChatAttempt, bool]:
        """Returns it once it has ended, with False after a 429 that the gate has given up on."""
        steering, gate_goes_on = self.steering, True
        going = queued.attempt(call, savings=steering.savings, is_last_turn=request.overdraw)
        async with going as metered:
            attempt = ChatAttempt(
                metered=metered,
                request=request,
                route=self.route,
                partial=steering.partial,
                first_patience=self._patience(first=True),
                patience=self._patience(first=False),
            )
            await attempt.send()
            failure = attempt.failure
            if failure is not None and failure.kind is FailureKind.RATE_LIMIT:
                gate_goes_on = metered.rate_limited(failure.retry_after)
        steering.count(metered)

        reported = attempt.tokens
        if reported is not None and attempt.is_prompt_cut:
            self.route = attrs.evolve(self.route, context=reported.input)
        elif reported is not None and self.route.context is not None:
            density = request.size() / reported.input
            self.characters_per_token = min(max(density, 1), CHARACTERS_PER_TOKEN)
        return attempt, gate_goes_on

    def _patience(self, first: bool) -> float:
        """A subagent has a clock of its own with the same settings, which would end its run.

        That clock is to ring first, unless there is a fallback to go on with.
        """
        config, is_root = self.steering.toolset.config, self.steering.session.parent is None
        must_be_first = self.has_fallback and not is_root
        if must_be_first and self.steering.partial.has_begun:  # its first_heartbeat is spent
            first = False
        seconds = (first and config.first_heartbeat) or config.stale_after
        if seconds is None or seconds == math.inf:
            return LONGEST_SILENCE
        if must_be_first:
            return seconds * 0.9
        return seconds if is_root else seconds + 1

    # Between attempts

    def _check_health(self, may_probe: bool) -> None:
        """Leave a model that is down. One with no fallback after it is tried all the same."""
        why = self.health.why_down
        if why is not None and self.has_fallback and not (may_probe and self.health.claim_probe()):
            raise FailedForGood(FailureKind.UNAVAILABLE, ProviderError(why))

    def _drop_stream_options(self, failure: Failure) -> bool:
        """If the server refused the field by which we ask for usage, do without it from now on."""
        params = self.route.params
        is_ours = "stream_options" not in params
        if not (
            is_ours and failure.kind is FailureKind.REFUSED and "stream_options" in failure.why
        ):
            return False
        self.route = attrs.evolve(self.route, params={**params, "stream_options": None})
        return True

    def _give_up(self, failure: Failure, attempts: int) -> FailedForGood:
        fit_to_show = self.steering.partial.fit_to_show
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        message = f"{self.route.model} failed{tries}: {fit_to_show(failure.why)}"
        if failure.status == HTTPStatus.UNAUTHORIZED and self.route.key_advice:
            message = f"{message.rstrip('.')}. {self.route.key_advice}"
        if failure.kind in OUTAGES:
            self.health.mark_down(message)
        code = None if failure.code is None else fit_to_show(failure.code)
        return FailedForGood(failure.kind, ProviderError(message, failure.status, code))

    async def _wait_to_retry(self, failure: Failure, count: int, queued: MeteredRequest) -> None:
        session, why = self.steering.session, self.steering.partial.fit_to_show(failure.why)
        logger.info("%s will be asked again: %s", self.route.model, why)
        if failure.kind is FailureKind.RATE_LIMIT:  # the gate does the waiting
            return
        retry_at = trio.current_time() + failure.delay(count)
        if self.has_fallback and self.health.why_down is None:
            await self.health.take_turn_to_retry(queued, session)
        self._check_health(may_probe=False)
        async with session.waiting():
            await trio.sleep_until(retry_at)
