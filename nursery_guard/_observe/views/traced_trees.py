"""The trees of one or more traces. Each has its own history, since each may have its own clock."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice

import attrs

from nursery_guard import NurseryGuardError
from nursery_guard._observe.trace.roots import RootIds
from nursery_guard._observe.trace.trace_reading import TraceRow
from nursery_guard._observe.views.history import History
from nursery_guard._util.ids import parent_id
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import safe_line
from nursery_guard.events import Admitted, Closed, Opened
from nursery_guard.trace import EventsLost

MOST_TREES = 10_000
MOST_NESTED = 16
MOST_NESTED_LEVELS = 64
"""A charge counts at every level of every tree around it, so those two have bounds."""
MOST_FAULTS = 20
_SHARED = 16
"""How many characters all labels may have in common at either end."""
OLD_TRACE = (
    "this trace is too old to say what sessions waited for: time queued for a permit after a wait "
    "shows as waiting, and the chain is inferred from the order of events and misses permit holders"
)


@attrs.define
class TracedTrees:
    trees: list[History] = attrs.Factory(list)
    lost: int = 0
    """How many events the writers had to drop."""
    _file: str = ""
    _latest: dict[str, History] = attrs.Factory(dict)
    """By root id, in the current file."""
    _root_ids: RootIds = attrs.Factory(RootIds)
    _files: list[str] = attrs.Factory(list)
    """The name of each tree's file, or nothing if there is only one file."""
    _tree_of: dict[str, History] = attrs.Factory(dict)
    """By session id: the tree that it was last in."""
    _mixed: dict[str, None] = attrs.Factory(dict)
    """The ids that two trees had at the same time."""

    def begin_file(self, name: str) -> None:
        """What follows belongs to none of the trees so far. The name goes into their labels."""
        self._file, self._latest, self._root_ids = name, {}, RootIds()

    def take(self, rows: Iterable[TraceRow]) -> None:
        for event, root_id, traced_apart in rows:
            if isinstance(event, EventsLost):
                self.lost += event.count
                continue
            is_old = root_id is None
            if root_id is None:
                root_id = self._root_ids.of(event)
            tree = self._latest.get(root_id)
            if tree is None or isinstance(event, Opened):
                tree = self._add_tree(root_id, records_waits=not is_old)
            elif isinstance(event, Closed) and tree.has_ended:
                self._mixed[root_id] = None
            tree(event)
            if isinstance(event, Opened) and not traced_apart:
                self._find_enclosing(tree)
            if isinstance(event, Opened | Admitted):
                self._tree_of[event.session_id] = tree

    def _add_tree(self, root_id: str, records_waits: bool) -> History:
        if len(self.trees) >= MOST_TREES:
            raise NurseryGuardError(
                f"there are more trees than the limit of {MOST_TREES:,}: view fewer at a time"
            )
        tree = self._latest[root_id] = History(root_id=root_id, records_waits=records_waits)
        self.trees.append(tree)
        self._files.append(self._file)
        return tree

    def _find_enclosing(self, tree: History) -> None:
        outer = self._tree_of.get(tree.enclosing_id or "")
        if outer is not None and self._latest.get(outer.root_id) is outer:
            row = outer.live_run(tree.enclosing_id or "")
            tree.enclosing = None if row is None else (outer, row)
            _check_nesting(tree)

    def is_under_way(self) -> bool:
        """Whether the newest run goes on. An earlier one that never ended has crashed.

        The newest tree alone does not tell, since it may be inside another, or one of a sweep.
        """
        outermost = [tree for tree in self.trees if tree.enclosing is None]
        if not outermost:
            return True
        newest = outermost[-1]
        if newest.enclosing_id is None:
            return not newest.has_ended
        # Each tree of a sweep is inside a subagent of one session, which the trace need not have.
        sweep = parent_id(newest.enclosing_id)
        return any(
            not tree.has_ended and parent_id(tree.enclosing_id) == sweep
            for tree in outermost
            if tree.enclosing_id is not None
        )

    def finish(self) -> None:
        """Work out what depends on all the trees."""
        ids = _distinguishing([tree.root_id for tree in self.trees], 60)
        seen: Counter[str] = Counter()
        for tree, id, file in zip(self.trees, ids, _distinguishing(self._files, 100), strict=True):
            label = f"{id} in {file}" if file else id
            seen[label] += 1
            tree.label = label if seen[label] == 1 else f"{label} #{seen[label]}"
            if tree.enclosing is None:
                tree.is_counted_elsewhere = (
                    self._tree_of.get(tree.enclosing_id or "", tree) is not tree
                )
            else:
                tree.is_counted_elsewhere = tree.enclosing[0].is_counted_elsewhere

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
        unfinished = [tree.label for tree in self.trees if tree.roots and not tree.has_ended]
        if unfinished:
            which = f": {', '.join(unfinished[:MOST_FAULTS])}" if len(self.trees) > 1 else ""
            warnings.append(f"the trace ends before its tree does{which}")
        if not all(tree.records_waits for tree in self.trees):
            warnings.append(OLD_TRACE)
        return warnings


def _check_nesting(tree: History) -> None:
    trees, levels = 1, 0
    while tree.enclosing is not None:
        tree, row = tree.enclosing
        trees, levels = trees + 1, levels + row.level
    if trees > MOST_NESTED or levels > MOST_NESTED_LEVELS:
        raise NurseryGuardError(
            f"trees are nested deeper than the limit of {MOST_NESTED}, or of {MOST_NESTED_LEVELS} "
            "levels in all: give the inner trees a trace of their own"
        )


def _distinguishing(names: list[str], width: int) -> list[str]:
    """Leave out a long start or end that they all have, so that what differs is not cut off."""
    names = [Keys().hide(name) for name in names]
    if len(set(names)) > 1:
        for _ in "start", "end":
            shared = os.path.commonprefix(names)  # noqa: RUF071 (they need not be paths)
            if len(shared) > _SHARED:
                word = re.match(r"[\W_]?[^\W_]*", shared[: -_SHARED // 2 - 1 : -1])  # stays
                cut = len(shared) - (word.end() if word else 0)
                names = [f"…{name[cut:]}" for name in names]
            names = [name[::-1] for name in names]
    return [safe_line(name, width) for name in names]
