"""The time limits of one run. They share one alarm, which is set for whichever is due first.

Time in which the process did not run is not silence. No clock shows such time, but an alarm that
falls in it rings late. So a silence is measured in steps, and the lateness of each is given back.
"""

from __future__ import annotations

from functools import partial
from math import inf
from types import EllipsisType
from typing import Protocol

import attrs
import trio

from nursery_guard._core.accounting.errors import SubagentTimeoutError
from nursery_guard._core.tree import Tree
from nursery_guard._util.checks import check_seconds
from nursery_guard.events import State

Inheritable = float | None | EllipsisType
"""Seconds, None for no limit, or `...` for the root's setting."""

_STEPS = 10
_ON_TIME = 0.02
"""Seconds. However short a step is, the scheduler's ordinary delay must not look like a freeze."""


class TimedRun(Protocol):
    """What the clocks need of a `Run`."""

    tree: Tree
    state: State

    def stop(self, cause: State, error: BaseException) -> None: ...


def seconds_or(default: float, name: str, value: float | None) -> float:
    if value is None:
        return default
    check_seconds(name, value)
    return value


def choose_clocks(
    tree: Tree, timeout: float | None, stale_after: Inheritable, first_heartbeat: Inheritable
) -> Clocks | None:
    if first_heartbeat is ...:  # whoever switches staleness off means all of it
        first_heartbeat = None if stale_after is None else tree.first_heartbeat
    if stale_after is ...:
        stale_after = tree.stale_after
    if timeout is stale_after is first_heartbeat is None:
        return None
    between = seconds_or(inf, "stale_after", stale_after)
    first = seconds_or(between, "first_heartbeat", first_heartbeat)
    return Clocks(seconds_or(inf, "timeout", timeout), between, first)


@attrs.define(eq=False, repr=False)
class Clocks:
    timeout: float
    stale_after: float
    allowance: float
    """The silence that is allowed now: `first_heartbeat`, until there has been one."""
    throttles: int = 0
    ends: float = inf
    stale_at: float = inf
    alarm: int | None = None
    """None until the run leaves the queue, and again after the run's end."""

    def hear(self, run: TimedRun) -> None:
        """Take a heartbeat."""
        if self.alarm is not None:
            self.allowance = self.stale_after
            self.follow(run)

    def throttle(self, run: TimedRun, change: int) -> None:
        self.throttles += change
        if self.alarm is not None:
            self.follow(run)

    def follow(self, run: TimedRun) -> None:
        """Begin the silence anew. Only a session that is running, unthrottled, can be silent."""
        now, running = trio.current_time(), run.state is State.RUNNING
        if self.alarm is None:
            self.ends = now + self.timeout
        self.stale_at = now + self.allowance if running and not self.throttles else inf
        self._set_alarm(run, now)

    def stop(self, run: TimedRun) -> None:
        run.tree.alarms.dismiss(self.alarm)
        self.alarm = None

    def _set_alarm(self, run: TimedRun, now: float) -> None:
        step_ends = inf if self.stale_at == inf else now + self.allowance / _STEPS
        due = min(self.ends, self.stale_at, step_ends)
        ring = partial(Clocks._ring, self, run, now, due)  # a closure would be five more objects
        before, self.alarm = self.alarm, run.tree.alarms.set(due, ring)
        run.tree.alarms.dismiss(before)  # second, so that the sleeping task is aimed only once

    def _ring(self, run: TimedRun, set_at: float, due: float) -> None:
        now = trio.current_time()
        lateness = now - due
        was_frozen = lateness > self.allowance / _STEPS + _ON_TIME
        is_stale = due == self.stale_at and not was_frozen
        # A long freeze may have begun at the very start of the step. A busy loop is only late.
        self.stale_at += now - set_at if was_frozen else lateness
        if now >= self.ends:
            why = f"it ran for its limit of {self.timeout:g} s"
        elif is_stale:
            why = f"it showed no sign of life for {self.allowance:g} s"
        else:
            self._set_alarm(run, now)
            return
        run.stop(State.TIMED_OUT, SubagentTimeoutError(f"Subagent {run} timed out: {why}."))
