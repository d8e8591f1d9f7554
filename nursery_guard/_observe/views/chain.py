"""The critical chain: which run, doing what, set the total time at each moment.

It is found by walking back from the root's end. The walk stays with a run while that works. At a
wait it crosses to whatever ended the wait, or to the child that was given up on. At a run's
admission it crosses to its spawner. Each move goes to an earlier step or down a level, and starts
where the last one stopped, so the walk ends and leaves no gap.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator

import attrs

from nursery_guard import State
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import (
    FOR_BUDGET,
    FOR_PERSON,
    SOON,
    Activity,
    Moment,
    RunPhase,
    RunRow,
)

BRIEF = 0.01
"""Seconds. A cleanup or a queue that is shorter is the scheduler's delay, and blames nobody."""
_AFTER_ALL = 2**63


@attrs.frozen
class Segment:
    row: RunRow
    start: float
    end: float
    phase: RunPhase


@attrs.frozen
class Blocking:
    """`waiter` was in `phase` because of another run, which had what it needed."""

    waiter: RunRow
    phase: RunPhase


@attrs.define
class Chain:
    segments: list[Segment] = attrs.Factory(list)
    """In order of time, each starting where the last one ends."""
    blockers: dict[RunRow, Blocking] = attrs.Factory(dict)
    inferred: set[RunRow] = attrs.Factory(set)
    """The runs that were taken to be waited for, from the order of events alone."""
    seconds: dict[RunRow, float] = attrs.Factory(dict)
    """The time that each run and its descendants have on the chain. Parents come first."""

    @property
    def rows(self) -> list[RunRow]:
        """The runs that have a segment, and their ancestors."""
        return list(self.seconds)


def critical_chain(history: History) -> Chain:
    if not history.roots:
        return Chain()
    root = max(history.roots, key=lambda root: root.until(history.now) - root.start)
    chain = _Walk(history.now).back_from(root)
    chain.seconds = _seconds_by_subtree(root, chain.segments)
    return chain


