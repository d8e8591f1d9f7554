"""One run of one session, from admission to its end. Only this file changes a run's fields.

    queued -> running <-> waiting -> completed
       |         |           |
       +---------+-----------+-> stopping -> failed | cancelled | timed_out

Invariants:

- `cause` is set once, by whatever comes first, and becomes `state` only in `_close`.
- Every cancellation comes through `stop`, which gives the whole subtree a cause at once. So a
  run with a cause has no descendant without one, and starts nothing.
- `tasks` counts the function, the helpers and the children. The nursery is open while it is
  above 0. No exception ever enters the nursery, so none comes out wrapped.
- A `ticket` is held or queued exactly when the run is its session's oldest and has no open wait.
  It is gone for good once the function has ended, or will never start.
- `_finish` alone releases the slot. It runs once, after the nursery has closed, with no await
  and with Ctrl-C held off.
- Observers may call back into the tree, so they are told only once a change is whole.
"""

from __future__ import annotations

import contextvars
import inspect
import traceback
import weakref
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator
from types import CoroutineType
from typing import Any, Literal, Protocol

import attrs
import trio
from trio.lowlevel import ParkingLot, Task, disable_ki_protection

from nursery_guard import events
from nursery_guard._core.accounting.budget import Budget, BudgetScopes
from nursery_guard._core.accounting.errors import (
    SessionClosedError,
    SpawnRefusedError,
    Stopped,
    SubagentCancelledError,
    WaiterCancelledError,
)
from nursery_guard._core.accounting.ledger import Account
from nursery_guard._core.accounting.permits import Ticket
from nursery_guard._core.clocks import Clocks
from nursery_guard._core.failures import (
    Uncollected,
    call_safely,
    is_ordinary,
    log_lost,
    translated,
    without_cancelled,
)
from nursery_guard._core.tree import Tree
from nursery_guard._util.interrupts import is_protected, protected
from nursery_guard._util.logs import logger
from nursery_guard._util.text import describe, first_lines
from nursery_guard.events import Event, State

AsyncFn = Callable[..., Awaitable[Any]]
Permit = Literal["queued", "held", "free"]

# Reading an enum member off its class is slow, and these are on every subagent's path.
QUEUED, RUNNING, WAITING, STOPPING, COMPLETED, FAILED, CANCELLED, TIMED_OUT = State


class Inside(Protocol):
    """What a run needs of its `Session`."""

    _run: Run

    @property
    def parent(self) -> Inside | None: ...


class Outside(Protocol):
    """What a run needs of its `Subagent`."""

    _run: Run
    _uncollected: Uncollected | None

    @property
    def _session(self) -> Inside: ...


current: contextvars.ContextVar[Inside | None] = contextvars.ContextVar("session", default=None)


@attrs.define(eq=False, repr=False)
class SessionRecord:
    """What lasts for as long as a session's id does, from one run to the next."""

    account: Account
    runs: list[Run] = attrs.Factory(list)
    """The live runs, oldest first. They share one slot, and take turns."""
    budget: Budget | None = None
    """The last budget that any of its runs was given. A resume keeps it."""
    locals: dict[object, object] | None = None
    """The value of each `SessionLocal`. Most sessions have none, so it is made on first use."""


