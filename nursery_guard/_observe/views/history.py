"""What happened in one tree, folded from its events.

A row hangs only under one that came before it, and at most `DEEPEST` levels down. So the rows are
a shallow forest whatever the events say, and what does not fit is a fault, shown as a root.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import attrs

from nursery_guard import Limits, State, events
from nursery_guard._observe.trace.schema import DEEPEST, KINDS
from nursery_guard._observe.views.costs import BudgetUse, Cost
from nursery_guard._observe.views.rows import (
    FOR_BACK_OFF,
    FOR_BUDGET,
    SOON,
    Activity,
    Holdups,
    Moment,
    RunRow,
)
from nursery_guard._util.text import CAUSED_BY, safe_line
from nursery_guard.approval import Answered, Asked

Key = tuple[str, int]
ENDED_KEPT = 100
"""How many of a parent's ended children a history that is not `whole` keeps."""
LONGEST_LABEL = 1000
"""Characters. One label can be shown for every run or phase, so its length has a bound."""
_OURS = frozenset(KINDS.values())


@attrs.define
class ModelTotals:
    """The runs that were given one model, and the requests and charges that really went to it."""

    runs: int = 0
    queued: float = 0
    """Seconds that those runs were queued, in all."""
    requests: int = 0
    rate_limited: int = 0
    """Requests that were answered with HTTP 429."""
    retries: int = 0
    gate_seconds: float = 0
    usage: Cost = attrs.Factory(Cost)


@attrs.define
class Pause:
    """A stretch for which a provider's requests were held back."""

    start: float
    end: float
    reason: str | None
    """None if this tree did not begin it."""


