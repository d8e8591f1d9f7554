"""One run of one session, from admission to its end.

    queued -> running <-> waiting -> completed
       |         |           |
       +---------+-----------+-> stopping -> failed | cancelled | timed_out

Invariants:

- `cause` is set once, by whatever comes first, and becomes `state` only in `_finish`.
- Every cancellation comes through `stop`, which gives the whole subtree a cause at once. So a
  run with a cause has no descendant without one, and starts nothing.
- `tasks` counts the function, the helpers and the children. The nursery is open while it is
  above 0. No exception ever enters the nursery, so none comes out wrapped.
- A `ticket` is held or queued exactly when the run is first in its line and has no open wait. It
  is gone for good once the function has ended, or will never start.
- `_finish` alone releases the slot. It runs once, after the nursery has closed, with no await
  and with Ctrl-C held off.
"""

from __future__ import annotations

import contextvars
import inspect
import weakref
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import attrs
import trio
from trio.lowlevel import ParkingLot, Task, disable_ki_protection, enable_ki_protection

from nursery_guard._accounting.errors import (
    SessionClosedError,
    SpawnRefusedError,
    Stopped,
    WaiterCancelledError,
)
from nursery_guard._accounting.ledger import Account
from nursery_guard._accounting.permits import Ticket
from nursery_guard._core.clocks import Clocks
from nursery_guard._core.failures import Uncollected, call_safely, log_lost, without_cancelled
from nursery_guard._core.stragglers import report_stragglers
from nursery_guard._core.tree import Tree
from nursery_guard._util.text import describe
from nursery_guard.events import Ended, Refused, State, StateChanged

if TYPE_CHECKING:
    from nursery_guard._core.session import Session, Subagent

AsyncFn = Callable[..., Awaitable[Any]]

# Reading an enum member off its class is slow, and these are on every subagent's path.
QUEUED, RUNNING, WAITING, STOPPING, COMPLETED, FAILED, CANCELLED, TIMED_OUT = State

current: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)


