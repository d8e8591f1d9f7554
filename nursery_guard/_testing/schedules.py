"""Running a scenario in task orders that can be replayed."""

import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import trio
import trio.testing

from nursery_guard._testing.assertions import detect_deadlock
from nursery_guard._testing.trio_internals import task_order
from nursery_guard._util.blocking import clock_is_held
from nursery_guard._util.checks import check_int

T = TypeVar("T")
Args = TypeVarTuple("Args")


THREAD_PATIENCE = 10
"""Real seconds, after which a thread counts as blocked."""


class _HoldClockForThreads(trio.abc.Instrument):
    """Or a wait for a worker thread, such as the store's, would look like a deadlock."""

    def __init__(self, clock: trio.testing.MockClock) -> None:
        self._clock = clock

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        busy = trio.to_thread.current_default_thread_limiter().borrowed_tokens or clock_is_held()
        self._clock.autojump_threshold = THREAD_PATIENCE if busy else 0


def run_seeded(scenario: Callable[[*Args], Awaitable[T]], *args: *Args, seed: int) -> T:
    """Like `trio.run`, on a virtual clock, with deadlock detection, in the seed's task order.

    The clock is held for up to 10 real seconds while a worker thread is busy, so `trio.to_thread`
    and delegations work. A seed cannot replay the timing of threads or of real I/O.

    Args:
        scenario: An async function.
        *args: Passed to it.
        seed: Decides the order of the tasks that are ready at the same time.

    Returns:
        What the scenario returned. What it raised gets a note that names the seed.

    Raises:
        DeadlockDetected: Every task was blocked for good.
        RuntimeError: This version of trio lacks the private switch that steers its scheduler.
    """

    async def watched() -> T:
        async with detect_deadlock():
            return await scenario(*args)

    clock = trio.testing.MockClock(autojump_threshold=0)
    try:
        with task_order(random.Random(seed).shuffle):
            return trio.run(watched, clock=clock, instruments=[_HoldClockForThreads(clock)])
    except BaseException as exc:
        with contextlib.suppress(Exception):  # a frozen exception takes no note
            exc.add_note(f"Replay this task order with run_seeded(..., seed={seed})")
        raise


def run_seeds(scenario: Callable[[*Args], Awaitable[T]], *args: *Args, count: int = 100) -> list[T]:
    """Call `run_seeded` with each seed from 0 up, until the first failure.

    Args:
        scenario: An async function.
        *args: Passed to it.
        count: How many seeds to try.

    Returns:
        What the scenario returned for each seed.

    Example:
        ```python
        assert set(run_seeds(scenario, count=20)) == {"the only right answer"}
        ```
    """
    check_int("count", count)
    return [run_seeded(scenario, *args, seed=seed) for seed in range(count)]
