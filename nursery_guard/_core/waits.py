"""Waiting for other runs. A wait belongs to the calling task's session, if it has one."""

from collections.abc import Iterator

import trio
from trio.lowlevel import Abort

from nursery_guard._core.accounting.deadlock import would_deadlock
from nursery_guard._core.accounting.errors import DeadlockError
from nursery_guard._core.failures import is_ordinary, log_lost
from nursery_guard._core.run import (
    Run,
    calling_run,
    forget_waiter,
    implicit_waiters,
    is_awaited_by_parent,
    with_outer_runs,
)
from nursery_guard._core.spending import check_outside_expense
from nursery_guard._util.interrupts import protected


@protected
class Wait:
    """Marks a run as waiting, and the sessions around it if it is a nested root."""

    def __init__(self, run: Run | None) -> None:
        self.runs = with_outer_runs(run)

    def open(self) -> None:
        for run in self.runs:
            run.begin_wait()

    async def close(self, exc: BaseException | None) -> None:
        """End the wait, which `exc` is leaving."""
        urgent = exc is not None and not is_ordinary(exc)
        try:
            for run in self.runs:  # all but the last are roots, which have no permit to wait for
                await run.end_wait(urgent)
        except trio.Cancelled:
            if exc is None:  # else it goes on, and the next checkpoint raises the cancel again
                raise
        except BaseException:
            if exc is not None:
                log_lost(self.runs[0], exc)
            raise

    async def __aenter__(self) -> None:
        self.open()

    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        await self.close(exc)


@protected
class UserWait(Wait):
    """What `Session.waiting` returns. Its block may hold no checkpoint, so entering is one."""

    async def __aenter__(self) -> None:
        for run in self.runs:
            run.tree.check_thread()
        await trio.lowlevel.checkpoint()
        check_outside_expense("wait")
        self.open()


async def wait_for_any(targets: tuple[Run, ...]) -> None:
    waiter = calling_run()
    ended = _first_ended(targets)
    if ended is not None:
        await trio.lowlevel.checkpoint()
        _note_end(waiter, ended)
        return
    for target in targets:
        target.tree.check_thread()
    try:
        check_outside_expense("wait for a subagent")
        _check_for_cycle(waiter, targets)
    except DeadlockError:
        await trio.lowlevel.checkpoint()
        raise
    async with Wait(waiter):
        while True:
            await _sleep_until_woken(waiter, targets)
            ended = _first_ended(targets)
            if ended is not None:
                _note_end(waiter, ended)
                return
            _check_for_cycle(waiter, targets)


async def wait_in_foreground(child: Run) -> None:
    """Wait for a new child. If the caller is cancelled, cancel it, and still see it out."""
    waiter = calling_run()
    child.set_caller(waiter)
    async with Wait(waiter):
        try:
            while not child.state.ended:
                await _sleep_until_woken(waiter, (child,))
        except BaseException:
            child.cancel()
            with trio.CancelScope(shield=True):
                while not child.state.ended:
                    await _sleep_until_woken(waiter, (child,))
            raise
        finally:
            _note_end(waiter, child)


def _first_ended(targets: tuple[Run, ...]) -> Run | None:
    return next((target for target in targets if target.state.ended), None)


def _note_end(waiter: Run | None, ended: Run) -> None:
    if waiter is not None and waiter.tree.observers:
        waiter.saw_end_of(ended)


def _check_for_cycle(waiter: Run | None, targets: tuple[Run, ...]) -> None:
    if waiter is not None and _could_never_end(waiter, targets):
        raise DeadlockError(
            f"{waiter} cannot wait for {' or '.join(map(str, targets))}, which cannot end before "
            "it does. Carry on without that result."
        )


async def _sleep_until_woken(waiter: Run | None, targets: tuple[Run, ...]) -> None:
    """Sleep until a target ends, or until the caller should look for a cycle again."""
    task = trio.lowlevel.current_task()
    for target in targets:
        target.add_waiter(task, waiter, targets)

    def abort(_: object) -> Abort:
        # At once, not when the task resumes: whoever cancelled it may be about to wait for it.
        forget_waiter(task, targets)
        return Abort.SUCCEEDED

    await trio.lowlevel.wait_task_rescheduled(abort)


def _could_never_end(waiter: Run, targets: tuple[Run, ...]) -> bool:
    """Whether a wait for any one of the targets would close a cycle."""
    if any(is_awaited_by_parent(target) and target.parent is waiter for target in targets):
        return False  # it already counts as waiting for that child, so nothing changes
    # An ancestor outlasts even a monitor, for which it does not count as waiting.
    others = set(targets)
    ancestor: Run | None = waiter
    while ancestor is not None:
        others.discard(ancestor)
        ancestor = ancestor.parent or ancestor.outer
    return would_deadlock(waiter, others, _waits_on)


def _waits_on(run: Run) -> Iterator[tuple[Run, tuple[Run, ...]]]:
    """Every wait, implicit or explicit, that has `run` among its targets."""
    if run.state.ended:
        return
    for other in implicit_waiters(run):
        yield other, (run,)
    for waiter, targets in (run.waiters or {}).values():
        if waiter is not None:
            yield waiter, targets
