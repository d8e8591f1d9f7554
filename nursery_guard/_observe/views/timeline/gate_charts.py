"""The counts that admission's limits bound, over time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

import attrs

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import Activity, Row
from nursery_guard._observe.views.timeline.charts import (
    Chart,
    Steps,
    as_steps,
    peak_of,
    running_total,
)


@attrs.define
class _Slot:
    """A stretch for which one id held a slot. Runs that overlap share it."""

    id: str
    spawner: Row | None
    start: float
    end: float

    def changes(self) -> list[tuple[float, int]]:
        return [(self.start, 1), (self.end, -1)]


def gate_charts(history: History) -> list[Chart]:
    def against(gate: str, label: str, counts: Steps) -> Chart:
        limits = [(time, getattr(each, gate)) for time, each in history.limit_changes]
        # The history also knows of a peak that lasted no time.
        peak = max(peak_of(counts), history.peaks.get(gate, (0,))[0])
        return Chart(label, counts, peak, gate, limits)

    runs = [row for row in history.rows() if row.admitted]
    subagents = [row for row in runs if not row.is_monitor]
    slots = _slots(subagents)
    working = running_total(_working(subagents))
    result = [
        Chart("Working", working, peak_of(working)),
        against("live", "Live", _held(slots)),
        against("breadth", "Widest spawner", _widest(slots)),
        against("tree", "Started", as_steps(dict(history.started_changes))),
    ]
    monitors = _slots(row for row in runs if row.is_monitor)
    if monitors:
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
        for start, end, phase in row.spans(math.inf):
            if phase.activity is Activity.RUNNING:
                yield from [(start, 1), (end, -1)]


def _held(slots: Iterable[_Slot]) -> Steps:
    return running_total(change for slot in slots for change in slot.changes())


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
    return as_steps(after)
