"""The way of every model request: a hold, the gate, a cap that fits, a charge and an event.

The HTTP clients, the relay, the model loop and pydantic-ai all come through here.

Invariants:

- An attempt is sent only once the budgets and the quotas have room for its input, estimated on
  the high side, and for all the output that it allows. If they have less, it allows less.
- However an attempt ends, it is charged once, before its hold is given back.
- A journal gets a whole reply before the attempt's block is left, and so before its caller does.
- A request that is made inside an attempt is that attempt on its way out, and is not metered again.
"""

import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar

import attrs
import trio

from nursery_guard import BudgetExhaustedError, Savings, Session, Usage
from nursery_guard._metering.apis import Json
from nursery_guard._metering.far_trees import journal_of, queue_for
from nursery_guard._metering.journal.identity import Identity
from nursery_guard._metering.journal.recording import JournaledRequest, StoredReply
from nursery_guard._metering.metered_model import FEWEST_BYTES_PER_TOKEN
from nursery_guard._metering.prices import Tokens, listed_price
from nursery_guard._metering.provider_failures import BAD_REQUEST, Failure
from nursery_guard._metering.quotes import USUAL_BYTES_PER_TOKEN, WRAPPING, ModelCall, Quote
from nursery_guard._metering.reading import Reading, variant_of
from nursery_guard._metering.settings import Meter, has_dollar_cap
from nursery_guard._metering.transcriber import emit_request
from nursery_guard._metering.transcripts import events_of
from nursery_guard._policy.quota import QueuedRequest
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.models import provider_of
from nursery_guard._util.text import describe
from nursery_guard.events import Requested


@protected
@attrs.define(kw_only=True)
class Attempt:
    """One sending of a request. Its sender fills this in as the reply comes."""

    body: Json
    """What to send. It is the call's own object, unless its cap has been lowered."""
    is_lowered: bool
    reading: Reading
    stored: StoredReply | None = None
    """The reply, if a journal has it. Then nothing is to be sent."""
    is_recorded: bool = False
    """Whether a journal wants the reply, in `content`."""
    content: bytes = b""
    is_stream: bool = False
    """Whether `content` is server-sent events, and not one JSON value."""
    was_sent: bool = True
    """False if the server cannot have got it, which makes it free."""
    status: int | None = None
    error: str | None = None
    """Why it gave no usable reply, in words that are fit to show."""
    was_abandoned: bool = False
    """Whether we stopped waiting for it. A cancel sets this by itself."""
    tokens: Tokens = attrs.Factory(Tokens)
    usd: float | None = 0
    """These two are what it was charged, once the block has ended. None is an unknown cost."""
    _queued: QueuedRequest
    _require_whole_cap: Callable[[], None] = lambda: None
    _halve_added_cap: Callable[[], bool] = lambda: False

    def heard(self, status: int, headers: Mapping[str, str]) -> None:
        """Take in the head of the response, with its names in lower case."""
        self.status = status
        self.reading.add_headers(headers)
        self._queued.learn_limits(headers)

    def rate_limited(self, retry_after: float | None) -> bool:
        """Pause the provider for everyone, after a 429. Returns whether to ask again."""
        return self._queued.rate_limited(retry_after)

    def cap_was_refused(self, failure: Failure) -> bool:
        """Whether to ask again, since a cap that we added may be more than the model allows."""
        is_about_size = failure.status in BAD_REQUEST and "token" in failure.why.lower()
        return self.is_lowered and is_about_size and self._halve_added_cap()

    def shortfall(self) -> BudgetExhaustedError | None:
        """The refusal that the request would get if its cap could not be lowered."""
        try:
            self._require_whole_cap()
        except BudgetExhaustedError as refusal:
            return refusal
        return None


_open_attempts: ContextVar[Sequence[Attempt]] = ContextVar("open attempts", default=())
"""The attempt around the calling code. It is in a list, which tasks that outlive it find empty."""


