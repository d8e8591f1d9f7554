"""Every use of trio's private API. Nothing outside `testing` needs any."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import trio
from trio.lowlevel import Task

from nursery_guard._util.interrupts import protected_contextmanager

KNOWN_VERSIONS = [f"0.{minor}" for minor in range(30, 36)]


def unknown_trio() -> RuntimeError:
    return RuntimeError(
        f"nursery_guard.testing cannot steer the scheduler of trio {trio.__version__}. "
        f"It knows trio {KNOWN_VERSIONS[0]} to {KNOWN_VERSIONS[-1]}."
    )


def require_known_trio() -> None:
    """For a claim about every order. A sample of orders needs only the switch to be there."""
    if ".".join(trio.__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        raise unknown_trio()


@protected_contextmanager
def task_order(arrange: Callable[[list[Task]], None]) -> Iterator[None]:
    """Let `arrange` reorder each batch of runnable tasks, which trio then runs last to first."""
    scheduler: Any = trio._core._run
    if not hasattr(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING") or not hasattr(scheduler, "_r"):
        raise unknown_trio()
    saved = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r = SimpleNamespace(shuffle=arrange)
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r = saved


def unshield(task: Task) -> None:
    """Lower every shield around the task, so that a cancellation can reach it."""
    status: Any = task._cancel_status
    while status is not None:
        status._scope.shield = False
        status = status.parent
