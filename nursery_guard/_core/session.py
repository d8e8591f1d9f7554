"""The public faces of a run: `Session` from the inside, and `Subagent` from the outside."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from nursery_guard._accounting.budget import Amount, Budget, Usage
from nursery_guard._accounting.errors import SubagentCancelledError
from nursery_guard._accounting.limits import Limits
from nursery_guard._core import spending
from nursery_guard._core.capacity import Capacity
from nursery_guard._core.failures import Uncollected, call_safely
from nursery_guard._core.run import COMPLETED, Run, current
from nursery_guard._core.waits import UserWait, calling_run, wait_for_any
from nursery_guard._util.checks import check_callable, check_text, check_type
from nursery_guard.events import Event, Progress, State

if TYPE_CHECKING:
    from nursery_guard._core.root import RootSession

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Args = TypeVarTuple("Args")


@attrs.frozen(kw_only=True)
class Statistics:
    """A snapshot of one session and its tree."""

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
    """The same, with all that its descendants have."""


class Session:
    """A place in the tree. Each subagent's function gets its own as its first argument."""

    __slots__ = ("__weakref__", "_parent", "_run")

    def __init__(self, run: Run, parent: Session | None) -> None:
        self._run = run
        self._parent = parent

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._run} {self._run.state}>"

    @property
    def id(self) -> str:
        """The parent's id, a dot and a number. A resumed run keeps it."""
        return self._run.account.id

    @property
    def run(self) -> int:
        """Which run of this id it is, counting from 1."""
        return self._run.number

    @property
    def name(self) -> str:
        return self._run.name

    @property
    def model(self) -> str | None:
        return self._run.model

    @property
    def depth(self) -> int:
        """The level in the tree. The root's is 1."""
        return self._run.account.depth

    @property
    def is_monitor(self) -> bool:
        return self._run.account.is_monitor

    @property
    def parent(self) -> Session | None:
        return self._parent

    @property
    def root(self) -> RootSession:
        assert self._parent is not None
        return self._parent.root

    @property
    def children(self) -> tuple[Subagent[Any], ...]:
        """The handles of the live subagents and monitors, oldest first."""
        return tuple(self._run.children.values())

    @property
    def limits(self) -> Limits:
        return self._run.tree.ledger.limits

    @property
    def capacity(self) -> Capacity | None:
        return self._run.tree.capacity

    @property
    def budget(self) -> Budget | None:
        return self._run.tree.ledger.budget

    def statistics(self) -> Statistics:
        """Take a snapshot. This works after the root has closed, too."""
        account, ledger = self._run.account, self._run.tree.ledger
        return Statistics(
            running=account.running,
            live=ledger.live,
            started=ledger.started,
            monitors=ledger.monitors,
            own=account.own.usage(),
            subtree=account.subtree.usage(),
        )

    def cancel(self) -> None:
        """Cancel this session and its subtree. If it is already stopping, that cause stands."""
        self._run.cancel()

    @enable_ki_protection
    def heartbeat(self, partial: object = ...) -> None:
        """Show a sign of life. A value, if one is given, becomes the handle's `partial`."""
        run = self._run
        if not run.tasks:
            return
        run.tree.check_thread()
        if partial is not ...:
            run.partial = partial
        if run.clocks is not None:
            run.clocks.follow(run)
        if run.tree.observers:
            given = None if partial is ... else partial
            run.tree.emit(Progress(session_id=self.id, run=run.number, partial=given))

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """Mark a wait that the library cannot see: for an event, a channel or a person.

        Like every wait, it belongs to the calling task's session. Entering is a checkpoint.
        """
        return UserWait(calling_run())

    @enable_ki_protection
    def start_soon(self, fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run `fn(*args)` as a helper task, which no limit counts.

        The session waits for it before it ends, and fails if it raises.
        """
        check_callable("fn", fn)
        run = self._run
        run.check_open()
        run.start_task(run.helper, (self, fn, args), f"helper of {run}")

    def charge(self, usd: float = 0, tokens: int = 0, *, model: str | None = None) -> None:
        """Record spending, even past the budget. Name the `model` if it is not this session's."""
        if model is not None:
            check_text("model", model)
        self._run.tree.check_thread()
        spending.charge(self._run, Amount.of(usd, tokens), model or self.model)

    def reserve(self, usd: float = 0, tokens: int = 0) -> AbstractContextManager[None]:
        """Hold an estimate for the block, or raise `BudgetExhaustedError` on entering it.

        Charges inside the block draw the hold down, those of subagents started there included.
        """
        return spending.reserve(self._run, Amount.of(usd, tokens))

    @property
    def observed(self) -> bool:
        """Whether the tree has an observer, and so whether an event is worth building."""
        return bool(self._run.tree.observers)

    def emit(self, event: Event) -> None:
        """Pass an event of your own to the tree's observers."""
        self._run.tree.emit(event)


class Subagent(Generic[T_co]):
    """The handle of one run of a subagent or a monitor."""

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
        return self._run.account.id

    @property
    def name(self) -> str:
        return self._run.name

    @property
    def session(self) -> Session:
        return self._session

    @property
    def state(self) -> State:
        return self._run.state

    @property
    def partial(self) -> Any:
        """The last value given to `heartbeat`, or None."""
        return self._run.partial

    def cancel(self) -> None:
        """Cancel this run, its subtree and any runs resumed after it.

        The slot comes free once its cleanup is done, so `wait()` before replacing it.
        """
        self._run.cancel()

    async def wait(self) -> None:
        """Return once it has ended, however it ended. Cancelling this leaves it running."""
        await wait_for_any((self._run,))

    async def result(self) -> T_co:
        """Wait, then return its value or raise. Cancelling this leaves it running."""
        await wait_for_any((self._run,))
        return self.result_nowait()

    def on_end(self, fn: Callable[[], object]) -> None:
        """Call `fn()` as the run ends, before any waiter resumes, or now if it has ended.

        Unlike a wait, this leaves the caller's permit and clocks alone. An exception is logged.
        """
        check_callable("fn", fn)
        if self.state.ended:
            call_safely(fn)
        else:
            self._run.on_end = [*(self._run.on_end or ()), fn]

    def result_nowait(self) -> T_co:
        """Return its value or raise. Raises `trio.WouldBlock` if it has not ended."""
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
            self._traceback = run.error.__traceback__
        raise run.error.with_traceback(self._traceback)


def current_session() -> Session:
    """The session in which the calling task runs."""
    session = current.get()
    if session is None:
        raise RuntimeError("there is no current session: call this inside open_session()")
    return session


async def wait_any(children: Iterable[Subagent[T]]) -> Subagent[T]:
    """Return one that has ended: the first given, if several have.

    Cancelling this leaves them all running.
    """
    handles = tuple(children)
    if not handles:
        raise ValueError("children is empty, so there is nothing to wait for")
    for handle in handles:
        check_type("each of children", handle, Subagent)
    await wait_for_any(tuple({handle._run: None for handle in handles}))
    return next(handle for handle in handles if handle.state.ended)