@attrs.define(eq=False, repr=False)
class Run:
    """A field that most runs never need is None until its first use."""

    # What it was started with
    tree: Tree
    parent: Run | None
    record: SessionRecord
    name: str
    number: int
    budget_scopes: BudgetScopes
    model: str | None = None
    linked: bool = False
    clocks: Clocks | None = None
    own_budget: Budget | None = None
    """The budget that was given for this run's subtree, unless it already covers the parent."""
    charges_to: Run | None = None
    """For a root: the same run as `outer`, but kept after the end, since a charge can be late."""

    # How it is going, and how it ended
    state: State = QUEUED
    cause: State | None = None
    value: Any = None
    error: BaseException | None = None
    partial: Any = None
    translate: Callable[[Exception], Exception] | None = None

    # What runs inside it
    nursery: trio.Nursery | None = None
    tasks: int = 1
    early: list[Callable[[], None]] | None = None
    """Tasks that were started before the nursery was open."""
    returned: bool = False
    """The function is over, however it ended."""
    children: dict[Run, Outside] = attrs.Factory(dict)
    monitors: int = 0
    """How many of the children are monitors."""
    uncollected: weakref.WeakSet[Uncollected] | None = None

    # What it waits for
    waits: int = 0
    woken_by: tuple[str, int] | None = None
    """For observers: the id and number of the last run whose end the present wait has seen."""
    ticket: Ticket | None = None
    permit_told: Permit = "free"
    """What observers last heard of the ticket."""
    lot: ParkingLot | None = None
    """Where its tasks wait for the permit, and for the session's earlier runs to end."""

    # Who waits for it
    outer: Run | None = None
    """For an open root inside another session of this thread: that session's run."""
    caller: Run | None = None
    """Who is in `spawn_subagent` for this run, and cannot leave before it ends."""
    waiters: dict[Task, tuple[Run | None, tuple[Run, ...]]] | None = None
    """The tasks that wait for this run, each with its own run and all that it waits for."""
    on_end: list[Callable[[], object]] | None = None

    # Whether it is slow to stop
    grace: int | None = None
    """The alarm that names it as slow."""
    named_as_slow: bool = False

    def __str__(self) -> str:
        return f"{self.name!r} ({self.id})"

    @property
    def id(self) -> str:
        return self.record.account.id

    @property
    def root(self) -> Run:
        run = self
        while run.parent is not None:
            run = run.parent
        return run

    # Starting

    def check_open(self) -> None:
        self.tree.check_thread()
        if not self.tasks:
            raise SessionClosedError(f"Session {self} has ended, so nothing can start under it.")

    def refused(self, name: str, refusal: SpawnRefusedError) -> None:
        if self.tree.observers:
            self.tree.emit(_refused(self, name, refusal))

    def adopt(self, handle: Outside, fn: AsyncFn, args: tuple[object, ...]) -> None:
        """Start a child that has been given its slot."""
        child, tree = handle._run, self.tree
        account = child.record.account
        child.record.runs.append(child)
        self.children[child] = handle
        self.monitors += account.is_monitor
        if child.own_budget is not None:
            child.own_budget._attach(child.stop_spending)
        if tree.permits is not None and not account.is_monitor:
            child.ticket = tree.permits.issue(child.model, account.id, child)
            child._match_permit()
        self.start_task(child._main, (handle._session, fn, args), child.name)
        if tree.observers:
            tree.emit(_admitted(child, self))
        if account.is_monitor:
            self._dismiss_idle_monitors()

    def cancel_at_birth(self) -> None:
        """End a run whose parent is already stopping. It never has a slot or a task."""
        self.tasks = 0
        self.cause = CANCELLED
        self._close()

    def start_task(self, fn: AsyncFn, args: tuple[object, ...], name: str) -> None:
        """Start a task in this run's nursery. It must call `_task_done` as its last act."""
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

    @protected
    async def _main(self, session: Inside, fn: AsyncFn, args: tuple[object, ...]) -> None:
        """The subagent's task."""
        current.set(session)
        try:
            async with trio.open_nursery() as self.nursery:
                if self.early is not None:
                    self._start_early(self.nursery, self.early)
                try:
                    while self.cause is None and (
                        self.record.runs[0] is not self or self._lacks_permit()
                    ):
                        await self._park()
                    if self.cause is None:
                        self._set_state(RUNNING)
                    if self.waits:  # a helper got there first
                        self._refresh()
                    if self.cause is None:  # an observer may have cancelled it just now
                        self.value = await _call(fn, (session, *args), self.record.account)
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

    @protected
    async def helper(self, session: Inside, fn: AsyncFn, args: tuple[object, ...]) -> None:
        """A helper's task."""
        current.set(session)
        try:
            if is_protected(fn):  # Ctrl-C in `_call` could end a service's task before its start
                await fn(*args)
            else:
                await _call(fn, args, None)
        except BaseException as exc:
            self.fail(exc)
        self._task_done()

    def open_root(self, nursery: trio.Nursery, outer: Run | None) -> None:
        """Start a run whose function is the body of an `async with`."""
        self.nursery = nursery
        self.outer = self.charges_to = outer
        self.tree.alarms.open(nursery)
        self.state = RUNNING
        self.record.runs.append(self)

    # Running and waiting

    def beat(self, partial: object) -> None:
        if partial is not ...:
            self.partial = partial
        if self.clocks is not None:
            self.clocks.hear(self)

    def begin_wait(self) -> None:
        self.waits += 1
        self._match_permit()
        self._refresh()

    async def end_wait(self, urgent: bool) -> None:
        """If it was the last wait, queue for the permit. Cancellation beats the cap."""
        self.waits -= 1
        self._match_permit(urgent)
        try:
            while self._lacks_permit():
                await self._park()
        except BaseException:
            self._match_permit(urgent=True)
            raise
        finally:
            self._refresh()

    def saw_end_of(self, other: Run) -> None:
        if self.state is WAITING:
            self.woken_by = other.id, other.number

    def _set_state(self, state: State) -> None:
        previous, self.state = self.state, state
        if self.clocks is not None:
            self.clocks.follow(self)
        if self.tree.observers:
            changed = _state_changed(self, previous)
            self.woken_by = None
            self._tell(changed)

    def _refresh(self) -> None:
        """Move between `running` and `waiting`. After a wait, get the permit back first."""
        if self.cause is None and self.state is not QUEUED:
            state = WAITING if self.waits or self.returned else RUNNING
            if state is not self.state:
                self._set_state(state)
        if self.tree.observers:
            self._tell()

    def _tell(self, *news: Event) -> None:
        """Give observers these events, after any change of the permit that they have yet to hear.

        The queue cannot tell them itself, since they might call back into it as it serves.
        """
        permit = _permit_of(self.ticket)
        if permit != self.permit_told:
            self.permit_told = permit
            news = (_permit_changed(self), *news)
        self.tree.emit(*news)

    # The permit

    def _lacks_permit(self) -> bool:
        return self.ticket is not None and self.ticket.queued

    def _match_permit(self, urgent: bool = False) -> None:
        """Give the permit up, or ask for it, to match the facts."""
        ticket = self.ticket
        if ticket is None:
            return
        if self.waits or self.record.runs[0] is not self:
            ticket.queue.drop(ticket)
        elif urgent or self.cause is not None:
            ticket.queue.seize(ticket)
        else:
            ticket.queue.request(ticket)
        self.wake()

    def _end_permit(self) -> None:
        if self.ticket is not None:
            self.ticket.queue.drop(self.ticket)
            self.ticket = None
            self.wake()

    async def _park(self) -> None:
        """Return when something may have changed, for the caller to look again."""
        if self.tree.observers and _permit_of(self.ticket) != self.permit_told:
            self._tell()
            return
        if self.lot is None:
            self.lot = ParkingLot()
        await self.lot.park()

    def wake(self) -> None:
        if self.lot is not None:
            self.lot.unpark_all()

    # Being waited for

    def set_caller(self, caller: Run | None) -> None:
        self.caller = caller

    def call_on_end(self, fn: Callable[[], object]) -> None:
        self.on_end = self.on_end or []
        self.on_end.append(fn)

    def add_waiter(self, task: Task, waiter: Run | None, targets: tuple[Run, ...]) -> None:
        if self.waiters is None:
            self.waiters = {}
        self.waiters[task] = waiter, targets

    def _wake_waiters(self) -> None:
        assert self.waiters is not None
        for task, (_, targets) in tuple(self.waiters.items()):
            forget_waiter(task, targets)
            trio.lowlevel.reschedule(task)

    # Stopping

    def cancel(self) -> None:
        """Stop this run, and those resumed after it."""
        runs = self.record.runs
        if self in runs:
            self.tree.check_thread()
            for run in runs[runs.index(self) :]:
                run.stop(CANCELLED)

    def evict(self) -> None:
        error = WaiterCancelledError(f"Subagent {self} was cancelled while it waited for a permit.")
        self.stop(CANCELLED, error)

    def stop_spending(self) -> None:
        """A hard budget that was given to this run is used up."""
        self.stop_for_budget("its budget")

    def stop_for_budget(self, which: str) -> None:
        why = f"Subagent {self} was cancelled, because {which} is used up."
        self.stop(CANCELLED, SubagentCancelledError(why))

    def fail(self, exc: BaseException) -> None:
        """Take an exception that left the function, a helper or a linked child."""
        error = without_cancelled(exc)
        if error is None:
            self.stop(CANCELLED)
        elif not is_ordinary(error):
            self.tree.interrupt(error)
        elif self.cause is None:
            self.stop(FAILED, translated(error, self.translate))
        else:
            log_lost(self, translated(error, self.translate))

    def translate_with(self, fn: Callable[[Exception], Exception]) -> None:
        self.translate = fn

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
                run._end_permit()
            run._match_permit()
            if run.record.account.is_monitor:
                run._recheck_cycles()
        for run in stopped:
            run._set_state(STOPPING)

    def _recheck_cycles(self) -> None:
        """A monitor's owner waits for it from now on, and that alone may close a cycle.

        Somebody in such a cycle waits for a run that the monitor holds up, and checks when woken.
        """
        for run in held_up_by(self):
            if run.waiters:
                run._wake_waiters()

    def _start_grace(self) -> None:
        self.tree.alarms.dismiss(self.grace)
        deadline = trio.current_time() + self.tree.stop_grace
        self.grace = self.tree.alarms.set(deadline, self._name_stragglers)

    def _name_stragglers(self) -> None:
        """Name, once each, the runs in this subtree whose own code is still going."""
        runs = [self]
        for run in runs:
            runs.extend(run.children)
            has_own_task = run.tasks > len(run.children)
            held_up_by_a_child = run.waits and run.children
            if run.nursery is None or run.named_as_slow or not has_own_task or held_up_by_a_child:
                continue
            run.named_as_slow = True
            stack = "\n".join(_stacks(run.nursery.parent_task, run))
            logger.warning("%s is still running long after it was told to stop:\n%s", run, stack)
            if run.tree.observers:
                run.tree.emit(_slow_to_stop(run, stack))

    # Ending

    def function_done(self) -> None:
        self.returned = True
        if self.tasks > 1:  # else the end follows at once, and observers should see that first
            self._end_permit()
            self._refresh()
            self._dismiss_idle_monitors()
        self._task_done()

    def _dismiss_idle_monitors(self) -> None:
        if self.returned and self.monitors == len(self.children):
            for monitor in tuple(self.children):
                monitor.stop(CANCELLED)

    def _task_done(self) -> None:
        self.tasks -= 1
        if not self.tasks:
            if self.cause is None:
                self.cause = COMPLETED
            if self.grace is not None:
                self.tree.alarms.dismiss(self.grace)
            if self.clocks is not None:
                self.clocks.stop(self)

    def _close(self) -> None:
        """Show the end."""
        assert self.cause is not None
        self.state = self.cause
        self.nursery = self.caller = self.translate = None
        if self.uncollected is not None:
            for failure in tuple(self.uncollected):
                failure.log()

    def close_root(self) -> BaseException | None:
        """End a run that `open_root` started, and give up its error."""
        self._close()
        error, self.error, self.outer = self.error, None, None
        if self.on_end is not None:
            self._call_on_end(self.on_end)
        return error

    def _call_on_end(self, callbacks: list[Callable[[], object]]) -> None:
        self.on_end = None
        for callback in callbacks:
            call_safely(callback)

    def _finish(self) -> None:
        parent, runs, account = self.parent, self.record.runs, self.record.account
        assert parent is not None
        handle = parent.children.pop(self)
        parent.monitors -= account.is_monitor
        self._end_permit()
        runs.remove(self)
        if runs:
            runs[0]._match_permit()
            runs[0].wake()
        else:
            self.tree.ledger.release(parent.record.account, account)
        if self.own_budget is not None:
            self.own_budget._detach(self.stop_spending)
        self._close()
        if self.state is not FAILED and isinstance(self.error, Stopped):
            self.error.partial = self.partial  # cleanup may have added to it

        if self.tree.observers:
            self._tell(_ended(self))
        if self.state is FAILED or (self.state is TIMED_OUT and self.linked):
            self._hand_over_failure(parent, handle)
        if self.on_end is not None:
            self._call_on_end(self.on_end)
        if self.tree.room_watchers and not runs and not account.is_monitor:
            self.tree.announce_room(handle._session.parent)
        if self.waiters:
            self._wake_waiters()
        if parent.monitors and not account.is_monitor:
            parent._dismiss_idle_monitors()
        if self.named_as_slow and parent.cause is not None:
            parent._start_grace()  # its own cleanup may only be starting now
        parent._task_done()

    def _hand_over_failure(self, parent: Run, handle: Outside) -> None:
        assert self.error is not None
        if self.linked:
            parent.fail(self.error)
            return
        handle._uncollected = Uncollected(str(self), self.error)
        if parent.uncollected is None:
            parent.uncollected = weakref.WeakSet()
        parent.uncollected.add(handle._uncollected)


