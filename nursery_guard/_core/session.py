"""The public faces of a run: `Session` from the inside, and `Subagent` from the outside."""

from __future__ import annotations

import functools
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import Any, Generic, Literal, TypeVar, TypeVarTuple, cast

import attrs
import trio

from nursery_guard._core import spending, throttling
from nursery_guard._core.accounting.budget import Amount, Budget, Usage
from nursery_guard._core.accounting.errors import (
    SpawnRefusedError,
    SubagentCancelledError,
    SubagentConcurrencyError,
)
from nursery_guard._core.accounting.ledger import Grant
from nursery_guard._core.accounting.limits import Limits
from nursery_guard._core.capacity import Capacity
from nursery_guard._core.failures import Uncollected, call_safely
from nursery_guard._core.run import COMPLETED, Run, calling_run, current
from nursery_guard._core.spending import Expense, Savings
from nursery_guard._core.tree import Observer
from nursery_guard._core.waits import UserWait, wait_for_any
from nursery_guard._util.checks import check_callable, check_text, check_type
from nursery_guard._util.enclosure import Enclosure
from nursery_guard._util.exceptions import set_traceback, traceback_of
from nursery_guard._util.interrupts import protected, protected_contextmanager
from nursery_guard.events import Event, LimitsChanged, Progress, Said, StartedReset, State

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Args = TypeVarTuple("Args")


@attrs.frozen(kw_only=True)
class Statistics:
    """A snapshot of one session and its tree, from `Session.statistics`."""

    running: int
    """This session's direct subagents that hold a slot."""
    live: int
    """The subagents in the whole tree that hold a slot."""
    started: int
    """The subagents that count against the `tree` limit."""
    monitors: int
    """The monitors alive in the whole tree."""
    own: Usage
    """What this session has charged, over all its runs."""
    subtree: Usage
    """The same, with all that its descendants have, and the trees opened inside any of them."""
    epoch: int = attrs.field(default=0, eq=False)
    """How often the host has called `reset_started`, for counts that begin anew with it."""


