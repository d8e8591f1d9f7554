"""The root session: opening a tree, the host's controls, and the way out."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

import attrs
import trio
from trio.lowlevel import Abort, enable_ki_protection

from nursery_guard._accounting.budget import Budget
from nursery_guard._accounting.errors import (
    SpawnRefusedError,
    SubagentCancelledError,
    SubagentConcurrencyError,
)
from nursery_guard._accounting.ledger import Account, Grant, Ledger
from nursery_guard._accounting.limits import Limits
from nursery_guard._core.capacity import Capacity
from nursery_guard._core.failures import log_lost, without_cancelled
from nursery_guard._core.run import CANCELLED, RUNNING, Run, current
from nursery_guard._core.session import Session
from nursery_guard._core.tree import Observer, Tree
from nursery_guard._core.waits import Wait, calling_run
from nursery_guard._util.checks import check_callable, check_seconds, check_text, check_type
from nursery_guard._util.ids import new_root_id
from nursery_guard._util.interrupts import protected_asynccontextmanager
from nursery_guard._util.text import describe
from nursery_guard.events import Closed, LimitsChanged, Opened, StartedReset


class RootSession(Session):
    """The top of a tree, with the controls that belong to the host."""

    __slots__ = ()

    @property
    def root(self) -> "RootSession":
        return self

    @enable_ki_protection
    def set_limits(self, limits: Limits) -> None:
        """Use these limits from now on. Lowering one stops nobody."""
        check_type("limits", limits, Limits)
        tree = self._run.tree
        tree.ledger.limits = limits
        if tree.observers and self._run.tasks:
            tree.emit(LimitsChanged(session_id=self.id, limits=limits))

    @enable_ki_protection
    def reset_started(self) -> None:
        """Begin a new lifetime count. Subagents of the old one give nothing back to it."""
        tree = self._run.tree
        tree.ledger.reset_started()
        if tree.observers and self._run.tasks:
            tree.emit(StartedReset(session_id=self.id))

    def grant(self, refusal: SpawnRefusedError, *more: SpawnRefusedError) -> Grant:
        """Make a token that takes the refused spawner past that concurrency limit, once.

        Give both refusals for a start that has to pass `breadth` and `live`.
        """
        passes = set()
        for each in (refusal, *more):
            check_type("refusal", each, SpawnRefusedError)
            if not isinstance(each, SubagentConcurrencyError):
                raise ValueError(f"refusal must be for a concurrency limit, not for {each.gate}")
            passes.add((each.spawner_id, each.gate))
        return Grant(self._run.tree.ledger, passes)

    @contextmanager
    def observe(self, fn: Observer) -> Iterator[None]:
        """Call `fn` with each event of the tree, for the length of the block."""
        check_callable("fn", fn)
        observers, key = self._run.tree.observers, object()
        observers[key] = fn
        try:
            yield
        finally:
            observers.pop(key, None)


@attrs.define(eq=False, repr=False)
class RootRun(Run):
    """A run whose function is the body of an `async with`."""

    lookout: trio.CancelScope = attrs.Factory(trio.CancelScope)
    interruption: BaseException | None = None

    @enable_ki_protection
    async def look_out(self, task_status: trio.TaskStatus[None]) -> None:
        """Turn a cancellation from outside the tree into a `stop`, in the same instant.

        Trio calls `abort` from within that cancellation, while it goes through the tasks of
        each scope. `stop` starts a task, so this one must be alone in a scope of its own.
        """

        def abort(_: object) -> Abort:
            self.stop(CANCELLED)
            return Abort.SUCCEEDED

        with self.lookout:
            task_status.started()
            await trio.lowlevel.wait_task_rescheduled(abort)

    def task_done(self) -> None:
        super().task_done()
        if not self.tasks:
            self.lookout.cancel()
            self.tree.alarms.close()

    def stop_spending(self) -> None:
        for run in tuple(self.children):
            if not run.account.is_monitor:
                why = f"Subagent {run} was cancelled, because the budget is used up."
                run.stop(CANCELLED, SubagentCancelledError(why))

    def interrupt(self, exc: BaseException) -> None:
        """Take a KeyboardInterrupt or the like, from anywhere in the tree."""
        if isinstance(exc, BaseExceptionGroup):
            errors, rest = exc.split(Exception)
            if errors is not None:
                log_lost(self, errors)
            assert rest is not None
            self.interrupt(rest.exceptions[0])
        elif self.interruption is None:
            self.interruption = exc
            self.stop(CANCELLED)

    def body_raised(self, exc: BaseException) -> None:
        """Unlike a subagent's, the body's exception is raised even if it was not first."""
        error = without_cancelled(exc)
        if self.cause is None or not isinstance(error, Exception):
            self.fail(exc)
            return
        if self.error is not None and self.error is not error:
            log_lost(self, self.error)
        self.error = error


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
    are cancelled first, and the exception comes out as it is, never in a group.
    """
    check_type("limits", limits, Limits)
    if id is None:
        id = new_root_id()
    check_text("id", id)
    if capacity is not None:
        check_type("capacity", capacity, Capacity)
    if budget is not None:
        check_type("budget", budget, Budget)
    if stale_after is not None:
        check_seconds("stale_after", stale_after)
    if first_heartbeat is not None:
        check_seconds("first_heartbeat", first_heartbeat)
    check_seconds("stop_grace", stop_grace)
    tree = Tree(Ledger(limits, budget), capacity, stale_after, first_heartbeat, stop_grace)
    for observer in observers:
        check_callable("each of observers", observer)
        tree.observers[object()] = observer
    tree.root = RootRun(tree, None, Account(id, 1, None, False), [], "root", state=RUNNING)
    return _supervise(tree.root)


@protected_asynccontextmanager
async def _supervise(run: RootRun) -> AsyncIterator[RootSession]:
    tree, root, outer = run.tree, RootSession(run, None), current.get()
    run.host = calling_run()
    run.line.append(run)
    last_wait = None
    stoppers = [] if root.budget is None else root.budget._stoppers
    stoppers.append(run.stop_spending)
    try:
        async with trio.open_nursery() as run.nursery:
            try:
                if tree.observers:
                    tree.emit(Opened(session_id=root.id, limits=root.limits))
                with trio.CancelScope(shield=True):
                    await run.nursery.start(run.look_out)
                current.set(root)
                yield root
            except BaseException as exc:
                run.body_raised(exc)
            if run.tasks > 1:
                last_wait = Wait(run.host)
                last_wait.open()
            run.function_done()
    except BaseException as exc:  # Ctrl-C or an outer cancellation, as the nursery was closing
        run.fail(exc)
    current.set(outer)
    stoppers.remove(run.stop_spending)
    run.line.clear()
    run.close()

    error = run.interruption or run.error
    if run.error is not None and run.error is not error:
        log_lost(run, run.error)
    if tree.observers:
        described = None if error is None else describe(error)
        tree.emit(Closed(session_id=root.id, state=run.state, error=described))
    run.error = run.interruption = run.host = None
    try:
        if last_wait is not None:
            await last_wait.close(error)
        await trio.lowlevel.checkpoint_if_cancelled()
    except trio.Cancelled:
        if error is None:
            raise
    if error is not None:
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # not the cancellation with which it ended the body