def calling_run() -> Run | None:
    session = current.get()
    return None if session is None else session._run


def with_outer_runs(run: Run | None) -> list[Run]:
    """The run, and the session around it if it is a nested root, and so on outwards."""
    runs = []
    while run is not None:
        runs.append(run)
        run = run.outer
    return runs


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


# The waits that nobody wrote


def held_up_by(run: Run) -> list[Run]:
    """The runs that cannot end before this one does, through waits that nobody wrote."""
    found = [run]
    seen = {run}
    for each in found:
        for other in implicit_waiters(each):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found[1:]


def implicit_waiters(run: Run) -> Iterator[Run]:
    parent = run.parent if is_awaited_by_parent(run) else None
    return filter(None, (parent, run.outer, run.caller, _next_resume(run)))


def is_awaited_by_parent(run: Run) -> bool:
    """A parent can get rid of its monitor by cancelling it, but must then sit out the cleanup."""
    return not run.record.account.is_monitor or run.cause is not None


def _next_resume(run: Run) -> Run | None:
    """The resume that waits for its turn straight after this run. Later ones wait for that one."""
    runs = run.record.runs
    after = bisect_right(runs, run.number, key=lambda other: other.number)
    later = (runs[place] for place in range(after, len(runs)))
    return next((other for other in later if other.cause is None), None)


