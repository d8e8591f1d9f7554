"""What happened in a tree, folded from its events.

A row hangs only under one that came before it, and at most `DEEPEST` levels down. So the rows are
a shallow forest whatever the events say, and what does not fit is a fault, shown as a root.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import attrs

from nursery_guard import Limits, State, Usage, events
from nursery_guard._util.text import one_line
from nursery_guard.approval import Answered

Key = tuple[str, int]
NOTHING = Usage()
DEEPEST = 32
ENDED_KEPT = 100
"""How many of a parent's ended children a history that is not `whole` keeps."""


@attrs.define(eq=False)
class Row:
    """One run."""

    id: str
    run: int
    name: str
    start: float
    changes: list[tuple[float, State]]
    """Each state with the time at which it began. The last is the state now."""
    model: str | None = None
    is_monitor: bool = False
    parent: Row | None = None
    level: int = 1
    end: float | None = None
    error: str | None = None
    awaited: bool = False
    """Whether its parent was doing nothing but wait when it ended."""
    own: Usage = NOTHING
    subtree: Usage = NOTHING
    children: list[Row] = attrs.Factory(list)
    alive: dict[Row, None] = attrs.Factory(dict)
    """The children that have not ended."""
    forgotten: int = 0
    """Children that are no longer in the list."""
    refusals: list[events.Refused] = attrs.Factory(list)

    @property
    def state(self) -> State:
        return self.changes[-1][1]

    @property
    def admitted(self) -> bool:
        """False for a root, and for a row whose start is missing. Needs a whole history."""
        return self.changes[0][1] is State.QUEUED

    def until(self, now: float) -> float:
        return now if self.end is None else self.end

    def spans(self, now: float) -> Iterator[tuple[float, float, State]]:
        """From when to when it was in each state, short of its end."""
        ends = [*(time for time, _ in self.changes[1:]), now]
        for (start, state), end in zip(self.changes, ends, strict=True):
            if not state.ended:
                yield start, end, state

    def walk(self) -> Iterator[Row]:
        """Itself and its descendants, each before its own."""
        todo = [self]
        while todo:
            yield (row := todo.pop())
            todo.extend(reversed(row.children))


