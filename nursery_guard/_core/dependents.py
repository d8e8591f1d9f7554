"""Who cannot end before whom: the graph in which a cycle would be a deadlock."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nursery_guard._accounting.deadlock import would_deadlock

if TYPE_CHECKING:
    from nursery_guard._core.run import Run


def could_never_end(waiter: Run, targets: tuple[Run, ...]) -> bool:
    """Whether a wait for any one of the targets would close a cycle."""
    if any(_is_awaited_by_parent(target) and target.parent is waiter for target in targets):
        return False  # it already counts as waiting for that child, so nothing changes
    # An ancestor outlasts even a monitor, for which it does not count as waiting.
    others = set(targets)
    ancestor: Run | None = waiter
    while ancestor is not None:
        others.discard(ancestor)
        ancestor = ancestor.parent or ancestor.host
    return would_deadlock(waiter, others, _waits_on)


def held_up_by(run: Run) -> list[Run]:
    """The runs that cannot end before this one does, through waits that nobody wrote."""
    found = [run]
    seen = {run}
    for each in found:
        for other in _implicit_waiters(each):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found[1:]


def _waits_on(run: Run) -> Iterator[tuple[Run, tuple[Run, ...]]]:
    """Every wait, implicit or explicit, that has `run` among its targets."""
    if run.state.ended:
        return
    for other in _implicit_waiters(run):
        yield other, (run,)
    for waiter, targets in (run.waiters or {}).values():
        if waiter is not None:
            yield waiter, targets


def _implicit_waiters(run: Run) -> Iterator[Run]:
    parent = run.parent if _is_awaited_by_parent(run) else None
    return filter(None, (parent, run.host, run.caller, _next_in_line(run)))


def _is_awaited_by_parent(run: Run) -> bool:
    """A parent can get rid of its monitor by cancelling it, but must then sit out the cleanup."""
    return not run.home.account.is_monitor or run.cause is not None


def _next_in_line(run: Run) -> Run | None:
    """The resume that waits for its turn straight after this run. Later ones wait for that one."""
    line = run.home.line
    after = bisect_right(line, run.number, key=lambda other: other.number)
    later = (line[place] for place in range(after, len(line)))
    return next((other for other in later if other.cause is None), None)
