"""The root's run: opening a tree, and the way out."""

import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, ExitStack, closing

import attrs
import trio
from trio.lowlevel import Abort

from nursery_guard import events
from nursery_guard._core.accounting.budget import Budget
from nursery_guard._core.accounting.ledger import Account, Ledger
from nursery_guard._core.accounting.limits import Limits
from nursery_guard._core.capacity import Capacity
from nursery_guard._core.failures import is_ordinary, log_lost, split, without_cancelled
from nursery_guard._core.nesting import nested
from nursery_guard._core.run import CANCELLED, Run, SessionRecord, current
from nursery_guard._core.session import RootSession
from nursery_guard._core.spending import check_outside_expense
from nursery_guard._core.tree import Observer, Tree
from nursery_guard._core.waits import Wait
from nursery_guard._util.checks import check_callable, check_seconds, check_text, check_type
from nursery_guard._util.enclosure import far_session
from nursery_guard._util.exceptions import is_a, leaves, raise_as_it_is
from nursery_guard._util.extras import check_in_trio
from nursery_guard._util.ids import new_root_id
from nursery_guard._util.interrupts import (
    protected,
    protected_asynccontextmanager,
)
from nursery_guard._util.text import describe, first_lines


@attrs.define(eq=False, repr=False)
class RootRun(Run):
    """A run whose function is the body of an `async with`."""

    cancel_watcher: trio.CancelScope = attrs.Factory(trio.CancelScope)
    interruption: BaseException | None = None
    late_error: BaseException | None = None
    """What the body raised once the tree was already stopping."""

    @protected
    async def watch_for_cancel(self, task_status: trio.TaskStatus[None]) -> None:
        """Turn a cancellation from outside the tree into a `stop`, in the same instant.

        Trio calls `abort` from within that cancellation, while it goes through the tasks of
        each scope. `stop` starts a task, so this one must be alone in a scope of its own.
        """

        def abort(_: object) -> Abort:
            self.stop(CANCELLED)
            return Abort.SUCCEEDED

        with self.cancel_watcher:
            task_status.started()
            await trio.lowlevel.wait_task_rescheduled(abort)

    def _task_done(self) -> None:
        super()._task_done()
        if not self.tasks:
            self.cancel_watcher.cancel()
            self.tree.alarms.close()

    def stop_spending(self) -> None:
        for run in tuple(self.children):
            if not run.record.account.is_monitor:
                run.stop_for_budget("the budget")

    def interrupt(self, exc: BaseException) -> None:
        """Take a KeyboardInterrupt or the like, from anywhere in the tree."""
        errors, rest = split(exc, Exception)
        if errors is not None:
            log_lost(self, errors)
        assert rest is not None
        for error in leaves(rest):
            if self.interruption is None and not is_ordinary(error):
                self.interruption = error
            elif not self._is_old_news(error):
                log_lost(self, error)
        self.stop(CANCELLED)

    def _is_old_news(self, error: BaseException) -> bool:
        second_ctrl_c = is_a(error, KeyboardInterrupt) and is_a(
            self.interruption, KeyboardInterrupt
        )
        return second_ctrl_c or error is self.interruption

    def body_raised(self, exc: BaseException) -> None:
        """Unlike a subagent's, the body's exception is raised even if it was not first."""
        error = without_cancelled(exc)
        if self.cause is not None and error is not None and is_ordinary(error):
            self.late_error = error
        else:
            self.fail(exc)

    def close(self) -> BaseException | None:
        """End the run, and return the one exception to raise. The others are logged."""
        by_rank = self.interruption, self.late_error, self.close_root()
        self.interruption = self.late_error = None
        errors = list({id(error): error for error in by_rank if error is not None}.values())
        for error in errors[1:]:
            log_lost(self, error)
        return errors[0] if errors else None