@protected
class Session:
    """A place in the tree. Each subagent's function gets its own as its first argument.

    The object stands for one run. What must outlast a resume belongs in a `SessionLocal`.

    An open tree belongs to its trio thread. From any other, a method that would change something
    raises `RuntimeError` first.
    """

    __slots__ = ("__weakref__", "_parent", "_run")

    def __init__(self, run: Run, parent: Session | None) -> None:
        self._run = run
        self._parent = parent

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._run} {self._run.state}>"

    @property
    def id(self) -> str:
        """The parent's id, a dot and a number. A resumed run keeps it."""
        return self._run.record.account.id

    @property
    def run(self) -> int:
        """Which run of this id it is, counting from 1."""
        return self._run.number

    @property
    def name(self) -> str:
        """The name that it was started with. The root's is "root"."""
        return self._run.name

    @property
    def model(self) -> str | None:
        """The model that it was started with, if any."""
        return self._run.model

    @property
    def state(self) -> State:
        """Where this run is now."""
        return self._run.state

    @property
    def depth(self) -> int:
        """The level in the tree. The root's is 1."""
        return self._run.record.account.depth

    @property
    def is_monitor(self) -> bool:
        """Whether `start_monitor` started it."""
        return self._run.record.account.is_monitor

    @property
    def parent(self) -> Session | None:
        """The session that it was started under, or None for the root."""
        return self._parent

    @property
    def root(self) -> RootSession:
        """The top of its tree."""
        assert self._parent is not None
        return self._parent.root

    @property
    def children(self) -> tuple[Subagent[Any], ...]:
        """The handles of the live subagents and monitors, oldest first."""
        return cast("tuple[Subagent[Any], ...]", tuple(self._run.children.values()))

    @property
    def limits(self) -> Limits:
        """The tree's limits, as they are now."""
        return self._run.tree.ledger.limits

    @property
    def capacity(self) -> Capacity | None:
        """The tree's capacity, if it has one."""
        return self.root._capacity

    @property
    def budgets(self) -> tuple[Budget, ...]:
        """Every budget of this thread that its charges count against, the nearest first."""
        return tuple(scope.budget for scope in self._run.budget_scopes)

    @property
    def budget(self) -> Budget | None:
        """The nearest of `budgets`, if there is any."""
        return next(iter(self.budgets), None)

    @property
    def stop_grace(self) -> float:
        """The seconds that code in this tree may take to stop, before it counts as slow."""
        return self._run.tree.stop_grace

    def statistics(self) -> Statistics:
        """Take a snapshot of the counts and the spending. This works after the tree has closed."""
        account, ledger = self._run.record.account, self._run.tree.ledger
        return Statistics(
            running=account.running,
            live=ledger.live,
            started=ledger.started,
            monitors=ledger.monitors,
            own=account.own.usage(),
            subtree=account.subtree.usage(),
            epoch=ledger.epoch,
        )

    def full_gate(self) -> Literal["breadth", "live"] | None:
        """The concurrency limit that would refuse this session another subagent now, if any."""
        return self._run.tree.ledger.full_gate(self._run.record.account)

    def cancel(self) -> None:
        """Cancel this run, its subtree and any runs resumed after it, and return at once.

        If it is already stopping, the earlier cause stands. On the root, this ends the
        `async with` block quietly.
        """
        self._run.cancel()

    def heartbeat(self, partial: object = ...) -> None:
        """Show a sign of life, which begins the `stale_after` clock anew.

        Args:
            partial: The work so far. If given, it becomes the handle's `partial`, and that of the
                error if the run is cancelled or times out.
        """
        run = self._run
        if not run.tasks:
            return
        run.tree.check_thread()
        run.beat(partial)
        if run.tree.observers:
            given = None if partial is ... else partial
            run.tree.emit(Progress(session_id=self.id, run=run.number, partial=given))

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """Mark a wait that the library cannot see: for an event, a channel or a person.

        Inside the `async with` block the session holds no permit, and is not silent. Like every
        wait, it belongs to the calling task's session. Entering is a checkpoint.

        Leaving queues for the permit again, in the session's original place. If the block is
        cancelled, the session takes the permit at once, even over the limit. So to give up on a
        wait without that, put the deadline inside the block.

        Raises:
            DeadlockError: The caller is inside a request.
        """
        self._run.tree.check_thread()
        return UserWait(calling_run())

    def throttled(self, reason: str = "throttled") -> AbstractContextManager[None]:
        """Mark a wait that keeps the permit, such as for a provider's rate limit.

        Inside the `with` block the session is not silent, but its `timeout` runs on. Use it only
        for a wait that ends without any help from another subagent. Otherwise use `waiting`.

        Args:
            reason: A word for the `Throttled` events, and so for traces.
        """
        check_text("reason", reason)
        return throttling.throttled(self._run, reason)

    def start_soon(self, fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run `fn(*args)` as a helper task, which no limit counts.

        The session waits for the helper before it ends, cancels it when it stops, and fails if the
        helper raises.

        Raises:
            SessionClosedError: The session has ended.
        """
        check_callable("fn", fn)
        run = self._run
        run.check_open()
        run.start_task(run.helper, (self, fn, args), f"helper of {run}")

    def charge(self, usd: float = 0, tokens: int = 0, *, model: str | None = None) -> None:
        """Record spending, exactly, against every budget over this session, even past its limit.

        Args:
            usd: Dollars.
            tokens: Tokens.
            model: What was paid for, if that is not this session's `model`.

        Raises:
            ValueError: An amount is negative or not finite.
        """
        if model is not None:
            check_text("model", model)
        spending.charge(self._run, Amount.of(usd, tokens), model or self.model)

    def reserve(self, usd: float = 0, tokens: int = 0) -> AbstractContextManager[None]:
        """Set an estimate aside in every budget over this session, for a `with` block.

        Charges inside the block draw the hold down, those of subagents started there included.
        Leaving the block, however it ends, frees the rest.

        Raises:
            BudgetExhaustedError: On entering, if the estimate does not fit beside what is already
                spent and reserved. A reservation never waits.
        """
        return spending.reserve(self._run, Amount.of(usd, tokens))

    def expense(
        self,
        usd: float = 0,
        tokens: int = 0,
        *,
        estimate: Callable[[], Usage] | None = None,
        overdraw: bool = False,
        savings: Savings | None = None,
    ) -> AbstractAsyncContextManager[Expense]:
        """Pay for one thing, such as a model request, inside an `async with` block.

        This is what `Quota.request` stands on. The estimate is held in every budget over the
        session. If it does not fit, entering waits, throttled and in order, for other expenses to
        settle. It never waits for a `reserve`: with no other expense open, it goes, and
        `Expense.has_room` says how much of the estimate can be paid.

        Others may be waiting for the block to end, so inside it a second expense, or a wait that
        would give up the permit, raises `DeadlockError`. A subagent that is started there is not
        inside it. Leaving never waits, and a cancel leaves nothing held.

        Args:
            usd: The estimate in dollars.
            tokens: The estimate in tokens.
            estimate: In place of those two, a function that gives the estimate as it is now. It is
                called again during a wait, since the expenses that settle show what things cost.
            overdraw: Whether to go on even if a soft budget is used up, as for a last turn.
            savings: What this session has kept back, which the expense may spend.

        Raises:
            BudgetExhaustedError: A budget is used up, or became so during the wait.
            DeadlockError: The caller is already inside an expense.
        """
        check_type("overdraw", overdraw, bool)
        if savings is not None:
            check_type("savings", savings, Savings)
        if estimate is None:
            fixed = Amount.of(usd, tokens)
            return spending.expense(self._run, lambda: fixed, overdraw, savings)
        check_callable("estimate", estimate)

        def current_estimate() -> Amount:
            usage = estimate()
            return Amount.of(usage.usd, usage.tokens)

        return spending.expense(self._run, current_estimate, overdraw, savings)

    def savings(self) -> AbstractContextManager[Savings]:
        """Keep an amount back for a later expense, such as a last turn, during a `with` block.

        The amount begins at nothing. Unlike a reservation, it is not drawn down by charges, and
        only an expense that is given the `Savings` has room for it. Leaving the block frees it.
        """
        return spending.savings(self._run)

    def translate_failure(self, fn: Callable[[Session, Exception], Exception]) -> None:
        """If this run fails with an error, let it fail with `fn(session, error)` instead.

        This is for code that can report an error only through a library that wraps it. A later
        call replaces the function. If the function raises, or returns no exception, that is logged
        and the error stands.
        """
        check_callable("fn", fn)
        self._run.check_open()
        self._run.translate_with(functools.partial(fn, self))

    def on_end(self, fn: Callable[[], object]) -> None:
        """Call `fn()` as this run ends, before any waiter resumes, or now if it has ended.

        An exception is logged.
        """
        check_callable("fn", fn)
        if self.state.ended:
            call_safely(fn)
        else:
            self._run.tree.check_thread()
            self._run.call_on_end(fn)

    @property
    def is_in_this_thread(self) -> bool:
        """Whether the calling thread may use it. Any thread may, once the tree has closed."""
        return self._run.tree.thread in (None, threading.get_ident())

    @property
    def observed(self) -> bool:
        """Whether the tree has an observer, and so whether an event is worth building."""
        return bool(self._run.tree.observers)

    @property
    def wants_content(self) -> bool:
        """Whether an observer of the tree wants `Said` events, and so they are worth building."""
        return any(map(_wants_content, self._run.tree.observers.values()))

    def emit(self, event: Event) -> None:
        """Pass an event of your own to the tree's observers, in order with the library's."""
        tree = self._run.tree
        tree.check_thread()
        observers = tree.observers.values() if isinstance(event, Said) else ()
        tree.emit(event, told=tuple(each for each in observers if not _wants_content(each)))


def _wants_content(observer: Observer) -> bool:
    return getattr(observer, "wants_content", False) is True


@protected
class RootSession(Session):
    """The top of a tree, which `open_session` yields. It adds the controls that belong to the host.

    The root needs no permit, and has no clocks.
    """

    __slots__ = ("_capacity", "_enclosing")

    def __init__(self, run: Run, capacity: Capacity | None) -> None:
        super().__init__(run, None)
        self._capacity = capacity
        self._enclosing: Session | None = None

    @property
    def root(self) -> RootSession:
        """This session itself."""
        return self

    @property
    def enclosing(self) -> Session | None:
        """The session inside which this tree was opened, if there is one in this process.

        It may belong to another thread, from where it can only be read.
        """
        return self._enclosing

    @property
    def enclosure(self) -> Enclosure | None:
        """The way to the nearest session around this tree that is in another thread or process.

        The place that runs this code provides it, and the tree's spending goes up through it.
        """
        return self._run.tree.enclosure

    def set_limits(self, limits: Limits) -> None:
        """Use these limits from now on. Lowering one stops nobody who is already alive."""
        check_type("limits", limits, Limits)
        tree = self._run.tree
        tree.check_thread()
        tree.ledger.limits = limits
        if tree.observers and self._run.tasks:
            tree.emit(LimitsChanged(session_id=self.id, limits=limits))
        tree.announce_room(None)

    def reset_started(self) -> None:
        """Begin a new count against `Limits.tree`, as a long-lived host does between jobs.

        Subagents of the old count give nothing back to the new one.
        """
        tree = self._run.tree
        tree.check_thread()
        tree.ledger.reset_started()
        if tree.observers and self._run.tasks:
            tree.emit(StartedReset(session_id=self.id))

    def grant(self, refusal: SpawnRefusedError, *more: SpawnRefusedError) -> Grant:
        """Make a token that takes the refused spawner past that concurrency limit, once.

        Args:
            refusal: The `SubagentConcurrencyError` that the spawner got.
            *more: The other refusal, for a start that has to pass both `breadth` and `live`.

        Returns:
            What to pass as `grant=` when the start is tried again.

        Raises:
            ValueError: A refusal is for depth, the tree limit or a budget, which no grant passes.
        """
        passes = set()
        for each in (refusal, *more):
            check_type("refusal", each, SpawnRefusedError)
            if not isinstance(each, SubagentConcurrencyError):
                raise ValueError(f"refusal must be for a concurrency limit, not for {each.gate}")
            passes.add((each.spawner_id, each.gate))
        return Grant(self._run.tree.ledger, passes)

    @protected_contextmanager
    def observe(self, fn: Observer) -> Iterator[None]:
        """Add an observer for the length of a `with` block.

        Args:
            fn: Called with each event of the tree, like the `observers` of `open_session`.
        """
        check_callable("fn", fn)
        tree, key = self._run.tree, object()
        tree.check_thread()
        tree.observers[key] = fn
        try:
            yield
        finally:
            tree.observers.pop(key, None)

    def observe_nested(self, fn: Observer) -> None:
        """Add an observer to each tree that is opened inside this one from now on, at any depth.

        A tree in another thread or process does not get it, and nor does one that has it already.

        Args:
            fn: Called with each event of those trees, like the `observers` of `open_session`.
        """
        check_callable("fn", fn)
        self._run.tree.check_thread()
        self._run.tree.nested_observers[object()] = fn

    @protected_contextmanager
    def watch_room(self, fn: Callable[[Session | None], object]) -> Iterator[None]:
        """Learn when a full `breadth` or `live` limit may have opened, during a `with` block.

        Unlike an observer, this makes the tree build no events.

        Args:
            fn: Called as `fn(parent)` when a subagent of `parent` has given up its slot: after its
                `on_end` callbacks, and before any waiter resumes. Called as `fn(None)` by
                `set_limits`. An exception is logged.
        """
        check_callable("fn", fn)
        tree, key = self._run.tree, object()
        tree.check_thread()
        tree.room_watchers[key] = fn
        try:
            yield
        finally:
            del tree.room_watchers[key]


@protected
class Subagent(Generic[T_co]):
    """The handle of one run of a subagent or a monitor.

    Its waits work late, repeatedly and from several tasks. The library keeps no reference to a run
    that has ended, so drop the handle to free its result.
    """

    __slots__ = ("__weakref__", "_run", "_session", "_traceback", "_uncollected")
    _traceback: TracebackType | None

    def __init__(self, session: Session) -> None:
        self._session = session
        self._run = session._run
        self._uncollected: Uncollected | None = None

    def __repr__(self) -> str:
        return f"<Subagent {self._run} {self.state}>"

    @property
    def id(self) -> str:
        """The session's id."""
        return self._run.record.account.id

    @property
    def name(self) -> str:
        """The name that it was started with."""
        return self._run.name

    @property
    def session(self) -> Session:
        """The session that its function is given."""
        return self._session

    @property
    def state(self) -> State:
        """Where the run is now. Its slot is free before this shows an end."""
        return self._run.state

    @property
    def partial(self) -> Any:
        """The last value given to `heartbeat`, or None."""
        return self._run.partial

    def cancel(self) -> None:
        """Cancel this run, its subtree and any runs resumed after it, and return at once.

        The slot comes free once its cleanup is done, so `wait()` before replacing it.
        """
        self._run.cancel()

    async def wait(self) -> None:
        """Return once the run has ended, however it ended. Cancelling this leaves it running.

        The caller gives up its permit while it waits.

        Raises:
            DeadlockError: The run cannot end before the caller does, or the caller is inside a
                request.
        """
        await wait_for_any((self._run,))

    async def result(self) -> T_co:
        """Do `wait`, and then `result_nowait`. Cancelling this leaves the subagent running."""
        await wait_for_any((self._run,))
        return self.result_nowait()

    def on_end(self, fn: Callable[[], object]) -> None:
        """Call `fn()` as the run ends, before any waiter resumes, or now if it has ended.

        Unlike a wait, this leaves the caller's permit and clocks alone. An exception is logged.
        """
        self._session.on_end(fn)

    def result_nowait(self) -> T_co:
        """Return what the function returned.

        Raises:
            trio.WouldBlock: The run has not ended.
            SubagentCancelledError: It was cancelled.
            SubagentTimeoutError: One of its clocks stopped it.
            Exception: Whatever the function raised, as the very same object.
        """
        run = self._run
        if run.state is COMPLETED:
            value: T_co = run.value
            return value
        if not run.state.ended:
            raise trio.WouldBlock
        if run.error is None:
            raise SubagentCancelledError(f"Subagent {run} was cancelled.", partial=run.partial)
        if self._uncollected is not None:
            self._uncollected.error = None
        if not hasattr(self, "_traceback"):  # each raise would otherwise add to the last one's
            self._traceback = traceback_of(run.error)
        set_traceback(run.error, self._traceback)
        raise run.error


def calling_session() -> Session | None:
    return cast("Session | None", current.get())


def current_session() -> Session:
    """Return the session in which the calling task runs.

    Raises:
        RuntimeError: The caller is outside every tree.
    """
    session = calling_session()
    if session is None:
        raise RuntimeError("there is no current session: call this inside open_session()")
    return session


@protected
async def wait_any(children: Iterable[Subagent[T]]) -> Subagent[T]:
    """Wait until one of the subagents has ended. Cancelling this leaves them all running.

    Each call looks at every handle, so to work through many jobs use `map_subagents`.

    Returns:
        One that has ended: the first given, if several have.

    Raises:
        ValueError: `children` is empty.
        DeadlockError: None of them can end before the caller does, or the caller is inside a
            request.
    """
    handles = tuple(children)
    if not handles:
        raise ValueError("children is empty, so there is nothing to wait for")
    for handle in handles:
        check_type("each of children", handle, Subagent)
    await wait_for_any(tuple({handle._run: None for handle in handles}))
    return next(handle for handle in handles if handle.state.ended)