# The events that describe a run. Building one changes nothing.


def _admitted(run: Run, parent: Run) -> events.Admitted:
    ledger, account, budget = run.tree.ledger, run.record.account, run.own_budget
    return events.Admitted(
        session_id=run.id,
        run=run.number,
        parent_id=parent.id,
        parent_run=parent.number,
        name=run.name,
        model=run.model,
        depth=account.depth,
        is_monitor=account.is_monitor,
        running=parent.record.account.running,
        live=ledger.live,
        started=ledger.started,
        monitors=ledger.monitors,
        budget_usd=None if budget is None else budget.usd,
        budget_tokens=None if budget is None else budget.tokens,
        budget_number=None if budget is None else budget._number,
    )


def _refused(run: Run, name: str, refusal: SpawnRefusedError) -> events.Refused:
    return events.Refused(
        session_id=run.id,
        run=run.number,
        name=name,
        gate=refusal.gate,
        count=refusal._count,
        limit=refusal.limit,
        retryable=refusal.retryable,
        message=refusal.message,
    )


def _state_changed(run: Run, previous: events.State) -> events.StateChanged:
    woken_by, woken_by_run = run.woken_by or (None, None)
    return events.StateChanged(
        session_id=run.id,
        run=run.number,
        previous=previous,
        state=run.state,
        woken_by=woken_by,
        woken_by_run=woken_by_run,
    )


