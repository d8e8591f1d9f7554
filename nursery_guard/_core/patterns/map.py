"""Collecting every result: of many items, or of one call that is retried."""

from collections.abc import Awaitable, Callable, Iterable, Sized
from typing import Any, Literal, TypeVar, TypeVarTuple, Unpack, overload

import trio

from nursery_guard import Session, TreeLimitError
from nursery_guard._core.patterns.arguments import (
    SpawnOptions,
    check_not_awaitable,
    check_plain_function,
    one_argument_each,
)
from nursery_guard._core.patterns.batch import Batch, BatchItem
from nursery_guard._core.patterns.retry import Retry
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import call_user, protected
from nursery_guard.events import Refused

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


@overload
async def map_subagents(
    parent: Session,
    fn: Callable[[Session, Item], Awaitable[T]],
    items: Iterable[Item],
    *,
    retry: Retry | None = None,
    return_exceptions: Literal[False] = False,
    on_result: Callable[[Item, T], object] | None = None,
    name: str | Callable[[Item], str] | None = None,
    **options: Unpack[SpawnOptions],
) -> list[T]: ...


@overload
async def map_subagents(
    parent: Session,
    fn: Callable[[Session, Item], Awaitable[T]],
    items: Iterable[Item],
    *,
    retry: Retry | None = None,
    return_exceptions: bool,
    on_result: Callable[[Item, T | Exception], object] | None = None,
    name: str | Callable[[Item], str] | None = None,
    **options: Unpack[SpawnOptions],
) -> list[T | Exception]: ...


@protected
async def map_subagents(
    parent: Session,
    fn: Callable[[Session, Item], Awaitable[Any]],
    items: Iterable[Item],
    *,
    retry: Retry | None = None,
    return_exceptions: bool = False,
    on_result: Callable[[Item, Any], object] | None = None,
    name: str | Callable[[Item], str] | None = None,
    **options: Unpack[SpawnOptions],
) -> list[Any]:
    """Run `fn(session, item)` as a subagent for each item, as many at once as the limits allow.

    At a full `breadth` or `live` limit, the map waits for the parent's own subagents, and never
    for anyone else's. So it cannot deadlock, even when maps are nested. Several maps under one
    parent take turns. The caller holds no permit meanwhile.

    The first failure cancels the rest, and is raised as itself. So is an exception from `items`,
    `name` or `on_result`. An error that comes second is logged, and so are those that
    `return_exceptions` had collected if the call does not return. However the call ends, a cancel
    included, nothing that it started is still alive.

    Args:
        parent: The session whose subagents they become.
        fn: An async function, called with the new session and one item.
        items: Any iterable. An item is taken only when there is room to start it, or to learn
            whether any are left.
        retry: How to retry each item. During an item's delay, others use its slot. It then goes
            ahead of the items that have not started.
        return_exceptions: Put an item's error or refusal in its place in the list, and go on.
        on_result: A plain function, called as `on_result(item, value)` as each item ends. With
            `return_exceptions`, the value may be an exception.
        name: The subagents' name, or a function that gives the name for an item.
        **options: The other options of `spawn_subagent`. Each attempt has its own clocks, and
            all the items share one `budget`.

    Returns:
        The results, in the order of `items`.

    Raises:
        TreeLimitError: `items` has a length, and that is more than the `tree` limit has left.
            This is raised before anything starts, even with `return_exceptions`.
        SpawnRefusedError: A limit refused an item, and waiting cannot help.
        SubagentCancelledError: Someone cancelled an item, or `parent` is stopping.
        SessionClosedError: `parent` had ended by the time that an item or a retry was due.
        DeadlockError: The caller may not wait, as inside `Session.expense`, or it holds the very
            slot that it would wait for.

    Example:
        ```python
        summaries = await map_subagents(root, summarise, paths, retry=Retry(), timeout=60)
        ```
    """
    check_type("return_exceptions", return_exceptions, bool)
    check_plain_function("on_result", on_result)
    results = _Results(return_exceptions, on_result)
    batch = Batch(parent, fn, one_argument_each(items), results, retry, name, options)
    await trio.lowlevel.checkpoint()
    if isinstance(items, Sized):
        _check_fits(parent, call_user(len, items))
    try:
        await batch.run()
    except BaseException:
        for error in results.errors:
            batch.log_lost(error)
        raise
    return results.in_order()


