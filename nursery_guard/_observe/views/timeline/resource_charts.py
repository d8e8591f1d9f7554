"""What a tree used of its permits, its rates and its budget, over time.

A pool, a rate or a budget may be shared with other trees. Only this tree's part is counted.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.timeline.charts import (
    Chart,
    Steps,
    as_steps,
    peak_of,
    running_total,
)
from nursery_guard.events import LeaseChanged, PermitChanged

E = TypeVar("E")
Timed = list[tuple[float, E]]
MINUTE = 60


def resource_charts(history: History) -> list[Chart]:
    return [*_permit_charts(history), *_rate_charts(history), *_spending_charts(history)]


def _permit_charts(history: History) -> Iterator[Chart]:
    pools: defaultdict[str | None, Timed[PermitChanged]] = defaultdict(list)
    for time, event in history.permit_changes:
        pools[event.pool].append((time, event))
    for pool, changes in pools.items():
        yield _permit_chart(f"Permits: {pool or 'no model'}", changes, "limit")
    if any(event.total is not None for _, event in history.permit_changes):
        yield _permit_chart("Permits in all", history.permit_changes, "total")


def _permit_chart(label: str, changes: Timed[PermitChanged], limit_field: str) -> Chart:
    held, queued = _occupancy((time, (e.session_id, e.run), e.permit) for time, e in changes)
    return Chart(label, held, peak_of(held), None, _limits(changes, limit_field), queued)


def _rate_charts(history: History) -> Iterator[Chart]:
    rates: defaultdict[str, Timed[LeaseChanged]] = defaultdict(list)
    for time, event in history.lease_changes:
        if event.rate is not None:
            rates[event.rate].append((time, event))
    for rate, changes in rates.items():
        held, queued = _occupancy((time, _request(event), event.lease) for time, event in changes)
        sent = _sent(changes)
        for label, limit_field, counts in (
            ("Requests at once", "concurrent", held),
            ("Requests a minute", "requests_per_minute", _last_minute((at, 1) for at, _ in sent)),
            ("Tokens a minute", "tokens_per_minute", _last_minute(sent)),
        ):
            limits = _limits(changes, limit_field)
            if any(limit is not None for _, limit in limits):
                counts = [(time, count) for time, count in counts if time <= history.now]
                yield Chart(f"{label}: {rate}", counts, peak_of(counts), None, limits, queued)


def _spending_charts(history: History) -> Iterator[Chart]:
    root, changes = history.roots[0], history.usage_changes
    if root.budget_usd is not None or history.usage.usd:
        spent = as_steps({time: round(usage.usd, 12) for time, usage in changes})
        budget = [] if root.budget_usd is None else [(root.start, root.budget_usd)]
        yield Chart("Dollars spent", spent, peak_of(spent), "budget", budget, in_dollars=True)
    if root.budget_tokens is not None:
        spent = as_steps({time: usage.tokens for time, usage in changes})
        budget = [(root.start, root.budget_tokens)]
        yield Chart("Tokens spent", spent, peak_of(spent), "budget", budget)


def _occupancy(changes: Iterable[tuple[float, Hashable, str]]) -> tuple[Steps, Steps]:
    """From each claim's changes: how many claims were `held`, and how many `queued`."""
    states: dict[Hashable, str] = {}
    counts: Counter[str] = Counter()
    held, queued = {}, {}
    for time, claim, state in changes:
        counts[states.get(claim, "free")] -= 1
        counts[state] += 1
        states[claim] = state
        held[time], queued[time] = counts["held"], counts["queued"]
    return as_steps(held), as_steps(queued)


def _limits(changes: Timed[E], field: str) -> list[tuple[float, float | None]]:
    """A new limit shows from the first event that carries it."""
    limits: list[tuple[float, float | None]] = []
    for time, event in changes:
        limit = getattr(event, field)
        limit = None if limit == math.inf else limit
        if not limits or limit != limits[-1][1]:
            limits.append((time, limit))
    return limits


def _request(event: LeaseChanged) -> Hashable:
    return event.session_id, event.run, event.number


def _sent(changes: Timed[LeaseChanged]) -> list[tuple[float, int]]:
    """When each request passed the gate, and the tokens that it counted for in the end."""
    sent: dict[Hashable, tuple[float, int]] = {}
    for time, event in changes:
        request = _request(event)
        if event.lease == "held":
            sent[request] = time, event.tokens
        elif event.lease == "free" and request in sent:
            sent[request] = sent[request][0], event.tokens
    return list(sent.values())


def _last_minute(amounts: Iterable[tuple[float, int]]) -> Steps:
    changes: Steps = []
    for time, amount in amounts:
        changes += [(time, amount), (time + MINUTE, -amount)]
    return running_total(changes)
