"""The four ways to start a run. They all go through `_start`."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import attrs
import trio

from nursery_guard._core.accounting.budget import (
    Budget,
    BudgetScope,
    BudgetScopes,
    check_not_used_up,
)
from nursery_guard._core.accounting.errors import DeadlockError, ResumeError, SpawnRefusedError
from nursery_guard._core.accounting.ledger import Grant
from nursery_guard._core.clocks import Inheritable, choose_clocks
from nursery_guard._core.run import AsyncFn, Run, SessionRecord
from nursery_guard._core.session import Session, Subagent
from nursery_guard._core.spending import check_outside_expense, is_covered_by
from nursery_guard._core.waits import wait_in_foreground
from nursery_guard._util.checks import check_callable, check_text, check_type
from nursery_guard._util.interrupts import protected

T = TypeVar("T")
Args = TypeVarTuple("Args")


@protected
async def spawn_subagent(
    parent: Session,
    fn: Callable[[Session, *Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
    stale_after: Inheritable = ...,
    first_heartbeat: Inheritable = ...,
    grant: Grant | None = None,
    budget: Budget | None = None,
) -> T:
    """Run `fn(session, *args)` as a subagent of `parent`, and wait for its result.

    The function runs in a task of its own, with a copy of the caller's context variables. The
    caller gives up its permit while it waits.

    If the caller is cancelled, so is the child, and this call unwinds only once the child's cleanup
    is done. A child that is cancelled before its function starts costs no `Limits.tree` count.
    Nor does a `fn` that is not async or does not take the arguments, which raises `TypeError`.

    Args:
        parent: The session to start it under, usually the caller's own.
        fn: An async function, whose first argument is the child's `Session`.
        *args: Further arguments for `fn`.
        name: Shown in errors, traces and views. By default it is the function's name.
        model: A name such as `provider/model`, which picks the child's `Capacity` pool.
        timeout: The most seconds from the start of `fn` to the end of the run, waits included.
            Time in the queue before the start does not count.
        stale_after: The most seconds of silence between heartbeats. `...` is the tree's setting,
            and None switches off both kinds of silence.
        first_heartbeat: The most seconds of silence before the first heartbeat. `...` is the
            tree's setting, and None is the same as `stale_after`.
        grant: A token from `RootSession.grant`, to pass a concurrency limit once.
        budget: What the child and its descendants may spend, on top of every budget above it.
            A hard one cancels only this subtree.

    Returns:
        What `fn` returned, once the child's own background children have ended too.

    Raises:
        SpawnRefusedError: A limit or a budget said no. Nothing was started or counted.
        SubagentTimeoutError: One of the child's clocks stopped it.
        SubagentCancelledError: The child was cancelled, and the caller was not.
        SessionClosedError: `parent` has ended.
        DeadlockError: The caller is inside a request, where it may not wait.
        Exception: Whatever `fn` raised, as the very same object.

    Example:
        ```python
        try:
            notes = await spawn_subagent(session, research, "tides", timeout=600)
        except SpawnRefusedError as refusal:
            notes = refusal.message  # tells a model what to do instead
        ```
    """
    check_type("parent", parent, Session)
    parent._run.tree.check_thread()
    await trio.lowlevel.checkpoint_if_cancelled()
    clocks = timeout, stale_after, first_heartbeat
    try:
        check_outside_expense("wait for a subagent")
        child: Subagent[T] = _start(parent, fn, args, name, model, clocks, grant, budget)
    except (SpawnRefusedError, DeadlockError):
        await trio.lowlevel.checkpoint()  # or a loop of retries would starve what it waits for
        raise
    if child._run.tasks:
        await wait_in_foreground(child._run)
    else:
        await trio.lowlevel.checkpoint()
    return child.result_nowait()


@protected
def start_subagent(
    parent: Session,
    fn: Callable[[Session, *Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
    stale_after: Inheritable = ...,
    first_heartbeat: Inheritable = ...,
    grant: Grant | None = None,
    linked: bool = False,
    budget: Budget | None = None,
) -> Subagent[T]:
    """Start `fn(session, *args)` in the background, as a subagent of `parent`.

    The parent does not end before the child has, and cancelling the parent cancels the child. A
    failure that nobody asks for is logged. The arguments are those of `spawn_subagent`, and:

    Args:
        linked: Whether a failure or timeout of the child also fails `parent`.

    Returns:
        The child's handle. If `parent` is already stopping, the handle is already `cancelled`.

    Raises:
        SpawnRefusedError: A limit or a budget said no. Nothing was started or counted.
        SessionClosedError: `parent` has ended.

    Example:
        ```python
        moons = start_subagent(session, research, "moons")
        ...
        print(await moons.result())
        ```
    """
    check_type("parent", parent, Session)
    clocks = timeout, stale_after, first_heartbeat
    return _start(parent, fn, args, name, model, clocks, grant, budget, linked)


@protected
def resume_subagent(
    parent: Session,
    child: Subagent[Any],
    fn: Callable[[Session, *Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
    stale_after: Inheritable = ...,
    first_heartbeat: Inheritable = ...,
    grant: Grant | None = None,
    linked: bool = False,
    budget: Budget | None = None,
) -> Subagent[T]:
    """Start another run of one of `parent`'s own subagents, as for a follow-up question.

    The new run has the same id and the same `SessionLocal` values, and its own handle, result and
    clocks. If the child is still running, the new run follows it in the same slot. If the child has
    ended, it passes `breadth` and `live` again, and `tree` only if its function never began. Every
    run must pass the budgets. Nothing limits how often a program resumes a child.

    The arguments are those of `start_subagent`. `name` and `model` default to `child`'s, and
    `budget` to the last one that the subagent was given.

    Args:
        child: The handle of any earlier run of that subagent.

    Returns:
        The new run's handle.

    Raises:
        ResumeError: `child` is a monitor, or is not a direct subagent of `parent`.
        SpawnRefusedError: A limit or a budget said no. Nothing was started or counted.
        SessionClosedError: `parent` has ended.
    """
    check_type("parent", parent, Session)
    check_type("child", child, Subagent)
    before = child._run
    if before.record.account.is_monitor:
        raise ResumeError(f"{before} is a monitor, which cannot be resumed. Start a new one.")
    if before.record.account.parent is not parent._run.record.account:
        raise ResumeError(
            f"{before} is not a direct subagent of {parent._run}. Resume one of your own, "
            "or start a new one."
        )
    name = before.name if name is None else name
    model = before.model if model is None else model
    budget = before.record.budget if budget is None else budget
    clocks = timeout, stale_after, first_heartbeat
    return _start(
        parent, fn, args, name, model, clocks, grant, budget, linked, record=before.record
    )


@protected
def start_monitor(
    parent: Session,
    fn: Callable[[Session, *Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    timeout: float | None = None,
    grant: Grant | None = None,
) -> Subagent[T]:
    """Start a watcher in the background, such as one that follows a log.

    A monitor counts against `Limits.monitors` alone. It needs no permit, cannot spawn, and is never
    stopped for silence. It is cancelled when `parent`'s function and subagents have ended. The
    arguments are those of `spawn_subagent`.

    Returns:
        The monitor's handle.

    Raises:
        SpawnRefusedError: The tree has all the monitors that it may, or `parent` is a monitor.
        SessionClosedError: `parent` has ended.
    """
    check_type("parent", parent, Session)
    clocks = timeout, None, None
    return _start(parent, fn, args, name, None, clocks, grant, None, is_monitor=True)


def _start(
    parent: Session,
    fn: AsyncFn,
    args: tuple[object, ...],
    name: str | None,
    model: str | None,
    seconds: tuple[float | None, Inheritable, Inheritable],
    grant: Grant | None,
    budget: Budget | None,
    linked: bool = False,
    is_monitor: bool = False,
    record: SessionRecord | None = None,
) -> Subagent[Any]:
    check_callable("fn", fn)
    if name is None:
        name = _name_of(fn)
    else:
        check_type("name", name, str)
    name = str.__str__(name)  # the finaliser and trio both show it, and a subclass's repr can raise
    if model is not None:
        check_text("model", model)
    if grant is not None:
        check_type("grant", grant, Grant)
    spawner = parent._run
    clocks = choose_clocks(spawner.tree, *seconds)
    spawner.check_open()
    scopes = spawner.budget_scopes
    if budget is not None:
        if is_covered_by(spawner, budget):
            budget = None  # it must not be charged twice
        else:
            check_type("budget", budget, Budget)
            budget._owner.check()
            scopes = (BudgetScope(budget, None, f"the budget of {name!r}"), *scopes)

    is_stopping = spawner.cause is not None
    if is_stopping:
        record = record or SessionRecord(spawner.record.account.open_child(is_monitor))
    else:
        try:
            record = _admit(spawner, is_monitor, record, grant, scopes)
        except SpawnRefusedError as refusal:
            spawner.refused(name, refusal)
            raise
    if budget is not None:
        record.budget = budget
        scopes = (attrs.evolve(scopes[0], given_to=record.account.id), *scopes[1:])

    number = record.account.count_run()
    run = Run(spawner.tree, spawner, record, name, number, scopes, model, linked, clocks, budget)
    handle: Subagent[Any] = Subagent(Session(run, parent))
    if is_stopping:
        run.cancel_at_birth()
    else:
        spawner.adopt(handle, fn, args)
    return handle


def _name_of(fn: AsyncFn) -> str:
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else "subagent"


def _admit(
    spawner: Run,
    is_monitor: bool,
    record: SessionRecord | None,
    grant: Grant | None,
    scopes: BudgetScopes,
) -> SessionRecord:
    tree, account = spawner.tree, spawner.record.account
    ledger = tree.ledger
    if tree.enclosure is not None and not is_monitor:
        tree.enclosure.check(account.id)
    if record is None:
        return SessionRecord(ledger.admit(account, is_monitor, grant, scopes))
    if record.runs:
        check_not_used_up(scopes, account.id)
    else:
        ledger.readmit(account, record.account, grant, scopes)
    return record
