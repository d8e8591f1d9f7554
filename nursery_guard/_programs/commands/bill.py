"""What the relay cannot do for a program: refuse its start, and charge for what went past it.

A coding agent may report single requests, or the total of its whole conversation, or both. A total
includes the requests already reported, and the earlier runs of a resumed conversation. Only the
part of those reports that the relay has not charged is charged here.
"""

import attrs

from nursery_guard import Session, Usage
from nursery_guard._metering import Tokens, meter_of
from nursery_guard._policy.quota import QueuedRequest
from nursery_guard._util.ids import is_below
from nursery_guard.events import Event, LeaseChanged, Requested


async def check_caps(session: Session) -> None:
    """Raise `BudgetExhaustedError` if the cap of a quota over the session is used up."""
    gates = [quota._gate for quota in meter_of(session)._quotas.values()]
    if any(gate.usd is not None for gate in gates):
        async with QueuedRequest(session, "command", gates, pools=False).attempt_costing(0, 0):
            pass


@attrs.frozen(kw_only=True)
class Spending:
    """Tokens of four kinds that do not overlap, and their cost if the program knows it."""

    fresh: float = 0
    cache_read: float = 0
    cache_write: float = 0
    output: float = 0
    usd: float = 0


@attrs.define
class Bill:
    """The account of one conversation, over all its runs."""

    session: Session
    reported: Usage = attrs.Factory(Usage)
    charged: Usage = attrs.Factory(Usage)
    """By `settle`, and so not by the relay."""
    _requests: dict[str, Usage] = attrs.Factory(dict)
    _last_total: Usage = attrs.Factory(Usage)
    _reported_by_last_total: Usage = attrs.Factory(Usage)
    _relayed_tokens: int = 0
    _priced_tokens: int = 0
    """Those of the relayed tokens whose cost the meter knew."""
    _open_requests: set[tuple[str, int]] = attrs.Factory(set)

    def request(self, id: str, so_far: Spending) -> None:
        """One request's spending. A later report of the same request counts for the rise."""
        before = self._requests.get(id, Usage())
        rise = _excess(self._priced(so_far), over=before)
        self._requests[id] = _sum(before, rise)
        self.reported = _sum(self.reported, rise)

    def total(self, spending: Spending) -> None:
        """The whole conversation's spending."""
        total = self._priced(spending)
        if total == Usage():  # a run that could not begin knows nothing of the earlier runs
            return
        counted_afresh = total.tokens < self._last_total.tokens
        rise = total if counted_afresh else _excess(total, over=self._last_total)
        news = _excess(_sum(self._reported_by_last_total, rise), over=self.reported)
        self._last_total = total
        self.reported = self._reported_by_last_total = _sum(self.reported, news)

    def observe(self, event: Event) -> None:
        """Follow the requests that the relay meters, for the session and its subagents."""
        if event.session_id != self.session.id and not is_below(event.session_id, self.session.id):
            return
        match event:
            case LeaseChanged(lease="held"):
                self._open_requests.add((event.session_id, event.number))
            case LeaseChanged(lease="free"):
                self._open_requests.discard((event.session_id, event.number))
            case Requested():
                tokens = event.input_tokens + event.output_tokens
                self._relayed_tokens += tokens
                self._priced_tokens += 0 if event.unpriced else tokens

    def settle(self, *, is_final: bool = False) -> None:
        """Charge the session and its quotas for what has been reported and not yet charged."""
        if self._open_requests and not is_final:  # the relay may be about to charge for it
            return
        usd, tokens = self.reported.usd, self.reported.tokens
        # Tokens are compared, and not dollars, since the program's prices may differ from ours.
        if self._priced_tokens:
            usd *= 1 - self._priced_tokens / max(tokens, self._priced_tokens)
        owed = _excess(Usage(usd, max(0, tokens - self._relayed_tokens)), over=self.charged)
        if owed == Usage():
            return
        self.charged = _sum(self.charged, owed)
        self.session.charge(owed.usd, owed.tokens)
        for quota in meter_of(self.session)._quotas.values():
            quota._gate.add_spending(owed.usd)

    def _priced(self, spending: Spending) -> Usage:
        counts = {
            "input_tokens": int(spending.fresh + spending.cache_read + spending.cache_write),
            "cache_read_tokens": int(spending.cache_read),
            "cache_write_tokens": int(spending.cache_write),
            "output_tokens": int(spending.output),
        }
        tokens, usd, model = Tokens(counts), spending.usd, self.session.model
        if not usd and model and (tariff := meter_of(self.session)._model(model, None).tariff):
            # Not by the length of the prompt, since a report may add up many requests.
            usd = tokens.usd(tariff.at(0, {}))
        return Usage(usd, tokens.input + tokens.output)


def _sum(first: Usage, second: Usage) -> Usage:
    return Usage(first.usd + second.usd, first.tokens + second.tokens)


def _excess(usage: Usage, *, over: Usage) -> Usage:
    usd = round(usage.usd - over.usd, 12)  # or the error of the subtraction would be charged
    return Usage(max(0, usd), max(0, usage.tokens - over.tokens))