@protected
@attrs.define(kw_only=True)
class _InnerAttempt(Attempt):
    """An attempt's sender has used a metered client, as a pydantic-ai model may."""

    _outer: Attempt
    _is_first: bool

    def heard(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self._outer.heard(status, headers)

    def rate_limited(self, retry_after: float | None) -> bool:
        """The outer sender reports the 429. Nothing pauses here, so it is asked again only once."""
        return self._is_first


@protected
class MeteredRequest:
    """A request for one reply of one model. It keeps its place at the gate over all attempts.

    A journal knows the request by what `asked` gives, or else by the call's body.
    """

    def __init__(
        self,
        meter: Meter,
        session: Session,
        call: ModelCall,
        asked: Callable[[], Json] | None = None,
    ) -> None:
        self._session = session
        self._meter = meter
        self._model = meter._model(call.model, call.url)
        self._label = call.label or self._model.name
        self._queued = queue_for(meter, session, self._model.name, call.model)
        self._attempts = 0
        self._highest_added_cap: int | None = None
        self._journal = journal_of(meter)
        if self._journal is not None:
            identity = Identity.of(call.body if asked is None else asked(), call.url)
            self._journaled = JournaledRequest.of(session, meter._sample, identity, self._label)

    @protected_asynccontextmanager
    async def attempt(
        self, call: ModelCall, *, savings: Savings | None = None, is_last_turn: bool = False
    ) -> AsyncIterator[Attempt]:
        """Wait until the request may go, and charge for it as the block ends, however it ends.

        Args:
            call: What to send this time. Its model must be the one that the request was made for.
            savings: Where a conversation keeps back the cost of its last turn. Each attempt
                leaves enough there for a last turn after its reply.
            is_last_turn: Whether this attempt is the one that may spend the savings.

        Raises:
            BudgetExhaustedError: A budget or a quota's cap has no room for a useful reply.
            MeterError: The model has no price, under a cap in dollars.
            JournalError: The journal cannot be used, or the run is offline and it has no reply.
        """
        session, model, queued_at = self._session, self._model, trio.current_time()
        self._attempts += 1
        for outer in _open_attempts.get():
            yield _InnerAttempt(
                body=call.body,
                is_lowered=False,
                reading=Reading(call.api),
                queued=self._queued,
                outer=outer,
                is_first=self._attempts == 1,
            )
            return

        quote = Quote(call=call, model=model, keeps_last_turn=bool(savings) and not is_last_turn)
        journal, is_offline = self._journal, self._meter._is_offline
        if journal is not None:
            if stored := await journal.take(self._journaled):
                yield await self._replay(quote, stored, savings, is_last_turn)
                return
            # Paying for a cut reply again leaves the budget as short as it was, so it refuses.
            if is_offline and (cut := await journal.take(self._journaled, True)):
                await self._replay(quote, cut, savings, is_last_turn)
                if quote.keeps_last_turn:  # that turn would follow, and it quoted the cut reply
                    await journal.check_may_send(self._journaled, is_offline)

        needs_price = not model.is_priced and has_dollar_cap(self._meter, session)
        priced = model.priced_or_alone(session, self._label) if needs_price else nullcontext()
        async with (
            priced,
            self._queued.attempt(
                quote.to_hold,
                keep=lambda: quote.last_turn(quote.output),
                input_tokens=math.ceil(call.size / USUAL_BYTES_PER_TOKEN),
                max_output=call.api.cap(call.body) if call.api.has_output else 0,
                savings=savings,
                overdraw=is_last_turn,
            ),
        ):
            cap = quote.cap_within(self._queued)
            if journal is not None:  # only now, since a budget's refusal was never stored
                await journal.check_may_send(self._journaled, is_offline)
            is_lowered, body = cap < quote.output, call.body
            if is_lowered:
                cap = min(cap, self._highest_added_cap or cap)
                body = call.api.with_cap(body, cap, provider_of(model.name))
            attempt = Attempt(
                body=body,
                is_lowered=is_lowered,
                reading=Reading(call.api, keeps_events=session.wants_content),
                is_recorded=journal is not None,
                queued=self._queued,
                require_whole_cap=lambda: quote.require(self._queued, quote.output),
                halve_added_cap=lambda: self._halve_added_cap(call, cap),
            )
            sent_at, open_attempts = trio.current_time(), [attempt]
            token = _open_attempts.set(open_attempts)
            try:
                yield attempt
            except BaseException as error:
                is_cancel = not isinstance(error, Exception)
                attempt.was_abandoned |= is_cancel
                attempt.error = "cancelled" if is_cancel else attempt.error or describe(error)
                raise
            finally:
                open_attempts.clear()
                _open_attempts.reset(token)
                self._settle(call, attempt, cap)
                if savings is not None and attempt.reading.ending is not None:
                    savings.keep(quote.last_turn(min(attempt.tokens.output, cap)))
                if session.observed:
                    self._emit(call, attempt, sent_at - queued_at, sent_at)

        # The ending is only the last choice's, and some servers call a cut tool call finished.
        ending = attempt.reading.ending
        is_cut = is_lowered and (ending == "length" or attempt.tokens.output >= cap)
        if journal is not None and ending and (is_cut or not attempt.error):
            reply = StoredReply(
                content=b"" if is_cut else attempt.content,
                is_stream=attempt.is_stream,
                tokens=attempt.tokens,
                usd=attempt.usd,
            )
            await journal.store(self._journaled, reply)

    def _halve_added_cap(self, call: ModelCall, cap: int) -> bool:
        if call.api.cap(call.body) is not None or cap // 2 < call.api.least_cap(call.body):
            return False
        self._highest_added_cap = cap // 2
        return True

    async def _replay(
        self, quote: Quote, stored: StoredReply, savings: Savings | None, is_last_turn: bool
    ) -> Attempt:
        """Leave the budgets and the estimates as the request first did. No quota hears of it."""
        session, call, tokens = self._session, quote.call, stored.tokens
        cost = Usage(stored.usd or 0, tokens.input + tokens.output)
        paying = session.expense(cost.usd, cost.tokens, overdraw=is_last_turn, savings=savings)
        try:
            async with paying as expense:
                expense.require(cost)
                session.charge(cost.usd, cost.tokens, model=self._label)
                if savings is not None:
                    quote.to_hold()
                    savings.keep(quote.last_turn(tokens.output))
        except BaseException:
            assert self._journal is not None
            await self._journal.put_back(self._journaled, stored)
            raise
        if tokens.input:
            self._model.learn_sizes(call.size, tokens, call.api.choices(call.body))
        if self._model.tariff is None:
            self._model.learn_cost(tokens, {}, stored.usd)
        attempt = Attempt(
            body=call.body,
            is_lowered=False,
            reading=Reading(call.api),
            stored=stored,
            status=200,
            tokens=tokens,
            usd=stored.usd,
            queued=self._queued,
        )
        if session.wants_content:
            attempt.reading.events = events_of(stored.content, stored.is_stream)
        if session.observed:
            self._emit(call, attempt, 0, trio.current_time())
        return attempt

    def _settle(self, call: ModelCall, attempt: Attempt, cap: int) -> None:
        model, reading = self._model, attempt.reading
        reported, usd = reading.tokens(), reading.usd()
        has_failed = (attempt.status or 0) >= 300 or bool(reading.error)
        is_empty = not (reported or usd or reading.characters)
        if is_empty and (has_failed or not attempt.was_sent):
            return

        is_whole = reading.ending is not None
        tokens = reported if reported and is_whole else _guess(call, attempt, reported, cap)
        variant = variant_of(call.body) | reading.variant
        if usd is None and model.tariff is None and reading.model:
            # A deployment or an alias has a name of its own, and its reply gives the real one.
            real = listed_price(reading.model)
            usd = None if real is None else real.usd(tokens, variant)
        if is_whole and (reported or usd is not None):
            model.learn_cost(tokens, variant, usd)
        elif usd is None and (attempt.status or attempt.was_abandoned) and not has_failed:
            model.silent_replies += 1
        if is_whole and reported:
            model.learn_sizes(call.size, reported, call.api.choices(call.body))

        if usd is None and model.tariff is not None:
            usd = model.tariff.usd(tokens, variant)
        elif usd is None and (learned := model.price_to_hold(tokens.input, variant)):
            usd = tokens.usd(learned)
        attempt.tokens, attempt.usd = tokens, usd
        self._session.charge(usd or 0, tokens.input + tokens.output, model=self._label)

    def _emit(self, call: ModelCall, attempt: Attempt, waited: float, sent_at: float) -> None:
        tokens, usd, stored = attempt.tokens, attempt.usd, attempt.stored
        event = Requested(
            session_id=self._session.id,
            run=self._session.run,
            model=self._label,
            provider=call.provider or self._model.provider,
            attempt=self._attempts,
            status=attempt.status,
            waited=waited,
            latency=trio.current_time() - sent_at,
            input_tokens=tokens.input,
            cached_tokens=tokens.cached,
            output_tokens=tokens.output,
            usd=usd or 0,
            unpriced=usd is None,
            replayed=stored is not None,
            journal_entry=None if stored is None else stored.number,
            error=attempt.error,
        )
        emit_request(self._session, event, call.body, attempt.reading.events)


def _guess(call: ModelCall, attempt: Attempt, reported: Tokens | None, cap: int) -> Tokens:
    """The usage of a reply that broke off, or whose server reported none."""
    reading = attempt.reading
    is_blind = reading.ending is None and reported is None
    bytes_per_token = FEWEST_BYTES_PER_TOKEN if is_blind else USUAL_BYTES_PER_TOKEN
    output = math.ceil(reading.characters / bytes_per_token)
    if attempt.was_abandoned and not call.streams:
        # Only a stream tells its server that the caller has left. This one is finished and billed.
        output = cap * call.api.choices(call.body)
    if reported is None:
        return Tokens.of(math.ceil(call.size / bytes_per_token) + WRAPPING * is_blind, output)
    return Tokens({**reported.counts, "output_tokens": max(reported.output, output)})