def open_session(
    limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    *,
    id: str | None = None,
    capacity: Capacity | None = None,
    budget: Budget | None = None,
    observers: Iterable[Observer] = (),
    stale_after: float | None = None,
    first_heartbeat: float | None = None,
    stop_grace: float = 5,
) -> AbstractAsyncContextManager[RootSession]:
    """Open a tree: `async with open_session(limits) as root`.

    Leaving the block waits for the background children. If the body raises or is cancelled, they
    are cancelled first, and the block ends once their cleanup has. The exception then comes out as
    it is, never in a group of the library's making. `root.cancel()` ends the block quietly.

    A `KeyboardInterrupt` or `SystemExit`, wherever in the tree it is raised, cancels the tree and
    comes out here. Any exception that loses to another is logged to the `nursery_guard` logger.

    A tree that is opened inside a session has its own limits, but its spending counts upward. The
    enclosing sessions and their budgets count each charge once. Those budgets refuse the tree's
    subagents and requests as its own budget does, and a hard one cancels its subagents.

    Args:
        limits: How large the tree may grow.
        id: The root's id, which begins every other id in the tree. By default it is random.
        capacity: How many subagents may work at once. Several trees can share one.
        budget: What the whole tree may spend. Several trees can share one.
        observers: Plain functions, each called with every event of the tree, in order. One that
            raises is logged and dropped. With no observer, no event is built.
        stale_after: The seconds of silence after which a subagent times out, unless its start
            gives another value. None is no limit.
        first_heartbeat: The same, before its first heartbeat. None is the same as `stale_after`.
        stop_grace: The seconds after which code that was told to stop, and is still running, is
            named with its stack in a warning and a `SlowToStop` event.

    Raises:
        RuntimeError: The caller is not running under trio, or another thread is using the
            `capacity` or the `budget`.
        DeadlockError: The caller is inside a request, where it may not wait for subagents.

    Example:
        ```python
        async with open_session(Limits(breadth=4), budget=Budget(usd=5)) as root:
            report = await spawn_subagent(root, research, "tides")
        ```
    """
    check_type("limits", limits, Limits)
    if id is None:
        id = new_root_id()
    check_text("id", id)
    if capacity is not None:
        check_type("capacity", capacity, Capacity)
    if budget is not None and far_session.get() is None:  # far code may have only a stand-in
        check_type("budget", budget, Budget)
    if stale_after is not None:
        check_seconds("stale_after", stale_after)
    if first_heartbeat is not None:
        check_seconds("first_heartbeat", first_heartbeat)
    check_seconds("stop_grace", stop_grace)
    permits = None if capacity is None else capacity._queue
    tree = Tree(Ledger(limits), permits, stale_after, first_heartbeat, stop_grace)
    for observer in observers:
        check_callable("each of observers", observer)
        tree.observers[object()] = observer
    record = SessionRecord(Account(id, 1, None, False))
    run = RootRun(tree, None, record, "root", 1, (), own_budget=budget)
    tree.interrupt = run.interrupt
    return _supervise(run, capacity)


@protected_asynccontextmanager
async def _supervise(run: RootRun, capacity: Capacity | None) -> AsyncIterator[RootSession]:
    check_in_trio("open_session", "nursery_guard.aio.open_session")
    check_outside_expense("open a tree")
    root, previous = RootSession(run, capacity), current.get()
    last_wait = None
    async with nested(root) as outer:
        async with _in_this_thread(run, capacity):
            try:
                async with trio.open_nursery() as nursery:
                    run.open_root(nursery, outer)
                    try:
                        if run.tree.observers:
                            run.tree.emit(_opened(run, outer))
                        with trio.CancelScope(shield=True):
                            await nursery.start(run.watch_for_cancel)
                        current.set(root)
                        yield root
                    except BaseException as exc:
                        run.body_raised(exc)
                    if run.tasks > 1:
                        last_wait = Wait(outer)
                        last_wait.open()
                    run.function_done()
            except BaseException as exc:  # Ctrl-C or an outer cancel, as the nursery was closing
                run.fail(exc)
            current.set(previous)
            error = run.close()
            if run.tree.observers:
                run.tree.emit(_closed(run, error))

        if last_wait is not None:
            await last_wait.close(error)
        if error is not None:
            raise_as_it_is(error)  # its context is not the cancel with which it ended the body
    await trio.lowlevel.checkpoint_if_cancelled()


@protected_asynccontextmanager
async def _in_this_thread(run: RootRun, capacity: Capacity | None) -> AsyncIterator[None]:
    """Claim the tree, and what it shares with other trees."""
    tree = run.tree
    with closing(ExitStack()) as claims:  # its own exit would read the body's exception
        if capacity is not None:
            capacity._owner.claim()
            claims.callback(capacity._owner.release)
            capacity._resume_pauses()
        for scope in run.budget_scopes:
            scope.budget._attach(run.stop_spending)
            claims.callback(scope.budget._detach, run.stop_spending)
        tree.token = trio.lowlevel.current_trio_token()
        tree.thread = threading.get_ident()
        yield
        tree.thread = None


def _opened(run: Run, outer: Run | None) -> events.Opened:
    budget, far = run.own_budget, run.tree.enclosure
    far_id = None if far is None else far.session_id
    return events.Opened(
        session_id=run.id,
        limits=run.tree.ledger.limits,
        budget_usd=None if budget is None else budget.usd,
        budget_tokens=None if budget is None else budget.tokens,
        enclosing_id=far_id if outer is None else outer.id,
    )


def _closed(run: Run, error: BaseException | None) -> events.Closed:
    return events.Closed(
        session_id=run.id,
        state=run.state,
        error=None if error is None else describe(error),
        error_lines=None if error is None else first_lines(error),
    )