@attrs.define(eq=False, repr=False)
class Run:
    tree: Tree
    parent: Run | None
    account: Account
    line: list[Run]
    """The live runs of this id, which share one slot and take turns. The same list in each."""
    name: str
    model: str | None = None
    linked: bool = False
    number: int = 1
    clocks: Clocks | None = None
    ticket: Ticket | None = None

    state: State = QUEUED
    cause: State | None = None
    value: Any = None
    error: BaseException | None = None
    partial: Any = None

    nursery: trio.Nursery | None = None
    tasks: int = 1
    returned: bool = False
    """The function is over, however it ended."""
    children: dict[Run, Subagent[Any]] = attrs.Factory(dict)
    monitors: int = 0
    """How many of the children are monitors."""

    waits: int = 0
    host: Run | None = None
    """For a root opened inside another session: that session's run."""
    caller: Run | None = None
    """Who is in `spawn_subagent` for this run, and cannot leave before it ends."""

    # Most runs never need these, so they are made on first use.
    waiters: dict[Task, tuple[Run | None, tuple[Run, ...]]] | None = None
    """The tasks that wait for this run, each with its own run and all that it waits for."""
    early: list[Callable[[], None]] | None = None
    """Tasks that were started before the nursery was open."""
    on_end: list[Callable[[], object]] | None = None
    lot: ParkingLot | None = None
    grace: int | None = None
    """The alarm that names it as slow to stop."""
    named_as_slow: bool = False
    uncollected: weakref.WeakSet[Uncollected] | None = None

    def __str__(self) -> str:
        return f"{self.name!r} ({self.account.id})"

    # Starting

    def check_open(self) -> None:
        self.tree.check_thread()
        if not self.tasks:
            raise SessionClosedError(f"Session {self} has ended, so nothing can start under it.")

    def refused(self, name: str, refusal: SpawnRefusedError) -> None:
        if self.tree.observers:
            self.tree.emit(
                Refused(
                    session_id=self.account.id,
                    run=self.number,
                    name=name,
                    gate=refusal.gate,
                    count=refusal._count,
                    limit=refusal.limit,
                    retryable=refusal.retryable,
                    message=refusal.message,
                )
            )

    def start_task(self, fn: AsyncFn, args: tuple[object, ...], name: str) -> None:
        """Start a task in this run's nursery. It must call `task_done` as its last act."""
        self.tasks += 1
        if self.nursery is not None:
            self.nursery.start_soon(fn, *args, name=name)
            return
        context = contextvars.copy_context()

        def start() -> None:
            assert self.nursery is not None
            context.run(self.nursery.start_soon, fn, *args, name=name)

        self.early = self.early or []
        self.early.append(start)

    @enable_ki_protection
    async def main(self, session: Session, fn: AsyncFn, args: tuple[object, ...]) -> None:
        """The subagent's task."""
        current.set(session)
        try:
            async with trio.open_nursery() as self.nursery:
                if self.early is not None:
                    self._start_early(self.nursery, self.early)
                try:
                    while self.cause is None and (self.line[0] is not self or self.lacks_permit()):
                        await self.park()
                    if self.cause is None:
                        self.set_state(RUNNING)
                    if self.waits:  # a helper got there first
                        self.refresh()
                    if self.cause is None:  # an observer may have cancelled it just now
                        self.value = await _call(fn, (session, *args), self.account)
                except BaseException as exc:
                    self.fail(exc)
                self.function_done()
        finally:
            self._finish()

    def _start_early(self, nursery: trio.Nursery, early: list[Callable[[], None]]) -> None:
        self.early = None
        if self.cause is not None:
            nursery.cancel_scope.cancel()
        for start in early:
            start()

    @enable_ki_protection
    async def helper(self, session: Session, fn: AsyncFn, args: tuple[object, ...]) -> None:
        """A helper's task."""
        current.set(session)
        try:
            await _call(fn, args, None)
        except BaseException as exc:
            self.fail(exc)
        self.task_done()

    # Running and waiting

    def set_state(self, state: State) -> None:
        previous, self.state = self.state, state
        if self.clocks is not None:
            self.clocks.follow(self)
        if self.tree.observers:
            self.tree.emit(
                StateChanged(
                    session_id=self.account.id, run=self.number, previous=previous, state=state
                )
            )

    def refresh(self) -> None:
        """Move between `running` and `waiting`. After a wait, get the permit back first."""
        if self.cause is None and self.state is not QUEUED:
            state = WAITING if self.waits or self.returned else RUNNING
            if state is not self.state:
                self.set_state(state)

    def lacks_permit(self) -> bool:
        return self.ticket is not None and self.ticket.queued

    def match_permit(self, urgent: bool = False) -> None:
        """Give the permit up, or ask for it, to match the facts. Cancellation beats the cap."""
        if (ticket := self.ticket) is None:
            return
        if self.waits or self.line[0] is not self:
            ticket.queue.drop(ticket)
        elif urgent or self.cause is not None:
            ticket.queue.seize(ticket)
        else:
            ticket.queue.request(ticket)
        self.wake()

    def end_permit(self) -> None:
        if self.ticket is not None:
            self.ticket.queue.drop(self.ticket)
            self.ticket = None
            self.wake()

    async def park(self) -> None:
        if self.lot is None:
            self.lot = ParkingLot()
        await self.lot.park()

    def wake(self) -> None:
        if self.lot is not None:
            self.lot.unpark_all()

    # Stopping

    @enable_ki_protection
    def cancel(self) -> None:
        """Stop this run, and those resumed after it."""
        if self in self.line:
            self.tree.check_thread()
            for run in self.line[self.line.index(self) :]:
                run.stop(CANCELLED)

    def evict(self) -> None:
        error = WaiterCancelledError(f"Subagent {self} was cancelled while it waited for a permit.")
        self.stop(CANCELLED, error)

    def fail(self, exc: BaseException) -> None:
        """Take an exception that left the function, a helper or a linked child."""
        error = without_cancelled(exc)
        if error is None:
            self.stop(CANCELLED)
        elif not isinstance(error, Exception):
            self.tree.root.interrupt(error)
        elif self.cause is None:
            self.stop(FAILED, error)
        else:
            log_lost(self, error)

    def stop(self, cause: State, error: BaseException | None = None) -> None:
        if self.cause is not None:
            return
        self.cause, self.error = cause, error
        stopped = [self]
        for run in stopped:
            for child in run.children:
                if child.cause is None:
                    child.cause = CANCELLED
                    stopped.append(child)
        if self.nursery is not None:
            self.nursery.cancel_scope.cancel()  # the descendants' scopes are inside this one
        if self.tasks > 1 or self.state is not QUEUED:  # else no code of the user's is running
            self._start_grace()
        for run in stopped:
            if run.state is QUEUED:
                run.end_permit()
            run.match_permit()
        for run in stopped:
            run.set_state(STOPPING)

    def _start_grace(self) -> None:
        self.tree.alarms.dismiss(self.grace)
        deadline = trio.current_time() + self.tree.stop_grace
        self.grace = self.tree.alarm(deadline, lambda: report_stragglers(self, current))

    # Ending

    def function_done(self) -> None:
        self.returned = True
        if self.tasks > 1:  # else the end follows at once, and observers should see that first
            self.end_permit()
            self.refresh()
            self.dismiss_idle_monitors()
        self.task_done()

    def dismiss_idle_monitors(self) -> None:
        if self.returned and self.monitors == len(self.children):
            for monitor in tuple(self.children):
                monitor.stop(CANCELLED)

    def task_done(self) -> None:
        self.tasks -= 1
        if not self.tasks:
            if self.cause is None:
                self.cause = COMPLETED
            if self.grace is not None:
                self.tree.alarms.dismiss(self.grace)
            if self.clocks is not None:
                self.tree.alarms.dismiss(self.clocks.alarm)

    def close(self) -> None:
        """Show the end."""
        assert self.cause is not None
        self.state = self.cause
        self.nursery = self.caller = None
        if self.uncollected is not None:
            for failure in tuple(self.uncollected):
                failure.log()

    def _finish(self) -> None:
        parent, account, ledger = self.parent, self.account, self.tree.ledger
        assert parent is not None
        handle = parent.children.pop(self)
        parent.monitors -= account.is_monitor
        self.end_permit()
        self.line.remove(self)
        if self.line:
            self.line[0].match_permit()
            self.line[0].wake()
        else:
            ledger.release(parent.account, account)
        self.close()
        if self.state is not FAILED and isinstance(self.error, Stopped):
            self.error.partial = self.partial  # cleanup may have added to it

        if self.tree.observers:
            self.tree.emit(
                Ended(
                    session_id=account.id,
                    run=self.number,
                    state=self.state,
                    error=None if self.error is None else describe(self.error),
                    live=ledger.live,
                    started=ledger.started,
                    monitors=ledger.monitors,
                )
            )
        if self.state is FAILED or (self.state is TIMED_OUT and self.linked):
            self._hand_over_failure(parent, handle)
        if self.on_end is not None:
            callbacks, self.on_end = self.on_end, None
            for callback in callbacks:
                call_safely(callback)
        if self.waiters:
            self._wake_waiters()
        if parent.monitors and not account.is_monitor:
            parent.dismiss_idle_monitors()
        if self.named_as_slow and parent.cause is not None:
            parent._start_grace()  # its own cleanup may only be starting now
        parent.task_done()

    def _hand_over_failure(self, parent: Run, handle: Subagent[Any]) -> None:
        assert self.error is not None
        if self.linked:
            parent.fail(self.error)
            return
        handle._uncollected = Uncollected(str(self), self.error)
        if parent.uncollected is None:
            parent.uncollected = weakref.WeakSet()
        parent.uncollected.add(handle._uncollected)

    def _wake_waiters(self) -> None:
        assert self.waiters is not None
        for task, (_, targets) in tuple(self.waiters.items()):
            forget_waiter(task, targets)
            trio.lowlevel.reschedule(task)


def forget_waiter(task: Task, targets: tuple[Run, ...]) -> None:
    for target in targets:
        assert target.waiters is not None
        del target.waiters[task]


@disable_ki_protection
async def _call(fn: AsyncFn, args: tuple[object, ...], account: Account | None) -> Any:
    """Run the user's code, which Ctrl-C must be able to interrupt."""
    awaitable = fn(*args)
    if type(awaitable) is not CoroutineType and not inspect.isawaitable(awaitable):
        raise TypeError(f"fn must be an async function, but {fn!r} returned {awaitable!r}")
    if account is not None:
        account.began = True
    return await awaitable