@attrs.define
class History:
    """An observer. One that is not `whole` keeps only what a live view shows, in flat memory."""

    whole: bool = True
    start: float | None = None
    now: float = 0
    """The latest time of any event, so time never runs backwards here."""
    roots: list[Row] = attrs.Factory(list)
    limits: Limits = attrs.Factory(Limits)
    limit_changes: list[tuple[float, Limits]] = attrs.Factory(list)
    live: int = 0
    started: int = 0
    started_changes: list[tuple[float, int]] = attrs.Factory(list)
    monitors: int = 0
    peaks: dict[str, tuple[int, int | None]] = attrs.Factory(dict)
    """By gate: the highest count, and the limit at that time."""
    refusals: Counter[str] = attrs.Factory(Counter)
    first_refusal: dict[str, str] = attrs.Factory(dict)
    answers: Counter[str] = attrs.Factory(Counter)
    usage: dict[str | None, Usage] = attrs.Factory(dict)
    """By model."""
    faults: dict[Key, str] = attrs.Factory(dict)
    _rows: dict[Key, Row] = attrs.Factory(dict)
    _missing_parent: dict[Row, Key] = attrs.Factory(dict)

    def rows(self) -> Iterator[Row]:
        for root in self.roots:
            yield from root.walk()

    def __call__(self, event: events.Event) -> None:
        if self.start is None:
            self.start = self.now = event.time
        self.now = max(self.now, event.time)
        started = self.started
        match event:
            case events.StateChanged():
                self._change(self._row(event), event.state)
            case events.Admitted():
                self._admit(event)
            case events.Ended():
                self.live, self.started, self.monitors = event.live, event.started, event.monitors
                self._end(event)
            case events.Charged():
                self._charge(event)
            case events.Refused():
                self.refusals[event.gate] += 1
                self.first_refusal.setdefault(event.gate, event.message)
                if self.whole:
                    self._row(event).refusals.append(event)
            case events.Opened():
                self._set_limits(event.limits)
                self.live = self.started = self.monitors = 0
                self._reach("depth", 1)
                self._add(event, "root", State.RUNNING, None)
            case events.LimitsChanged():
                self._set_limits(event.limits)
            case events.StartedReset():
                self.started = 0
            case events.Closed():
                self._end(event)
            case Answered():
                self.answers[event.answer or "Withdrawn"] += 1
        if self.whole and self.started != started:
            self.started_changes.append((self.now, self.started))

    def _set_limits(self, limits: Limits) -> None:
        self.limits = limits
        if self.whole:
            self.limit_changes.append((self.now, limits))

    def _reach(self, gate: str, count: int) -> None:
        if count >= self.peaks.get(gate, (1,))[0]:
            self.peaks[gate] = count, getattr(self.limits, gate)

    def _add(self, event: events.Event, name: str, state: State, parent: Row | None) -> Row:
        row = Row(event.session_id, event.run, name, self.now, [(self.now, state)], parent=parent)
        self._rows[row.id, row.run] = row
        if parent is None:
            self.roots.append(row)
        else:
            row.level = parent.level + 1
            parent.children.append(row)
            parent.alive[row] = None
        return row

    def _admit(self, event: events.Admitted) -> None:
        key, parent_key = (event.session_id, event.run), (event.parent_id, event.parent_run)
        parent = self._rows.get(parent_key)
        if key == parent_key or (parent is not None and self._closes_cycle(key, parent)):
            self._fault(key, "is its own ancestor: the parent links form a cycle")
            parent = None
        elif parent is None:
            self._fault(key, f"has the parent {one_line(event.parent_id, 60)!r}, which is missing")
        elif parent.level >= DEEPEST:
            self._fault(key, f"is more than {DEEPEST} levels down")
            parent = None
        row = self._add(event, event.name, State.QUEUED, parent)
        row.model, row.is_monitor = event.model, event.is_monitor
        if parent is None and self.whole:
            self._missing_parent[row] = parent_key

        self.live, self.started, self.monitors = event.live, event.started, event.monitors
        if event.is_monitor:
            self._reach("monitors", event.monitors)
        else:
            self._reach("depth", event.depth)
            self._reach("tree", event.started)
            self._reach("breadth", event.running)
            self._reach("live", event.live)

    def _closes_cycle(self, key: Key, parent: Row) -> bool:
        while self._missing_parent and parent.parent is not None:
            parent = parent.parent
        return self._missing_parent.get(parent) == key

    def _fault(self, key: Key, what: str) -> None:
        if self.whole:
            self.faults[key] = f"session {one_line(key[0], 60)!r} {what}"

    def _row(self, event: events.Event) -> Row:
        key = event.session_id, event.run
        if (row := self._rows.get(key)) is None:
            self._fault(key, "has events, but its start is missing")
            row = self._add(event, event.session_id, State.RUNNING, None)
        return row

    def _change(self, row: Row, state: State) -> None:
        if row.end is None:
            if not self.whole:
                row.changes.clear()
            row.changes.append((self.now, state))

    def _charge(self, event: events.Charged) -> None:
        def plus(usage: Usage) -> Usage:
            return Usage(usage.usd + event.usd, usage.tokens + event.tokens)

        self.usage[event.model] = plus(self.usage.get(event.model, NOTHING))
        # A session can be charged after its end, by when its row may be forgotten.
        row = self._row(event) if self.whole else self._rows.get((event.session_id, event.run))
        if row is not None:
            row.own = plus(row.own)
        while row is not None:
            row.subtree, row = plus(row.subtree), row.parent

    def _end(self, event: events.Ended | events.Closed) -> None:
        row = self._row(event)
        if row.end is not None:
            return
        self._change(row, event.state)
        row.end, row.error = self.now, event.error
        if (parent := row.parent) is not None:
            row.awaited = parent.state in (State.WAITING, State.STOPPING)
            del parent.alive[row]
        if not self.whole:
            del self._rows[row.id, row.run]
            if parent is None:
                self.roots.remove(row)
            else:
                _forget(row, parent)


def _forget(row: Row, parent: Row) -> None:
    """Fold the subtree that has just ended, and thin out its ended siblings now and then."""
    row.forgotten, row.children = row.forgotten + len(row.children), []
    if len(parent.children) > 2 * (len(parent.alive) + ENDED_KEPT):
        old = set([child for child in parent.children if child.end is not None][:-ENDED_KEPT])
        parent.children = [child for child in parent.children if child not in old]
        parent.forgotten += len(old)