@attrs.define(eq=False)
class History:
    """An observer. One that is not `whole` keeps only what a live view shows, in flat memory."""

    whole: bool = True
    root_id: str = ""
    label: str = ""
    """What tells it from the other trees that are shown with it."""
    records_waits: bool = True
    """False for a trace without root ids, which does not say what a session waited for."""
    enclosing_id: str | None = None
    enclosing: tuple[History, RunRow] | None = None
    """The run around it, if one observer heard both trees, and so heard its charges only here."""
    is_counted_elsewhere: bool = False
    """Whether the trace of an enclosing tree, which has its charges too, is shown with it."""

    start: float | None = None
    now: float = 0
    """The latest time of any event, so time never runs backwards here."""
    roots: list[RunRow] = attrs.Factory(list)
    subagent_runs: list[RunRow] = attrs.Factory(list)
    monitor_runs: list[RunRow] = attrs.Factory(list)
    faults: dict[Key, str] = attrs.Factory(dict)

    limits: Limits = attrs.Factory(Limits)
    live: int = 0
    started: int = 0
    monitors: int = 0
    peaks: dict[str, tuple[int, int | None]] = attrs.Factory(dict)
    """By gate: the highest count, and the limit at that time."""
    refusals: Counter[str] = attrs.Factory(Counter)
    first_refusal: dict[str, str] = attrs.Factory(dict)
    answers: Counter[str] = attrs.Factory(Counter)
    usage: Cost = attrs.Factory(Cost)
    budgets: dict[int | str, BudgetUse] = attrs.Factory(dict)
    """The subagents' budgets, by their numbers, or by their ids in a trace without those."""
    pauses: dict[str, list[Pause]] = attrs.Factory(dict)
    """By provider."""
    models: defaultdict[str | None, ModelTotals] = attrs.Factory(lambda: defaultdict(ModelTotals))
    """The requests and the charges. Runs are counted afterwards, from the rows."""

    # What the charts are drawn from, each with its time.
    limit_changes: list[tuple[float, Limits]] = attrs.Factory(list)
    started_changes: list[tuple[float, int]] = attrs.Factory(list)
    usage_changes: list[tuple[float, RunRow, Cost]] = attrs.Factory(list)
    permit_changes: list[tuple[float, events.PermitChanged]] = attrs.Factory(list)
    lease_changes: list[tuple[float, events.LeaseChanged]] = attrs.Factory(list)

    _step: int = 0
    _rows: dict[Key, RunRow] = attrs.Factory(dict)
    _live_runs: dict[str, dict[RunRow, None]] = attrs.Factory(dict)
    """By id: the live runs, which take turns."""
    _holders: dict[str, RunRow] = attrs.Factory(dict)
    """By id: the run to blame for a permit or a lease that comes from that session."""
    _last_release: Moment | None = None
    """When a run last let go of a permit that it had used."""
    _last_payment: Moment | None = None
    """When a run was last charged or ended a request, either of which can free room in a budget."""
    _missing_parent: dict[RunRow, Key] = attrs.Factory(dict)

    def rows(self) -> Iterator[RunRow]:
        """Each before its descendants."""
        todo = self.roots[::-1]
        while todo:
            row = todo.pop()
            yield row
            todo += row.children[::-1]

    def find(self, id: str, run: int = 1) -> RunRow | None:
        return self._rows.get((id, run))

    def live_run(self, id: str) -> RunRow | None:
        return next(iter(self._live_runs.get(id, ())), None)

    @property
    def seconds(self) -> float:
        return self.now - (self.start or 0)

    @property
    def has_ended(self) -> bool:
        """Whether its root has closed, even if the trace lacks the root's start."""
        root = self.find(self.root_id)
        return root is not None and root.end is not None

    def __call__(self, event: events.Event) -> None:
        if type(event) not in _OURS:  # a user's event may hold anything, even as its time
            return
        if self.start is None:
            self.start = self.now = event.time
        self.now = max(self.now, event.time)
        self._step += 1
        started = self.started
        self._take(event)
        if self.whole and self.started != started:
            self.started_changes.append((self.now, self.started))

    def _take(self, event: events.Event) -> None:
        match event:
            case events.StateChanged():
                self._change_state(event)
            case events.Admitted():
                self._admit(event)
            case events.Ended():
                self.live, self.started, self.monitors = event.live, event.started, event.monitors
                self._end(event)
            case events.Charged():
                self._spend(event, Cost(event.usd, event.tokens))
            case events.PermitChanged():
                self._change_permit(event)
            case events.LeaseChanged():
                self._change_lease(event)
            case events.Throttled():
                self._throttle(event)
            case events.Requested():
                self._count_request(event)
            case events.FellBack() | events.Compacted() if self.whole:
                self._row(event).incidents.append(event)
            case events.Said() if self.whole:
                self._row(event).transcript.append(event)
            case events.Paused() if self.whole:
                self._pause(event)
            case events.Described():
                if row := self.find(event.session_id, event.run):
                    row.description = _cut(event.description)
            case events.Named():
                self._name(event)
            case events.Refused():
                self._refuse(event)
            case events.Opened():
                self._open(event)
            case events.LimitsChanged():
                self._set_limits(event.limits)
            case events.StartedReset():
                self.started = 0
            case events.Closed():
                self._end(event)
            case Asked():
                self._ask(event, 1)
            case Answered():
                self.answers[event.answer or "Withdrawn"] += 1
                self._ask(event, -1)

    # Starts and ends

    def _open(self, event: events.Opened) -> None:
        self.root_id, self.enclosing_id = event.session_id, event.enclosing_id
        self._set_limits(event.limits)
        self.live = self.started = self.monitors = 0
        self._reach("depth", 1)
        root = self._add(event, "root", State.RUNNING, None)
        root.budget = _budget_use(event)

    def _admit(self, event: events.Admitted) -> None:
        parent = self._parent_of(event)
        row = self._add(event, _cut(event.name), State.QUEUED, parent)
        row.kind, row.model = "monitor" if event.is_monitor else "subagent", event.model
        if self.whole:
            (self.monitor_runs if event.is_monitor else self.subagent_runs).append(row)
        row.budget = _budget_use(event)
        if row.budget is not None and self.whole:
            key = row.id if event.budget_number is None else event.budget_number
            row.budget = self.budgets.setdefault(key, row.budget)
            row.budget.holders[row.id] = row.name
        if parent is None and self.whole:
            self._missing_parent[row] = event.parent_id, event.parent_run
        earlier = self._rows.get((row.id, row.run - 1))
        if row.run > 1 and parent is not None and not self.whole:  # an ended run has no key
            earlier = next((each for each in parent.children[-2::-1] if each.id == row.id), None)
        if earlier is not None:
            row.follow(earlier)
            row.earlier = earlier if self.whole else None

        self.live, self.started, self.monitors = event.live, event.started, event.monitors
        if event.is_monitor:
            self._reach("monitors", event.monitors)
        else:
            self._reach("depth", event.depth)
            self._reach("tree", event.started)
            self._reach("breadth", event.running)
            self._reach("live", event.live)

    def _add(self, event: events.Event, name: str, state: State, parent: RunRow | None) -> RunRow:
        runs = self._live_runs.setdefault(event.session_id, {})
        holdups = Holdups(earlier_run=bool(runs))
        row = RunRow(event.session_id, event.run, name, self.now, state, [], holdups, parent=parent)
        self._update_phase(row)
        runs[row] = None
        self._rows[row.id, row.run] = row
        if parent is None:
            self.roots.append(row)
        else:
            row.level = parent.level + 1
            parent.children.append(row)
            parent.alive[row] = None
        return row

    def _end(self, event: events.Ended | events.Closed) -> None:
        row = self._row(event)
        if row.end is not None:
            return
        row.state, row.error, row.holdups = event.state, event.error, None
        if event.error and event.error_lines:
            causes = (line for line in event.error_lines.split("\n") if line.startswith(CAUSED_BY))
            row.error = "; ".join([event.error, *causes])
        row.end, row.end_step = self.now, self._step
        self._pass_turn(row)
        if row.parent is not None:
            del row.parent.alive[row]
        if not self.whole:
            del self._rows[row.id, row.run]
            if row.parent is None:
                self.roots.remove(row)
            else:
                _forget(row, row.parent)

    def _pass_turn(self, row: RunRow) -> None:
        del self._live_runs[row.id][row]
        following = self.live_run(row.id)
        if following is None:
            del self._live_runs[row.id]
            return
        if following.holdups is not None and following.holdups.earlier_run:
            following.holdups.earlier_run = False
            if self.whole and following.state is State.QUEUED:
                following.phases[-1].released_by = Moment(row, self._step, self.now)
            self._update_phase(following)

    # What a run is doing

    def _update_phase(self, row: RunRow) -> None:
        row.update_phase(self._step, self.now)
        if not self.whole:
            del row.phases[:-1]

    def _live(self, event: events.Event) -> tuple[RunRow, Holdups] | None:
        """The event's run, unless that has ended or was never seen."""
        row = self._rows.get((event.session_id, event.run))
        return None if row is None or row.holdups is None else (row, row.holdups)

    def _change_state(self, event: events.StateChanged) -> None:
        row = self._row(event)
        if row.holdups is None:
            return
        waker = self.find(event.woken_by or "", event.woken_by_run or 1)
        if waker is not None and waker.end is not None:
            for phase in row.phases[-2:]:  # it may have queued for its permit since
                if phase.activity is Activity.WAITING:
                    phase.released_by = Moment(waker, waker.end_step, waker.end)
        row.state, row.holdups.permit = event.state, False
        self._update_phase(row)

    def _change_permit(self, event: events.PermitChanged) -> None:
        if self.whole:
            self.permit_changes.append((self.now, event))
        if live := self._live(event):
            row, holdups = live
            if event.permit == "held":
                self._hand_over(row, event.taken_from, Activity.QUEUED)
                return
            if event.permit == "free" and self.whole:
                self._note_release(row)
            holdups.permit = event.permit == "queued"
            self._update_phase(row)

    def _note_release(self, row: RunRow) -> None:
        """A run that is cancelled just as its turn comes only passes on another's permit."""
        release = self._if_recent(self._last_release)
        if self._holders.get(row.id) is row:
            self._last_release = Moment(row, self._step, self.now)
        elif release is not None:
            self._holders[row.id] = release.row

    def _if_recent(self, moment: Moment | None) -> Moment | None:
        return moment if moment is not None and self.now - moment.time <= SOON else None

    def _change_lease(self, event: events.LeaseChanged) -> None:
        if self.whole:
            self.lease_changes.append((self.now, event))
        if live := self._live(event):
            row, holdups = live
            holdups.queued_leases.discard(event.number)
            holdups.held_leases.discard(event.number)
            if event.lease == "queued":
                holdups.queued_leases.add(event.number)
            elif event.lease == "held":
                holdups.held_leases.add(event.number)
                self._hand_over(row, event.taken_from, Activity.THROTTLED)
            self._update_phase(row)

    def _hand_over(self, row: RunRow, taken_from: str | None, held_up_as: Activity) -> None:
        """`row` has got a permit or a lease. One from another tree has no holder here."""
        if not self.whole:
            return
        holder, phase = self._holders.get(taken_from or ""), row.phases[-1]
        if holder is not None and holder is not row and phase.activity is held_up_as:
            phase.released_by = Moment(holder, self._step, holder.until(self.now))
        self._holders[row.id] = row

    def _throttle(self, event: events.Throttled) -> None:
        if live := self._live(event):
            row, holdups = live
            reason, blocks = _cut(event.reason), holdups.throttles
            if event.active:
                blocks[reason] = blocks.pop(reason, 0) + 1
            elif reason in blocks:
                blocks[reason] -= 1
                if not blocks[reason]:
                    del blocks[reason]
                self._explain_budget_wait(row)
            self._update_phase(row)

    def _pause(self, event: events.Paused) -> None:
        pauses, end = self.pauses.setdefault(event.provider, []), self.now + event.seconds
        if pauses and self.now < pauses[-1].end:
            pauses[-1].end = max(pauses[-1].end, end)
        else:
            pauses.append(Pause(self.now, end, event.reason))
        row = self._row(event)
        row.last_pause = _cut(event.provider)
        if event.reason is not None:
            row.incidents.append(event)

    def _explain_budget_wait(self, row: RunRow) -> None:
        """No event says who made room in a budget, so it is taken to be the last run to pay."""
        phase, payment = row.phases[-1], self._if_recent(self._last_payment)
        if phase.reason == FOR_BUDGET and payment is not None and payment.row is not row:
            phase.released_by = payment

    def _note_payment(self, row: RunRow) -> None:
        if self.whole and row.end is None:
            self._last_payment = Moment(row, self._step, self.now)

    def _ask(self, event: Asked | Answered, change: int) -> None:
        if live := self._live(event):
            row, holdups = live
            holdups.questions += change
            self._update_phase(row)

    def _name(self, event: events.Named) -> None:
        """An id is named once, for that run and those after it."""
        run, task_id = event.run, _cut(event.task_id)
        while (row := self.find(event.session_id, run)) and row.task_id is None:
            row.task_id = task_id
            run += 1
        if not self.whole:  # the run that was named may have ended, and been forgotten
            for row in self._live_runs.get(event.session_id, ()):
                row.task_id = task_id

    # Counts

    def _set_limits(self, limits: Limits) -> None:
        self.limits = limits
        if self.whole:
            self.limit_changes.append((self.now, limits))

    def _reach(self, gate: str, count: int) -> None:
        if count >= self.peaks.get(gate, (1,))[0]:
            self.peaks[gate] = count, getattr(self.limits, gate)

    def _refuse(self, event: events.Refused) -> None:
        self.refusals[event.gate] += 1
        self.first_refusal.setdefault(event.gate, event.message)
        if self.whole:
            self._row(event).refusals.append(event)

    def _spend(self, event: events.Charged | events.Requested, cost: Cost) -> None:
        # A session can be charged after its end, by when its row may be forgotten.
        row = self._row(event) if self.whole else self.find(event.session_id, event.run)
        if row is None:
            self.usage.add(cost)
            return
        row.own.add(cost)
        self._note_payment(row)
        if self.whole:
            self.models[event.model].usage.add(cost)
        payer: tuple[History, RunRow] | None = self, row
        while payer is not None:
            tree, row = payer
            tree.usage.add(cost)
            row.spend(cost)
            if self.whole:
                tree.usage_changes.append((max(tree.now, self.now), row, cost))
            payer = tree.enclosing

    def _count_request(self, event: events.Requested) -> None:
        if event.unpriced or event.replayed:  # its charge has come, without saying so
            marks = Cost(0, 0, event.unpriced, event.replayed, event.usd * event.replayed)
            self._spend(event, marks)
        if not self.whole:
            return
        totals = self.models[event.model]
        totals.requests += 1
        totals.rate_limited += event.status == 429
        totals.retries += event.attempt > 1
        totals.gate_seconds += event.waited
        row = self._row(event)
        wanted_at = self.now - event.latency - event.waited
        if event.attempt > 1 and row.last_request_ended is not None:
            wanted_at = min(wanted_at, row.last_request_ended)
        pause, row.last_pause = row.last_pause, None
        row.explain_waits(wanted_at, self.now, f"by a pause of {pause}" if pause else FOR_BACK_OFF)
        row.transcript.append(event)
        row.last_request_ended = self.now
        row.requests += 1
        self._note_payment(row)
        if event.error is not None:
            row.incidents.append(event)

    # Faults

    def _row(self, event: events.Event) -> RunRow:
        key = event.session_id, event.run
        row = self._rows.get(key)
        if row is None:
            self._fault(key, "has events, but its start is missing")
            row = self._add(event, event.session_id, State.RUNNING, None)
        return row

    def _parent_of(self, event: events.Admitted) -> RunRow | None:
        key, parent_key = (event.session_id, event.run), (event.parent_id, event.parent_run)
        parent = self._rows.get(parent_key)
        if key == parent_key or (parent is not None and self._closes_cycle(key, parent)):
            self._fault(key, "is its own ancestor: the parent links form a cycle")
        elif parent is None:
            self._fault(key, f"has the parent {safe_line(event.parent_id, 60)!r}, which is missing")
        elif parent.level >= DEEPEST:
            self._fault(key, f"is more than {DEEPEST} levels down")
        else:
            return parent
        return None

    def _closes_cycle(self, key: Key, parent: RunRow) -> bool:
        while self._missing_parent and parent.parent is not None:
            parent = parent.parent
        return self._missing_parent.get(parent) == key

    def _fault(self, key: Key, what: str) -> None:
        if self.whole:
            self.faults[key] = f"session {safe_line(key[0], 60)!r} {what}"


def _cut(label: str) -> str:
    return label if len(label) <= LONGEST_LABEL else safe_line(label, LONGEST_LABEL)


def _budget_use(event: events.Opened | events.Admitted) -> BudgetUse | None:
    has_budget = event.budget_usd is not None or event.budget_tokens is not None
    name = event.name if isinstance(event, events.Admitted) else "root"
    holders = {event.session_id: name}
    return BudgetUse(event.budget_usd, event.budget_tokens, holders) if has_budget else None


def _forget(row: RunRow, parent: RunRow) -> None:
    """Fold the subtree that has just ended, and thin out its ended siblings now and then."""
    row.forgotten, row.children = row.forgotten + len(row.children), []
    if len(parent.children) > 2 * (len(parent.alive) + ENDED_KEPT):
        old = set([child for child in parent.children if child.end is not None][:-ENDED_KEPT])
        parent.children = [child for child in parent.children if child not in old]
        parent.forgotten += len(old)
