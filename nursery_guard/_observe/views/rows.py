"""One run as the views know it, and what it was doing at each time.

A `State` says too little about time. A `waiting` run may really be queued for its permit, and a
`running` one may be held at the request gate. So a row has phases, which tell these apart.

On a virtual clock many events share one time. A step, which is an event's place in the order in
which they came, says which was first.
"""

from __future__ import annotations

import bisect
import enum
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import attrs

from nursery_guard import State, events
from nursery_guard._observe.views.costs import BudgetUse, Cost

SOON = 0.25
"""Seconds. Where no cause is recorded, what happened this soon before may be taken for it."""
_CLOCK_SLACK = 0.001
"""Seconds. Two readings of the clock for one instant may differ by this much."""
_MOST_EXPLAINED = 100
"""Phases. Without a bound, each of many long requests would go through all of them."""

FOR_PERMIT = "for a permit"
FOR_PERMIT_BACK = "for its permit back"
FOR_EARLIER_RUN = "behind its earlier run"
FOR_PERSON = "for a person"
AT_GATE = "at the request gate"
FOR_BUDGET = "for room in its budget"
FOR_BACK_OFF = "by a pause or a back-off"

Incident = events.Requested | events.FellBack | events.Compacted | events.Paused


class Activity(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    THROTTLED = "throttled"
    WAITING = "waiting"
    STOPPING = "stopping"


_THROTTLES: dict[str, tuple[Activity, str | None]] = {
    "throttled": (Activity.THROTTLED, None),
    "rate": (Activity.THROTTLED, AT_GATE),
    "budget": (Activity.THROTTLED, FOR_BUDGET),
    # The toolset uses `throttled` only to keep these from counting as silence.
    "tool": (Activity.RUNNING, None),
    "task_stop": (Activity.WAITING, "for a subagent to stop"),
}
"""What the library's own reasons for `Session.throttled` mean."""


class Moment(NamedTuple):
    """A point in the life of a row."""

    row: RunRow
    step: int
    time: float


@attrs.define(eq=False)
class RunPhase:
    """A stretch of one activity, which lasts until the row's next phase or its end."""

    step: int
    start: float
    activity: Activity
    reason: str | None = None
    released_by: Moment | None = None
    """The end of a run, or its letting go of something, that this phase waited for."""


@attrs.define(eq=False)
class Holdups:
    """What keeps a live run from working, beyond what its state says."""

    earlier_run: bool = False
    permit: bool = False
    """It has had to queue, and has not gone on since."""
    questions: int = 0
    throttles: dict[str, int] = attrs.Factory(dict)
    """How many `throttled` blocks are open for each reason. The latest reason is last."""
    queued_leases: set[int] = attrs.Factory(set)
    held_leases: set[int] = attrs.Factory(set)

    def explain(self, state: State) -> tuple[Activity, str | None]:
        """What a run in that state is really doing, and why."""
        if state is State.QUEUED:
            if self.earlier_run:
                return Activity.QUEUED, FOR_EARLIER_RUN
            return Activity.QUEUED, FOR_PERMIT if self.permit else None
        if state is State.WAITING:
            if self.permit:
                return Activity.QUEUED, FOR_PERMIT_BACK
            return Activity.WAITING, FOR_PERSON if self.questions > 0 else None
        if state is State.STOPPING:
            return Activity.STOPPING, None
        if self.queued_leases:
            # While another of its requests is under way, the run is still getting on.
            return (Activity.RUNNING, None) if self.held_leases else (Activity.THROTTLED, AT_GATE)
        if self.throttles:
            reason = next(reversed(self.throttles))
            return _THROTTLES.get(reason, (Activity.THROTTLED, f"({reason})"))
        return Activity.RUNNING, None


@attrs.define(eq=False)
class RunRow:
    """One run."""

    id: str
    run: int
    name: str
    start: float
    state: State
    phases: list[RunPhase] = attrs.Factory(list)
    holdups: Holdups | None = attrs.Factory(Holdups)
    """None once it has ended."""
    kind: Literal["root", "subagent", "monitor"] = "root"
    """A row whose start is missing passes for a root."""
    model: str | None = None
    task_id: str | None = None
    description: str | None = None
    end: float | None = None
    end_step: int = 0
    error: str | None = None

    parent: RunRow | None = None
    earlier: RunRow | None = None
    """The run that it resumes."""
    level: int = 1
    children: list[RunRow] = attrs.Factory(list)
    alive: dict[RunRow, None] = attrs.Factory(dict)
    """The children that have not ended."""
    forgotten: int = 0
    """Children that are no longer in the list."""

    own: Cost = attrs.Factory(Cost)
    subtree: Cost = attrs.Factory(Cost)
    all_runs: Cost | None = None
    """If its id has several runs: the sum of their subtrees, which they share."""
    budget: BudgetUse | None = None
    """The budget that it was given."""
    requests: int = 0
    last_request_ended: float | None = None
    last_pause: str | None = None
    """The provider whose pause it has met since that request."""

    refusals: list[events.Refused] = attrs.Factory(list)
    incidents: list[Incident] = attrs.Factory(list)
    """Its failed requests, fallbacks and compactions, and the pauses that it began."""
    transcript: list[events.Said | events.Requested] = attrs.Factory(list)
    """Its requests, and what was said in them if that is known."""

    @property
    def is_monitor(self) -> bool:
        return self.kind == "monitor"

    @property
    def status(self) -> State | Activity:
        """How it ended, or else what it is doing."""
        return self.state if self.state.ended else self.phases[-1].activity

    @property
    def has_content(self) -> bool:
        return any(isinstance(event, events.Said) for event in self.transcript)

    def until(self, now: float) -> float:
        return now if self.end is None else self.end

    def update_phase(self, step: int, now: float) -> None:
        """Begin a new phase, if its state or its holdups have changed what it is doing."""
        if self.holdups is None:
            return
        activity, reason = self.holdups.explain(self.state)
        last = self.phases[-1] if self.phases else None
        if last is None or activity is not last.activity or reason != last.reason:
            self.phases.append(RunPhase(step, now, activity, reason))

    def explain_waits(self, since: float, now: float, reason: str) -> None:
        """A request was held up from `since`. So what looked like a wait was a pause before it."""
        end = now
        for phase in islice(reversed(self.phases), _MOST_EXPLAINED):
            if end <= since + _CLOCK_SLACK:
                break
            if (phase.activity, phase.reason, phase.released_by) == (Activity.WAITING, None, None):
                phase.activity, phase.reason = Activity.THROTTLED, reason
            end = phase.start

    def phase_before(self, step: int) -> RunPhase:
        """The phase that it was in just before that step."""
        later = bisect.bisect_left(self.phases, step, key=lambda phase: phase.step)
        return self.phases[max(0, later - 1)]

    def spans(self, now: float) -> Iterator[tuple[float, float, RunPhase]]:
        """From when to when it was in each phase."""
        for phase, following in pairwise(self.phases):
            yield phase.start, following.start, phase
        yield self.phases[-1].start, self.until(now), self.phases[-1]

    def seconds(self, now: float) -> dict[Activity, float]:
        """How long it spent on each activity."""
        seconds = dict.fromkeys(_ACTIVITIES, 0.0)
        for start, end, phase in self.spans(now):
            seconds[phase.activity] += end - start
        return seconds

    def spend(self, cost: Cost) -> None:
        """Count it for this run's subtree, and for all that lies above."""
        row: RunRow | None = self
        while row is not None:
            row.subtree.add(cost)
            if row.all_runs is not None:
                row.all_runs.add(cost)
            if row.budget is not None:
                row.budget.spent.add(cost)
            row = row.parent

    def follow(self, earlier: RunRow) -> None:
        """Make this the next run of an id."""
        self.task_id, self.description = earlier.task_id, earlier.description
        if earlier.all_runs is None:
            earlier.all_runs = attrs.evolve(earlier.subtree)
        self.all_runs = earlier.all_runs


_ACTIVITIES = tuple(Activity)  # going through an enum is slow
