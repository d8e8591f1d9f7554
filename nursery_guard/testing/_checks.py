"""The two checks that every scenario should pass: it ends, and it gives everything back."""

import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import trio
import trio.testing
from trio.lowlevel import Task

from nursery_guard import Session, Usage
from nursery_guard.testing._trio_internals import unshield

# A virtual clock gets this far only by jumping, which it does when every task is blocked.
_HORIZON = 1e9


class DeadlockDetected(AssertionError):
    """Every task was blocked, with no timer to wake one. The message says where each stood."""


@asynccontextmanager
async def detect_deadlock() -> AsyncIterator[None]:
    """Raise `DeadlockDetected` if the block can never end. Needs an autojumping `MockClock`.

    Such a clock takes a task that waits for a thread or for real I/O to be blocked.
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
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        try:
            yield
        except BaseException as exc:  # raised outside the nursery, so that it is not wrapped
            error = exc
        watching.cancel()
    if stacks:
        raise DeadlockDetected("every task is blocked for good:\n" + "\n".join(stacks))
    if error is not None:
        raise error


def _tasks(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _tasks(child)


def _stack(task: Task) -> str:
    frames = traceback.StackSummary.extract(task.iter_await_frames())
    return f"Task {task.name}:\n{''.join(frames.format())}"


def assert_no_leaks(session: Session) -> None:
    """Check that the session's tree holds nothing. Call it once the root has closed.

    That covers its capacity and its budget, so any tree that shares them must have closed too.
    """
    stats = session.root.statistics()
    held = {
        "slots of the root": stats.running,
        "slots in the tree": stats.live,
        "monitors": stats.monitors,
        "handles": len(session.root.children),
    }
    if session.capacity is not None:
        permits = session.capacity.statistics()
        held |= {"permits": permits.in_use, "places in the queue": permits.queued}
    if session.budget is not None:
        held["reservations"] = session.budget.held != Usage()
    if leaks := [f"{what}: {count}" for what, count in held.items() if count]:
        raise AssertionError(f"still held: {', '.join(leaks)}")
