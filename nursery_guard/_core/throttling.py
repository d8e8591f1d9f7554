"""Waits that keep the permit, and so are neither `waiting` nor silence."""

from collections.abc import Iterator

from nursery_guard._core.run import Run, with_outer_runs
from nursery_guard._util.interrupts import protected_contextmanager
from nursery_guard.events import Throttled


@protected_contextmanager
def throttled(run: Run, reason: str) -> Iterator[None]:
    run.tree.check_thread()
    runs = with_outer_runs(run)
    _change(runs, reason, +1)
    try:
        yield
    finally:
        _change(runs, reason, -1)


def _change(runs: list[Run], reason: str, change: int) -> None:
    for each in runs:
        if each.clocks is not None:
            each.clocks.throttle(each, change)
    run = runs[0]
    if run.tree.observers and run.tasks:
        run.tree.emit(
            Throttled(session_id=run.id, run=run.number, reason=reason, active=change > 0)
        )
