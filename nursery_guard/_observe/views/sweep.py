"""The trees of one or more traces. Each has its own history, since each may have its own clock."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import attrs

from nursery_guard._observe.trace.roots import RootIds
from nursery_guard._observe.trace.trace_reading import TraceRow
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.safe_text import safe_line
from nursery_guard.events import Closed, Opened
from nursery_guard.trace import EventsLost

MOST_FAULTS = 20
OLD_TRACE = (
    "this trace is too old to say what sessions waited for: time queued for a permit after a wait "
    "shows as waiting, and the chain is inferred from the order of events and misses permit holders"
)


@attrs.define
class Sweep:
    trees: list[History] = attrs.Factory(list)
    lost: int = 0
    """How many events the writers had to drop."""
    _file: str | None = None
    _latest: dict[str, History] = attrs.Factory(dict)
    """By root id, in the current file."""
    _root_ids: RootIds = attrs.Factory(RootIds)
    _labels: Counter[str] = attrs.Factory(Counter)
    _mixed: dict[str, None] = attrs.Factory(dict)
    """The ids that two trees had at the same time."""

    def begin_file(self, name: str | None) -> None:
        """What follows belongs to none of the trees so far. The name goes into their labels."""
        self._file, self._latest, self._root_ids = name, {}, RootIds()

    def take(self, entries: Iterable[TraceRow]) -> None:
        for event, root_id in entries:
            if isinstance(event, EventsLost):
                self.lost += event.count
                continue
            is_old = root_id is None
            if root_id is None:
                root_id = self._root_ids.of(event)
            tree = self._latest.get(root_id)
            if tree is None or isinstance(event, Opened):
                tree = self._add_tree(root_id, records_waits=not is_old)
            elif isinstance(event, Closed) and has_ended(tree):
                self._mixed[root_id] = None
            tree(event)

    def _add_tree(self, root_id: str, records_waits: bool) -> History:
        label = safe_line(root_id, 60)
        if self._file is not None:
            label += f" in {safe_line(self._file, 100)}"
        self._labels[label] += 1
        if self._labels[label] > 1:
            label += f" #{self._labels[label]}"
        tree = History(root_id=root_id, label=label, records_waits=records_waits)
        self._latest[root_id] = tree
        self.trees.append(tree)
        return tree

    def warnings(self) -> list[str]:
        """What is missing or wrong, for a person to read."""
        faults = [fault for tree in self.trees for fault in tree.faults.values()]
        warnings = faults[:MOST_FAULTS]
        if len(faults) > MOST_FAULTS:
            warnings.append(f"{len(faults) - MOST_FAULTS:,} more sessions have such faults")
        for root_id in islice(self._mixed, MOST_FAULTS):
            warnings.append(
                f"trees with the id {safe_line(root_id, 60)!r} ran at the same time, so their rows "
                "are mixed up; give each its own id"
            )
        if self.lost:
            warnings.append(f"{self.lost:,} events were lost while this trace was written")
        if not any(tree.roots for tree in self.trees):
            warnings.append("the trace has no events")
        unfinished = [tree.label for tree in self.trees if tree.roots and not has_ended(tree)]
        if unfinished:
            which = f": {', '.join(unfinished[:MOST_FAULTS])}" if len(self.trees) > 1 else ""
            warnings.append(f"the trace ends before its tree does{which}")
        if not all(tree.records_waits for tree in self.trees):
            warnings.append(OLD_TRACE)
        return warnings


def has_ended(tree: History) -> bool:
    """Whether its root has closed, even if the trace lacks the root's start."""
    return any(root.id == tree.root_id and root.end is not None for root in tree.roots)
