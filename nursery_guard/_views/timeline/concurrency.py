"""The counts that the limits bound, over time.

Each is a step function, with the value that held once everything at that instant had happened.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

import attrs

from nursery_guard import State
from nursery_guard._views.history import History, Row

Steps = list[tuple[float, int]]


@attrs.frozen
class Chart:
    label: str
    counts: Steps
    peak: int
    gate: str | None = None
    limits: list[tuple[float, int | None]] = attrs.Factory(list)


@attrs.define
class _Slot:
    """A stretch for which one id held a slot. Runs that overlap share it."""

    id: str
    spawner: Row | None
    start: float
    end: float

    def changes(self) -> Steps:
        return [(self.start, 1), (self.end, -1)]


def charts(history: History) -> list[Chart]:
    def against(gate: str, label: str, counts: Steps) -> Chart:
        limits = [(time, getattr(each, gate)) for time, each in history.limit_changes]
        # The history also knows of a peak that lasted no time.
        peak = max(_peak(counts), history.peaks.get(gate, (0,))[0])
        return Chart(label, counts, peak, gate, limits)

    runs = [row for row in history.rows() if row.admitted]
    subagents = [row for row in runs if not row.is_monitor]
    slots = _slots(subagents)
    working = _total(_working(subagents))
    result = [
        Chart("Working", working, _peak(working)),
        against("live", "Live", _held(slots)),
        against("breadth", "Widest spawner", _widest(slots)),
        against("tree", "Started", _steps(dict(history.started_changes))),
    ]
    if monitors := _slots(row for row in runs if row.is_monitor):
        result.append(against("monitors", "Monitors", _held(monitors)))
    return result


def _slots(runs: Iterable[Row]) -> list[_Slot]:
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


def _working(rows: Iterable[Row]) -> Iterator[tuple[float, int]]:
    for row in rows:
        for start, end, state in row.spans(math.inf):
            if state is State.RUNNING:
                yield from [(start, 1), (end, -1)]


def _held(slots: Iterable[_Slot]) -> Steps:
    return _total(change for slot in slots for change in slot.changes())


def _total(changes: Iterable[tuple[float, int]]) -> Steps:
    total, after = 0, {}
    for time, change in sorted(changes):
        after[time] = total = total + change
    return _steps(after)


def _widest(slots: Iterable[_Slot]) -> Steps:
    """The most slots that the subagents of any one spawner held."""
    changes = [(*change, slot.spawner) for slot in slots for change in slot.changes()]
    held: defaultdict[Row, int] = defaultdict(int)
    reaching: Counter[int] = Counter()  # how many spawners hold at least so many
    widest, after = 0, {}
    for time, change, spawner in sorted(changes, key=itemgetter(0)):
        if spawner is not None:
            width = max(held[spawner], held[spawner] + change)
            held[spawner] += change
            reaching[width] += change
            after[time] = widest = max(widest, width) if reaching[width] else width - 1
    return _steps(after)


def _steps(after: dict[float, int]) -> Steps:
    """Keep the instants at which the count changed. What is unfinished never comes to its end."""
    steps: Steps = []
    for time, count in after.items():
        if time < math.inf and count != (steps[-1][1] if steps else 0):
            steps.append((time, count))
    return steps


def _peak(steps: Steps) -> int:
    return max((count for _, count in steps), default=0)
