"""One request's way through its meter's journal, beside its way through the meter."""

from collections.abc import Container

import attrs

from nursery_guard import RootSession, Session, SessionLocal, Usage
from nursery_guard._metering.apis import Json
from nursery_guard._metering.journal.identity import Identity
from nursery_guard._metering.journal.recording import Journal, Sample, StoredReply
from nursery_guard._metering.metered_request import Attempt, MeteredRequest, ModelCall
from nursery_guard._metering.settings import Meter, upward
from nursery_guard._metering.transcriber import emit_request
from nursery_guard._metering.transcripts import events_of
from nursery_guard._util.interrupts import protected
from nursery_guard.events import Requested

_samples = SessionLocal[Sample | None]("sample", None)


def name_sample(root: RootSession, name: str, others: Container[str] = ()) -> None:
    """Among equal requests, give this tree's the replies that a tree of this name had before.

    `others` are the names of the trees beside it, whose replies it must leave to them.
    """
    _samples.set(root, Sample(name, others))


@protected
@attrs.frozen
class JournaledRequest:
    _journal: Journal
    _is_offline: bool
    _session: Session
    _identity: Identity
    _sample: Sample
    _label: str

    @classmethod
    def of(
        cls, meter: Meter, session: Session, call: ModelCall, asked: Json, options: str = ""
    ) -> "JournaledRequest | None":
        """`asked` is the request as its caller made it. Returns None if there is no journal."""
        if meter._journal is None:
            return None
        sample = next(filter(None, map(_samples.get, upward(session))), Sample())
        label = call.label or meter._model(call.model, call.url).name
        identity = Identity.of(asked, call.url, options)
        return cls(meter._journal, meter._is_offline, session, identity, sample, label)

    async def replay(self, meter: Meter, call: ModelCall) -> StoredReply | None:
        """Take a stored reply and charge the budgets for it. None means that it must be sent.

        Raises:
            BudgetExhaustedError: A budget has no room for it.
            JournalError: It is not stored, and the run is offline or the journal is unusable.
        """
        session = self._session
        stored = await self._journal.take(self._identity, session, self._sample)
        if stored is None and self._is_offline:
            # A request that a budget refused was never stored, and must be refused again.
            async with MeteredRequest(meter, session, call).attempt(call) as attempt:
                attempt.was_sent, attempt.error = False, "the run is offline"
            raise self._journal.not_stored(self._identity, self._label)
        if stored is None:
            self._journal.check_writable()
            return None

        tokens = stored.tokens
        cost = Usage(stored.usd or 0, tokens.input + tokens.output)
        async with session.expense(cost.usd, cost.tokens) as expense:
            expense.require(cost)
            session.charge(cost.usd, cost.tokens, model=self._label)
        if session.observed:
            event = Requested(
                session_id=session.id,
                run=session.run,
                model=self._label,
                attempt=1,
                status=200,
                waited=0,
                latency=0,
                input_tokens=tokens.input,
                cached_tokens=tokens.cached,
                output_tokens=tokens.output,
                usd=cost.usd,
                unpriced=stored.usd is None,
                replayed=True,
                journal_entry=stored.number,
            )
            events = events_of(stored.content, stored.is_stream) if session.wants_content else ()
            emit_request(session, event, call.body, events)
        return stored

    async def record(self, attempt: Attempt, content: bytes, *, is_stream: bool) -> None:
        """Store an attempt's reply, unless it failed, broke off or was cut by our own cap."""
        ending = attempt.reading.ending
        if attempt.error or ending is None or (attempt.is_lowered and ending == "length"):
            return
        reply = StoredReply(
            content=content, is_stream=is_stream, tokens=attempt.tokens, usd=attempt.usd
        )
        await self._journal.store(self._identity, self._session, self._sample, self._label, reply)
