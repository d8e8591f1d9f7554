"""The four ways to start a run. They all go through `_start`."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import enable_ki_protection

from nursery_guard._accounting.errors import ResumeError, SpawnRefusedError
from nursery_guard._accounting.ledger import Account, Grant
from nursery_guard._core.clocks import Inheritable, choose_clocks
from nursery_guard._core.run import CANCELLED, AsyncFn, Run
from nursery_guard._core.session import Session, Subagent
from nursery_guard._core.waits import wait_in_foreground
from nursery_guard._util.checks import check_callable, check_text, check_type
from nursery_guard.events import Admitted

T = TypeVar("T")
Args = TypeVarTuple("Args")


@enable_ki_protection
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
) -> T:
    """Run `fn(session, *args)` as a subagent of `parent`, and return its value or raise.

    Raises a `SpawnRefusedError` if a limit says no. If the caller is cancelled, so is the child,
    and the call unwinds once the child's cleanup is done.
    """
    clocks = timeout, stale_after, first_heartbeat
    await trio.lowlevel.checkpoint_if_cancelled()
    try:
        child: Subagent[T] = _start(parent, fn, args, name, model, clocks, grant)
    except SpawnRefusedError:
        await trio.lowlevel.checkpoint()  # or a loop of retries would starve what it waits for
        raise
    if child._run.tasks:
        await wait_in_foreground(child._run)
    else:
        await trio.lowlevel.checkpoint()
    return child.result_nowait()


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
) -> Subagent[T]:
    """Start `fn(session, *args)` in the background as a subagent of `parent`.

    Raises a `SpawnRefusedError` if a limit says no. If a `linked` child fails, so does `parent`.
    """
    clocks = timeout, stale_after, first_heartbeat
    return _start(parent, fn, args, name, model, clocks, grant, linked)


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
) -> Subagent[T]:
    """Start another run of one of `parent`'s own subagents, under the same id.

    If the child is still running, the new run follows it in the same slot. `name` and `model`
    default to the child's.
    """
    check_type("parent", parent, Session)
    check_type("child", child, Subagent)
    before = child._run
    if before.account.is_monitor:
        raise ResumeError(f"{before} is a monitor, which cannot be resumed. Start a new one.")
    if before.account.parent is not parent._run.account:
        raise ResumeError(
            f"{before} is not a direct subagent of {parent._run}. Resume one of your own, "
            "or start a new one."
        )
    name = before.name if name is None else name
    model = before.model if model is None else model
    clocks = timeout, stale_after, first_heartbeat
    return _start(parent, fn, args, name, model, clocks, grant, linked, before=before)


def start_monitor(
    parent: Session,
    fn: Callable[[Session, *Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    timeout: float | None = None,
    grant: Grant | None = None,
) -> Subagent[T]:
    """Start a watcher, which counts against `Limits.monitors` alone and cannot spawn.

    It is cancelled when `parent`'s function and subagents have ended.
    """
    return _start(parent, fn, args, name, None, (timeout, None, None), grant, is_monitor=True)


@enable_ki_protection
def _start(
    parent: Session,
    fn: AsyncFn,
    args: tuple[object, ...],
    name: str | None,
    model: str | None,
    seconds: tuple[float | None, Inheritable, Inheritable],
    grant: Grant | None,
    linked: bool = False,
    is_monitor: bool = False,
    before: Run | None = None,
) -> Subagent[Any]:
    check_type("parent", parent, Session)
    check_callable("fn", fn)
    if name is None:
        name = getattr(fn, "__name__", "subagent")
    else:
        check_type("name", name, str)
    if model is not None:
        check_text("model", model)
    if grant is not None:
        check_type("grant", grant, Grant)
    spawner = parent._run
    tree = spawner.tree
    clocks = choose_clocks(tree, *seconds)
    spawner.check_open()

    if spawner.cause is not None:
        account = spawner.account.open_child(is_monitor) if before is None else before.account
    else:
        try:
            account = _admit(spawner, is_monitor, before, grant)
        except SpawnRefusedError as refusal:
            spawner.refused(name, refusal)
            raise
    account.runs += 1
    line = [] if before is None else before.line
    run = Run(tree, spawner, account, line, name, model, linked, account.runs, clocks)
    session = Session(run, parent)
    handle: Subagent[Any] = Subagent(session)
    if spawner.cause is not None:  # born cancelled: it has no slot and no task
        run.tasks, run.cause, run.state = 0, CANCELLED, CANCELLED
        return handle

    line.append(run)
    spawner.children[run] = handle
    spawner.monitors += is_monitor
    if tree.capacity is not None and not is_monitor:
        run.ticket = tree.capacity._queue.issue(model, account.id, run)
        run.match_permit()
    spawner.start_task(run.main, (session, fn, args), name)
    if tree.observers:
        tree.emit(_admitted(spawner, run))
    if is_monitor:
        spawner.dismiss_idle_monitors()
    return handle


def _admit(spawner: Run, is_monitor: bool, before: Run | None, grant: Grant | None) -> Account:
    ledger = spawner.tree.ledger
    if before is None:
        return ledger.admit(spawner.account, is_monitor, grant)
    if before.line:
        ledger.check_budget(spawner.account)
    else:
        ledger.readmit(spawner.account, before.account, grant)
    return before.account


def _admitted(spawner: Run, run: Run) -> Admitted:
    ledger = run.tree.ledger
    return Admitted(
        session_id=run.account.id,
        run=run.number,
        parent_id=spawner.account.id,
        parent_run=spawner.number,
        name=run.name,
        model=run.model,
        depth=run.account.depth,
        is_monitor=run.account.is_monitor,
        running=spawner.account.running,
        live=ledger.live,
        started=ledger.started,
        monitors=ledger.monitors,
    )
