"""What a tree used of its permits, its rates and its budget, over time.

A pool, a rate or a budget may be shared with other trees. Only this tree's part is counted.
A quota's chart alone has what all its users spent.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from nursery_guard._observe.views.costs import Pool
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import Row
from nursery_guard._observe.views.summary import budgets
from nursery_guard._observe.views.timeline.charts import (
    Chart,
    Steps,
    as_steps,
    peak_of,
    running_total,
)
from nursery_guard._observe.views.words import holders
from nursery_guard.events import LeaseChanged, PermitChanged

E = TypeVar("E")
Timed = list[tuple[float, E]]
MINUTE = 60
MOST_OF_A_KIND = 30
MOST_POOLS = 4


def resource_charts(history: History) -> list[Chart]:
    kinds = _permit_charts, _rate_charts, _pause_charts, _spending_charts, _quota_charts
    return [chart for kind in kinds for chart in islice(kind(history), MOST_OF_A_KIND)]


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


def _pause_charts(history: History) -> Iterator[Chart]:
    for provider, pauses in history.pauses.items():
        ends = (change for each in pauses for change in ((each.start, 1), (each.end, -1)))
        paused = [step for step in running_total(ends) if step[0] <= history.now]
        yield Chart(f"Paused: {provider}", paused, 1)


def _spending_charts(history: History) -> Iterator[Chart]:
    """The whole tree's, and those of the fullest budgets that several subagents share."""
    root = history.roots[0]
    shared = [pool for pool in budgets(history) if len(pool.holders) > 1][:MOST_POOLS]
    for pool in root.pool or Pool(None, None, spent=history.usage), *shared:
        changes = history.usage_changes
        whose = " spent"
        if pool in shared:
            changes = [change for change in changes if _is_under(change[1], pool)]
            whose = f" of {holders(pool)}"
        has_dollars = pool.spent.usd or not pool.spent.unpriced
        if has_dollars and (pool.usd is not None or pool.spent.usd):
            exact = running_total((time, cost.usd) for time, _, cost in changes)
            spent = [(time, round(usd, 12)) for time, usd in exact]
            budget = [] if pool.usd is None else [(root.start, pool.usd)]
            label = f"{'Known dollars' if pool.spent.unpriced else 'Dollars'}{whose}"
            yield Chart(label, spent, peak_of(spent), "budget", budget, in_dollars=True)
        if pool.tokens is not None:
            spent = running_total((time, cost.tokens) for time, _, cost in changes)
            budget = [(root.start, pool.tokens)]
            yield Chart(f"Tokens{whose}", spent, peak_of(spent), "budget", budget)


def _is_under(row: Row | None, pool: Pool) -> bool:
    while row is not None and row.pool is not pool:
        row = row.parent
    return row is not None


def _quota_charts(history: History) -> Iterator[Chart]:
    quotas: defaultdict[str, Timed[LeaseChanged]] = defaultdict(list)
    for time, event in history.lease_changes:
        if event.quota is not None:
            quotas[event.quota].append((time, event))
    for name, changes in quotas.items():
        spent = as_steps({time: event.quota_spent or 0 for time, event in changes})
        cap = _limits(changes, "quota_usd")
        if spent or not history.usage.unpriced:
            yield Chart(f"Quota: {name}", spent, peak_of(spent), None, cap, in_dollars=True)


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