@protected
async def retry_subagent(
    parent: Session,
    fn: Callable[[Session, *Args], Awaitable[T]],
    *args: *Args,
    retry: Retry = Retry(),  # noqa: B008 (it is frozen)
    name: str | None = None,
    **options: Unpack[SpawnOptions],
) -> T:
    """Run `fn(session, *args)` as a subagent, and run it again if it fails.

    Each attempt is a new run of the same session. So the call costs one `tree` count and one
    level, and `session.run` is the attempt's number. An attempt has fresh clocks, and starts only
    when the last attempt's children are gone. No slot or permit is held during the delay.

    At a full `breadth` or `live` limit, an attempt waits for one of the parent's own subagents to
    end. That uses up no attempt. Other maps, races and retries leave a `live` slot for it during
    the delay, but a plain start may take that slot.

    However the call ends, a cancel included, nothing that it started is still alive.

    Args:
        parent: The session whose subagent it becomes.
        fn: An async function, called with the new session and `args`.
        *args: Passed to each attempt.
        retry: Which errors to retry, how often, and with which models.
        name: The subagent's name. It defaults to the function's.
        **options: The other options of `spawn_subagent`. `model` is the first attempt's, and one
            `budget` covers all the attempts.

    Returns:
        The value of the first attempt that succeeds.

    Raises:
        Exception: The last attempt's error, as itself. The earlier errors are in the trace.
        SpawnRefusedError: A limit refused an attempt, and waiting cannot help. Its `__cause__` is
            the error of the attempt before, if there was one.
        DeadlockError: As for `map_subagents`.

    Example:
        ```python
        retry = Retry(3, models=["acme/large"])
        answer = await retry_subagent(root, ask, "Why?", model="acme/small", retry=retry)
        ```
    """
    check_type("retry", retry, Retry)
    if name is not None:
        check_type("name", name, str)
    results = _Results(return_exceptions=False, on_result=None)
    await Batch(parent, fn, iter([args]), results, retry, name, options).run()
    value: T = results.in_order()[0]
    return value


class _Results:
    """The judge of a map. It keeps each outcome in its item's place."""

    def __init__(self, return_exceptions: bool, on_result: Callable[..., object] | None) -> None:
        self.errors: list[Exception] = []
        """Those that `return_exceptions` has put among the values."""
        self._values: dict[int, Any] = {}
        self._return_exceptions = return_exceptions
        self._on_result = on_result

    def in_order(self) -> list[Any]:
        return [self._values[index] for index in range(len(self._values))]

    def succeeded(self, batch: Batch, job: BatchItem, value: object) -> None:
        self._values[job.index] = value
        if self._on_result is None:
            return
        try:
            check_not_awaitable("on_result", call_user(self._on_result, *job.args, value))
        except BaseException:
            self._on_result = None  # a callback that has failed hears no more
            raise

    def failed(self, batch: Batch, job: BatchItem, error: Exception) -> None:
        if not self._return_exceptions:
            raise error
        self.errors.append(error)
        self.succeeded(batch, job, error)


def _check_fits(parent: Session, wanted: int) -> None:
    """Refuse a map that the tree limit would stop half way, and show that in the trace."""
    limit = parent.limits.tree
    started = parent.statistics().started
    if limit is None or not wanted or started + wanted <= limit:
        return
    refusal = TreeLimitError(spawner_id=parent.id, started=started, limit=limit, wanted=wanted)
    if parent.observed and not parent.state.ended:
        event = Refused(
            session_id=parent.id,
            run=parent.run,
            name=f"a map of {wanted} items",
            gate=refusal.gate,
            count=started,
            limit=limit,
            retryable=False,
            message=refusal.message,
        )
        parent.emit(event)
    raise refusal
