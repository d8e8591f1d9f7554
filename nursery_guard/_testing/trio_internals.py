"""Every use of trio's private API. Nothing outside `testing` needs any."""

import random
import threading
from collections.abc import Callable, Iterator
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


class _Shuffler(random.Random):
    """Stands in for the scheduler's generator, which every `trio.run` in the process shares."""

    def __init__(self, replaced: tuple[bool, object]) -> None:
        super().__init__()
        self.replaced = replaced
        """Trio's own switch and generator, to put back when no thread is steered."""
        self.arrangers: dict[int, Callable[[list[Task]], None]] = {}
        """By thread."""

    def shuffle(self, batch: Any) -> None:
        arrange = self.arrangers.get(threading.get_ident(), super().shuffle)
        arrange(batch)


_swapping = threading.Lock()


@protected_contextmanager
def task_order(arrange: Callable[[list[Task]], None]) -> Iterator[None]:
    """Let `arrange` reorder this thread's batches of runnable tasks, which run last to first."""
    scheduler: Any = trio._core._run
    if not hasattr(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING") or not hasattr(scheduler, "_r"):
        raise unknown_trio()
    thread = threading.get_ident()
    with _swapping:
        if not isinstance(scheduler._r, _Shuffler):
            scheduler._r = _Shuffler((scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r))
            scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
        shuffler = scheduler._r
        if thread in shuffler.arrangers:
            raise RuntimeError("a seeded run cannot be started inside another")
        shuffler.arrangers[thread] = arrange
    try:
        yield
    finally:
        with _swapping:
            del shuffler.arrangers[thread]
            if not shuffler.arrangers:
                scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r = shuffler.replaced


def unshield(task: Task) -> None:
    """Lower every shield around the task, so that a cancellation can reach it."""
    status: Any = task._cancel_status
    while status is not None:
        status._scope.shield = False
        status = status.parent
