"""A tree's counts over time, each against its limit.

A count over time is a step function, with the value that held once everything at that instant had
happened. A pool, a rate or a budget may be shared with other trees, and only this tree's part is
counted. A quota's chart alone has what all its users spent.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import TypeVar

import attrs

from nursery_guard._observe.views.costs import BudgetUse
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import Activity, RunRow
from nursery_guard._observe.views.summary import budgets
from nursery_guard._observe.views.words import holders
from nursery_guard.events import LeaseChanged, PermitChanged

E = TypeVar("E")
Timed = list[tuple[float, E]]
Steps = list[tuple[float, float]]
"""Each time at which a count changed, with its value from then on."""

MINUTE = 60
MOST_OF_A_KIND = 30
MOST_BUDGETS = 4


@attrs.frozen
class Chart:
    label: str
    counts: Steps
    peak: float
    gate: str | None = None
    limits: Sequence[tuple[float, float | None]] = ()
    queued: Steps = attrs.Factory(list)
    """How many were waiting for the thing that is counted."""
    in_dollars: bool = False


def charts_of(history: History) -> list[Chart]:
    """Money comes first, since the page has room for only some charts at once."""
    kinds = (
        _gate_charts,
        _permit_charts,
        _rate_charts,
        _pause_charts,
        _spending_charts,
        _quota_charts,
    )
    charts = (chart for kind in kinds for chart in islice(kind(history), MOST_OF_A_KIND))
    return sorted(charts, key=lambda chart: not chart.in_dollars)


def _running_total(changes: Iterable[tuple[float, float]]) -> Steps:
    total: float = 0
    after = {}
    for time, change in sorted(changes):
        total += change
        after[time] = total
    return _as_steps(after)


def _as_steps(after: Mapping[float, float]) -> Steps:
    """Keep the instants at which the count changed. What is unfinished never comes to its end."""
    steps: Steps = []
    for time, count in after.items():
        if time < math.inf and count != (steps[-1][1] if steps else 0):
            steps.append((time, count))
    return steps


def _peak_of(steps: Steps) -> float:
    return max((count for _, count in steps), default=0)


# The counts that admission's limits bound


@attrs.define
class _Slot:
    """A stretch for which one id held a slot. Runs that overlap share it."""

    id: str
    spawner: RunRow | None
    start: float
    end: float

    def changes(self) -> list[tuple[float, int]]:
        return [(self.start, 1), (self.end, -1)]


def _gate_charts(history: History) -> Iterator[Chart]:
    def against(gate: str, label: str, counts: Steps) -> Chart:
        limits = [(time, getattr(each, gate)) for time, each in history.limit_changes]
        # The history also knows of a peak that lasted no time.
        peak = max(_peak_of(counts), history.peaks.get(gate, (0,))[0])
        return Chart(label, counts, peak, gate, limits)

    if slots := _slots(history.subagent_runs):
        working = _running_total(_working(history.subagent_runs))
        yield Chart("Working", working, _peak_of(working))
        yield against("live", "Live", _held(slots))
        yield against("breadth", "Widest spawner", _widest(slots))
        yield against("tree", "Started", _as_steps(dict(history.started_changes)))
    if slots := _slots(history.monitor_runs):
        yield against("monitors", "Monitors", _held(slots))


def _slots(runs: Iterable[RunRow]) -> list[_Slot]:
    slots: list[_Slot] = []
    latest: dict[str, _Slot] = {}
    for row in sorted(runs, key=lambda row: row.start):
        end = math.inf if row.end is None else row.end
        slot = latest.get(row.id)
        if slot is not None and row.start < slot.end:
            slot.end = max(slot.end, end)
        else:
            latest[row.id] = _Slot(row.id, row.parent, row.start, end)
            slots.append(latest[row.id])
    return slots


def _working(rows: Iterable[RunRow]) -> Iterator[tuple[float, int]]:
    for row in rows:
        for start, end, phase in row.spans(math.inf):
            if phase.activity is Activity.RUNNING:
                yield from [(start, 1), (end, -1)]


def _held(slots: Iterable[_Slot]) -> Steps:
    return _running_total(change for slot in slots for change in slot.changes())


def _widest(slots: Iterable[_Slot]) -> Steps:
    """The most slots that the subagents of any one spawner held."""
    changes = [(*change, slot.spawner) for slot in slots for change in slot.changes()]
    held: defaultdict[RunRow, int] = defaultdict(int)
    reaching: Counter[int] = Counter()  # how many spawners hold at least so many
    widest, after = 0, {}
    for time, change, spawner in sorted(changes, key=itemgetter(0)):
        if spawner is not None:
            width = max(held[spawner], held[spawner] + change)
            held[spawner] += change
            reaching[width] += change
            after[time] = widest = max(widest, width) if reaching[width] else width - 1
    return _as_steps(after)


# What the tree used of its permits, its rates and its budgets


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
    return Chart(label, held, _peak_of(held), None, _limits(changes, limit_field), queued)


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
                yield Chart(f"{label}: {rate}", counts, _peak_of(counts), None, limits, queued)


def _pause_charts(history: History) -> Iterator[Chart]:
    for provider, pauses in history.pauses.items():
        ends = (change for each in pauses for change in ((each.start, 1), (each.end, -1)))
        paused = [step for step in _running_total(ends) if step[0] <= history.now]
        yield Chart(f"Paused: {provider}", paused, 1)


def _spending_charts(history: History) -> Iterator[Chart]:
    """The whole tree's, and those of the fullest budgets that several subagents share."""
    root = history.roots[0]
    shared = [use for use in budgets(history) if len(use.holders) > 1][:MOST_BUDGETS]
    for use in root.budget or BudgetUse(None, None, spent=history.usage), *shared:
        changes = history.usage_changes
        whose = " spent"
        if use in shared:
            changes = [change for change in changes if _is_under(change[1], use)]
            whose = f" of {holders(use)}"
        has_dollars = use.spent.usd or not use.spent.unpriced
        if has_dollars and (use.usd is not None or use.spent.usd):
            exact = _running_total((time, cost.usd) for time, _, cost in changes)
            spent = [(time, round(usd, 12)) for time, usd in exact]
            budget = [] if use.usd is None else [(root.start, use.usd)]
            label = f"{'Known dollars' if use.spent.unpriced else 'Dollars'}{whose}"
            yield Chart(label, spent, _peak_of(spent), "budget", budget, in_dollars=True)
        if use.tokens is not None:
            spent = _running_total((time, cost.tokens) for time, _, cost in changes)
            budget = [(root.start, use.tokens)]
            yield Chart(f"Tokens{whose}", spent, _peak_of(spent), "budget", budget)


def _is_under(row: RunRow | None, use: BudgetUse) -> bool:
    while row is not None and row.budget is not use:
        row = row.parent
    return row is not None


def _quota_charts(history: History) -> Iterator[Chart]:
    quotas: defaultdict[str, Timed[LeaseChanged]] = defaultdict(list)
    for time, event in history.lease_changes:
        if event.quota is not None:
            quotas[event.quota].append((time, event))
    for name, changes in quotas.items():
        spent = _as_steps({time: event.quota_spent or 0 for time, event in changes})
        cap = _limits(changes, "quota_usd")
        if spent or not history.usage.unpriced:
            yield Chart(f"Quota: {name}", spent, _peak_of(spent), None, cap, in_dollars=True)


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
    return _as_steps(held), _as_steps(queued)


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
    return _running_total(changes)
