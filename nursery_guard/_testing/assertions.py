"""The two checks that every scenario should pass: it ends, and it gives everything back."""

import traceback
from collections import Counter
from collections.abc import AsyncIterator, Iterator

import trio
import trio.testing
from trio.lowlevel import Task

from nursery_guard import Budget, Session, SessionLocal, Usage
from nursery_guard._policy.quota import gate_of
from nursery_guard._testing.trio_internals import unshield
from nursery_guard._util.exceptions import leaves, raise_as_it_is
from nursery_guard._util.interrupts import protected_asynccontextmanager
from nursery_guard.quota import Quota

# A virtual clock gets this far only by jumping, which it does when every task is blocked.
_HORIZON = 1e9


class DeadlockDetected(AssertionError):
    """Every task was blocked, with no timer to wake one. The message says where each stood."""


@protected_asynccontextmanager
async def detect_deadlock() -> AsyncIterator[None]:
    """Raise `DeadlockDetected` if the block can never end.

    This needs `trio.testing.MockClock(autojump_threshold=0)`. Such a clock takes a task that waits
    for a thread or for real I/O to be blocked. On a deadlock, the tasks are cancelled,
    through any shields.

    Raises:
        DeadlockDetected: Every task in the block was blocked for good.
        RuntimeError: The clock is not of that kind.

    Example:
        ```python
        async def test_it_ends(autojump_clock):
            async with detect_deadlock():
                await scenario()
        ```
    """
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, trio.testing.MockClock) or clock.autojump_threshold == float("inf"):
        raise RuntimeError("detect_deadlock needs trio.testing.MockClock(autojump_threshold=0)")
    top = trio.lowlevel.current_task()
    stacks: list[str] = []

    async def watch() -> None:
        with watching:
            await trio.sleep(_HORIZON)
            stuck = [task for task in _tasks(top) if task is not trio.lowlevel.current_task()]
            stacks.extend(map(_stack, stuck))
            nursery.cancel_scope.cancel()
            while True:  # cleanup may be deadlocked too, behind a shield
                await trio.sleep(_HORIZON)
                for task in _tasks(top):
                    if task is not trio.lowlevel.current_task():
                        unshield(task)

    watching = trio.CancelScope(shield=True)
    error = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            try:
                yield
            except BaseException as exc:  # raised outside the nursery, so that it is not wrapped
                error = exc
            watching.cancel()
    except BaseExceptionGroup as group:  # a Ctrl-C or a cancel that came as the nursery closed
        interrupts = group.subgroup(KeyboardInterrupt)
        if interrupts is None:
            raise
        raise next(leaves(interrupts)) from error
    if stacks:
        raise DeadlockDetected("every task is blocked for good:\n" + "\n".join(stacks))
    if error is not None:
        raise_as_it_is(error)


def _tasks(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _tasks(child)


def _stack(task: Task) -> str:
    frames = traceback.StackSummary.extract(task.iter_await_frames())
    return f"Task {task.name}:\n{''.join(frames.format())}"


budgets_played = SessionLocal[list[Budget]]("budgets played", factory=lambda root: [])
"""Under a root: the subtree budgets that `play` made, which the test has no other way to reach."""


def assert_no_leaks(session: Session, *also: Budget | Quota) -> None:
    """Check that the session's tree holds nothing. Call it once the root has closed.

    This covers slots, permits, the leases that a model loop takes from the tree's capacity, and
    the holds of reservations and requests in every budget over the session. Any tree that shares
    the capacity, a budget or a quota must have closed too.

    Args:
        session: Any session of the tree.
        *also: The quotas that the tree used, and the budgets that it gave to subtrees. A tree
            keeps no record of those. The budgets that `play` made are checked anyway.

    Raises:
        AssertionError: Something is still held. The message says what.
    """
    root = session.root
    stats = root.statistics()
    held = Counter(
        {
            "slots of the root": stats.running,
            "slots in the tree": stats.live,
            "monitors": stats.monitors,
            "handles": len(root.children),
        }
    )
    if root.capacity is not None:
        permits = root.capacity.statistics()
        held["permits"] = permits.in_use
        held["places in the queue"] = permits.queued
    held["leases"] = _leases_from_capacity(root)
    for shared in dict.fromkeys([*session.budgets, *budgets_played.get(root, []), *also]):
        if isinstance(shared, Budget):
            held["budgets with a reservation or a request's hold"] += shared.held != Usage()
        elif isinstance(shared, Quota):
            requests = shared.statistics()
            held["leases"] += requests.in_use
            held["requests in line"] += requests.queued
            held["quotas with dollars set aside"] += requests.held != 0
        else:
            raise TypeError(f"each of also must be a Budget or a Quota, not {shared!r}")
    leaks = [f"{what}: {count}" for what, count in held.items() if count]
    if leaks:
        raise AssertionError(f"still held: {', '.join(leaks)}")


def _leases_from_capacity(root: Session) -> int:
    if not trio.lowlevel.in_trio_run():  # they ended with the run
        return 0
    return sum(ticket.session.root is root for ticket in gate_of(root.capacity).held)
