"""The time limits of one run. They share one alarm, which is set for whichever is due first."""

from __future__ import annotations

from math import inf
from types import EllipsisType
from typing import TYPE_CHECKING

import attrs
import trio

from nursery_guard._accounting.errors import SubagentTimeoutError
from nursery_guard._util.checks import check_seconds
from nursery_guard.events import State

if TYPE_CHECKING:
    from nursery_guard._core.run import Run
    from nursery_guard._core.tree import Tree

Inheritable = float | None | EllipsisType
"""Seconds, None for no limit, or `...` for the root's setting."""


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


@attrs.define(eq=False)
class Clocks:
    timeout: float
    stale_after: float
    allowance: float
    """The silence that is allowed now: at first, `first_heartbeat`."""
    ends: float = inf
    alarm: int | None = None

    def follow(self, run: Run) -> None:
        """Take a change of state or a heartbeat. Only a running session can be silent."""
        now, running = trio.current_time(), run.state is State.RUNNING
        if self.alarm is not None:
            self.allowance = self.stale_after
        elif running:
            self.ends = now + self.timeout
        else:
            return
        deadline = min(self.ends, now + self.allowance) if running else self.ends
        before, self.alarm = self.alarm, run.tree.alarm(deadline, lambda: self._ring(run))
        run.tree.alarms.dismiss(before)  # second, so that the sleeping task is aimed only once

    def _ring(self, run: Run) -> None:
        if trio.current_time() >= self.ends:
            why = f"it ran for its limit of {self.timeout:g} s"
        else:
            why = f"it showed no sign of life for {self.allowance:g} s"
        run.stop(State.TIMED_OUT, SubagentTimeoutError(f"Subagent {run} timed out: {why}."))