def _permit_of(ticket: Ticket | None) -> Permit:
    if ticket is None or ticket.pool is None:
        return "free"
    return "queued" if ticket.queued else "held"


def _permit_changed(run: Run) -> events.PermitChanged:
    assert run.tree.permits is not None
    sizes, ticket = run.tree.permits.sizes, run.ticket
    pool, limit = sizes.pool_for(run.model)
    return events.PermitChanged(
        session_id=run.id,
        run=run.number,
        permit=_permit_of(ticket),
        pool=pool,
        limit=limit,
        total=sizes.total,
        taken_from=None if ticket is None else ticket.taken_from,
    )


def _ended(run: Run) -> events.Ended:
    ledger = run.tree.ledger
    return events.Ended(
        session_id=run.id,
        run=run.number,
        state=run.state,
        error=None if run.error is None else describe(run.error),
        error_lines=None if run.error is None else first_lines(run.error),
        live=ledger.live,
        started=ledger.started,
        monitors=ledger.monitors,
    )


def _slow_to_stop(run: Run, stack: str) -> events.SlowToStop:
    return events.SlowToStop(session_id=run.id, run=run.number, name=run.name, stack=stack)


def _stacks(task: Task, run: Run) -> Iterator[str]:
    frames = traceback.StackSummary.extract(task.iter_await_frames())
    yield f"Task {task.name}:\n{''.join(frames.format())}"
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            session = child.context.get(current)
            if session is not None and session._run is run:
                yield from _stacks(child, run)