class _Walk:
    def __init__(self, now: float) -> None:
        self._now = now
        self._chain = Chain()
        self._ended: dict[RunRow, list[RunRow]] = {}
        """Each run's ended children, in the order of their ends."""
        self._cancelled: dict[RunRow, list[RunRow]] = {}
        """Each run's cancelled subagents, in the order in which they were told to stop."""
        self._last_left: RunRow | None = None
        """The run that the walk has just left by its admission, if it has."""

    def back_from(self, root: RunRow) -> Chain:
        at: Moment | None = Moment(root, _AFTER_ALL, root.until(self._now))
        while at is not None:
            phase = at.row.phase_before(at.step)
            cause = self._cause_of_end(phase, at)
            start = phase.start if cause is None else cause.time
            if start < at.time:
                self._chain.segments.append(Segment(at.row, start, at.time, phase))
            self._last_left = at.row if cause is None and phase is at.row.phases[0] else None
            at = cause or self._cause_of_start(phase, at.row)
        self._chain.segments.reverse()
        return self._chain

    def _cause_of_start(self, phase: RunPhase, row: RunRow) -> Moment | None:
        """A spawner begins a run's first phase, and whoever cancels it begins its last."""
        if phase is row.phases[0]:
            return None if row.parent is None else Moment(row.parent, phase.step, phase.start)
        if row.parent and phase.activity is Activity.STOPPING and row.state is State.CANCELLED:
            blocking = self._chain.blockers.get(row)
            was_in_the_way = blocking and phase.start - blocking.phase.start >= BRIEF
            if not was_in_the_way:
                return Moment(row.parent, phase.step, phase.start)
        return Moment(row, phase.step, phase.start)

    def _cause_of_end(self, phase: RunPhase, at: Moment) -> Moment | None:
        """What the run waited for in this phase, up to `at`. With None, the time is its own."""
        recorded = phase.released_by
        if recorded and not _within(recorded, phase, at):
            recorded = None
        if phase.activity in (Activity.QUEUED, Activity.THROTTLED):
            return self._blocker(phase, at, recorded)
        if phase.activity is Activity.RUNNING or phase.reason == FOR_PERSON:
            return None
        if recorded and not _mattered(recorded.row):
            recorded = None
        if recorded and at.time - recorded.time <= SOON:
            return recorded
        child = self._awaited_child(phase, at)
        if child is None:
            return self._given_up_on(phase, at) or recorded
        if recorded and recorded.step >= child.end_step:
            return recorded
        if not _must_outlast(at):
            self._chain.inferred.add(child)
        return Moment(child, child.end_step or _AFTER_ALL, child.until(self._now))

    def _blocker(self, phase: RunPhase, at: Moment, recorded: Moment | None) -> Moment | None:
        if recorded is None or recorded.time - phase.start < BRIEF:
            return None
        self._chain.blockers[recorded.row] = Blocking(at.row, phase)
        if phase.reason == FOR_BUDGET:
            self._chain.inferred.add(recorded.row)
        return recorded

    def _awaited_child(self, phase: RunPhase, at: Moment) -> RunRow | None:
        if at.step == _AFTER_ALL and at.row.end is None:  # the trace stops in mid-wait
            oldest = next((child for child in at.row.alive if not child.is_monitor), None)
            if oldest is not None:
                return oldest
        # A retry follows its back-off, unless it then had to wait for another child's slot.
        attempt = self._failed_attempt(phase)
        soon = SOON if attempt is None else BRIEF
        for child in self._ended_within(phase, at):
            if at.time - child.until(self._now) > soon:
                break
            if _mattered(child):
                return child
        return attempt

    def _given_up_on(self, phase: RunPhase, at: Moment) -> Moment | None:
        """No end explains this wait. Go to the oldest child that was cancelled as it ended."""
        if phase.activity is not Activity.WAITING or at.time - phase.start < BRIEF:
            return None
        if at.row not in self._cancelled:
            children = filter(_is_cancelled_subagent, at.row.children)
            self._cancelled[at.row] = sorted(children, key=_stop_time)
        cancelled = self._cancelled[at.row]
        earliest = max(phase.start + BRIEF, at.time - SOON)
        first = bisect.bisect_left(cancelled, earliest, key=_stop_time)
        after = bisect.bisect_right(cancelled, at.time + SOON, key=_stop_time)
        awaited = (child for child in cancelled[first:after] if child.phases[0].step < at.step)
        oldest = min(awaited, key=lambda child: child.phases[0].step, default=None)
        if oldest is None:
            return None
        if phase.released_by is None or phase.released_by.row is not oldest:
            self._chain.inferred.add(oldest)
        stop = oldest.phases[-1]
        return Moment(oldest, min(stop.step, at.step), min(stop.start, at.time))

    def _failed_attempt(self, phase: RunPhase) -> RunRow | None:
        """If the walk has just left a retry: the attempt before, if that ended in this phase."""
        retry = self._last_left
        if retry is None or retry.earlier is None or retry.earlier.state not in _WORTH_A_RETRY:
            return None
        return retry.earlier if phase.step < retry.earlier.end_step < retry.phases[0].step else None

    def _ended_within(self, phase: RunPhase, at: Moment) -> Iterator[RunRow]:
        """The children that ended in this phase and before `at`, the latest first."""
        if at.row not in self._ended:
            children = (child for child in at.row.children if child.end is not None)
            self._ended[at.row] = sorted(children, key=_end_step)
        ended = self._ended[at.row]
        first = bisect.bisect_right(ended, phase.step, key=_end_step)
        after = bisect.bisect_left(ended, at.step, key=_end_step)
        return (ended[index] for index in reversed(range(first, after)))


_WORTH_A_RETRY = State.FAILED, State.TIMED_OUT


def _end_step(row: RunRow) -> int:
    return row.end_step


def _is_cancelled_subagent(row: RunRow) -> bool:
    has_stopped = row.phases[-1].activity is Activity.STOPPING
    return has_stopped and row.state is State.CANCELLED and not row.is_monitor


def _stop_time(cancelled: RunRow) -> float:
    return cancelled.phases[-1].start


def _within(moment: Moment, phase: RunPhase, at: Moment) -> bool:
    return phase.step < moment.step <= at.step and phase.start <= moment.time <= at.time


def _mattered(ended: RunRow) -> bool:
    """A cancelled run holds up its waiter only by the time that its cleanup takes."""
    if ended.state is not State.CANCELLED or ended.end is None:
        return True
    last = ended.phases[-1]
    return last.activity is Activity.STOPPING and ended.end - last.start >= BRIEF


def _must_outlast(at: Moment) -> bool:
    """Whether this is a run's end, which waits for every child by rule."""
    return at.row.end is not None and at.step >= at.row.end_step


def _seconds_by_subtree(root: RunRow, segments: list[Segment]) -> dict[RunRow, float]:
    """Each run before its children, and those in the order in which they joined the chain."""
    seconds: dict[RunRow, float] = {root: 0}
    children: defaultdict[RunRow | None, list[RunRow]] = defaultdict(list, {None: [root]})
    for segment in segments:
        row: RunRow | None = segment.row
        while row is not None:
            if row not in seconds:
                seconds[row] = 0
                children[row.parent].append(row)
            seconds[row] += segment.end - segment.start
            row = row.parent

    def below(parent: RunRow | None) -> Iterator[RunRow]:
        for child in children[parent]:
            yield child
            yield from below(child)

    return {row: seconds[row] for row in below(None)}
