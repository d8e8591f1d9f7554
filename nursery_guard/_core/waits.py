"""Waiting for other runs. A wait belongs to the calling task's session, if it has one."""

from collections.abc import Iterator

import trio
from trio.lowlevel import Abort, enable_ki_protection

from nursery_guard._accounting.deadlock import would_deadlock
from nursery_guard._accounting.errors import DeadlockError
from nursery_guard._core.run import Run, current, forget_waiter


def calling_run() -> Run | None:
    session = current.get()
    return None if session is None else session._run


class Wait:
    """Marks a run as waiting, and with it the session around it if it is a nested root."""

    def __init__(self, run: Run | None) -> None:
        self.runs: list[Run] = []
        while run is not None:
            self.runs.append(run)
            run = run.host

    def open(self) -> None:
        for run in self.runs:
            run.waits += 1
            run.match_permit()
            run.refresh()

    async def close(self, exc: BaseException | None) -> None:
        """End the wait. If it was the last, queue for the permit, unless it was cancelled."""
        for run in self.runs:  # all but the last are roots, which have no permit to wait for
            run.waits -= 1
            run.match_permit(urgent=not isinstance(exc, Exception | None))
            try:
                while run.lacks_permit():
                    await run.park()
            except BaseException:
                run.match_permit(urgent=True)
                raise
            finally:
                run.refresh()

    async def __aenter__(self) -> None:
        self.open()

    @enable_ki_protection
    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        await self.close(exc)


class UserWait(Wait):
    """What `Session.waiting` returns. Its block may hold no checkpoint, so entering is one."""

    @enable_ki_protection
    async def __aenter__(self) -> None:
        await trio.lowlevel.checkpoint()
        self.open()


@enable_ki_protection
async def wait_for_any(targets: tuple[Run, ...]) -> None:
    if any(target.state.ended for target in targets):
        await trio.lowlevel.checkpoint()
        return
    waiter = calling_run()
    if waiter is not None and _could_never_end(waiter, targets):
        await trio.lowlevel.checkpoint()
        raise DeadlockError(
            f"{waiter} cannot wait for {' or '.join(map(str, targets))}, which cannot end before "
            "it does. Carry on without that result."
        )
    async with Wait(waiter):
        await _sleep_until_one_ends(waiter, targets)


async def wait_in_foreground(child: Run) -> None:
    """Wait for a new child. If the caller is cancelled, cancel it, and still see it out."""
    child.caller = waiter = calling_run()
    async with Wait(waiter):
        try:
            await _sleep_until_one_ends(waiter, (child,))
        except BaseException:
            child.cancel()
            with trio.CancelScope(shield=True):
                if not child.state.ended:
                    await _sleep_until_one_ends(waiter, (child,))
            raise


async def _sleep_until_one_ends(waiter: Run | None, targets: tuple[Run, ...]) -> None:
    task = trio.lowlevel.current_task()
    for target in targets:
        if target.waiters is None:
            target.waiters = {}
        target.waiters[task] = waiter, targets

    def abort(_: object) -> Abort:
        # At once, not when the task resumes: whoever cancelled it may be about to wait for it.
        forget_waiter(task, targets)
        return Abort.SUCCEEDED

    await trio.lowlevel.wait_task_rescheduled(abort)


def _could_never_end(waiter: Run, targets: tuple[Run, ...]) -> bool:
    if any(target.parent is waiter and not target.account.is_monitor for target in targets):
        return False  # it already counts as waiting for that one, so nothing changes
    # An ancestor outlasts even a monitor, for which it does not count as waiting.
    others = set(targets)
    ancestor: Run | None = waiter
    while ancestor is not None:
        others.discard(ancestor)
        ancestor = ancestor.parent or ancestor.host
    return would_deadlock(waiter, others, _waits_on)


def _waits_on(run: Run) -> Iterator[tuple[Run, tuple[Run, ...]]]:
    """Every wait, implicit or explicit, that has `run` among its targets."""
    if run.state.ended:
        return
    parent = None if run.account.is_monitor else run.parent
    later = [other for other in run.line[run.line.index(run) + 1 :] if other.cause is None]
    for other in (parent, run.host, run.caller, *later):
        if other is not None:
            yield other, (run,)
    for waiter, targets in (run.waiters or {}).values():
        if waiter is not None:
            yield waiter, targets
