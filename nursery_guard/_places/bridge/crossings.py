"""The two ways over the bridge, and the errors for taking one from the wrong side."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, overload

import trio

from nursery_guard import SessionClosedError
from nursery_guard._places.crossing.asyncio_runner import current_loop
from nursery_guard._places.crossing.call_client import current_client
from nursery_guard._places.crossing.call_server import CallServer, call_at_home
from nursery_guard._places.crossing.callers import AsyncioCaller
from nursery_guard._places.crossing.outcomes import cancel_unless_interrupted
from nursery_guard._places.crossing.task_tracker import Task, TaskTracker
from nursery_guard._util.checks import check_callable
from nursery_guard._util.interrupts import protected

P = ParamSpec("P")
T = TypeVar("T")

_ENDED = "the to_asyncio() call that started this code has ended"

PATIENCE = 5.0
"""Seconds between cancels of one task. asyncio delivers each once, so code can swallow it."""


class OwningTracker(TaskTracker):
    """When the first task ends, all the rest are cancelled, as under `asyncio.run`."""

    def is_awaited(self, leftover: Task) -> bool:
        if not leftover.cancelling():  # another cancel now would cut its cleanup short
            leftover.cancel()
        return True


class _BridgeServer(CallServer):
    def closed_error(self) -> Exception:
        return RuntimeError(_ENDED)


@protected
async def to_asyncio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """From trio, run an asyncio function on the bridge's loop, or on an `aio` host's.

    Context variables are copied to it, and an exception crosses as the same object.

    Cancelling this cancels the function. However it ends, the tasks that it started and their
    `to_trio` calls are cancelled, and have ended when this does. So a client that keeps tasks of
    its own loses them: to share one, use `on_asyncio`. A task that is still running 5 seconds
    after a cancel is named in a warning, and cancelled again. A worker thread runs on.

    Returns:
        The value of `await fn(*args, **kwargs)`.

    Raises:
        RuntimeError: If this is not trio code, if there is no loop, or if other asyncio code
            cancelled the function's task.
    """
    check_callable("fn", fn)
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("to_asyncio() is for trio code. In asyncio, await the function itself")
    far_loop = current_loop.get(None)
    if far_loop is None:
        raise RuntimeError(
            "to_asyncio() needs a bridge: async with open_bridge(), open_session() as root"
        )
    await trio.lowlevel.checkpoint_if_cancelled()
    server = _BridgeServer()
    server.grace = PATIENCE
    value: T = await far_loop.run(lambda _: fn(*args, **kwargs), server, OwningTracker)
    return value


@overload
async def to_trio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
async def to_trio(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
async def to_trio(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From asyncio code that trio started, run a trio function in the calling session.

    The function may be async or plain. Context variables are copied to it, so a wait in it gives
    up the session's permit. Its exception comes to the caller, and does not fail the session.
    In a worker thread, write `asyncio.run(to_trio(...))`.

    Cancelling this cancels the function, and unwinds once its cleanup is done. It always runs up
    to its first checkpoint, so a charge made in a `finally` counts.

    Returns:
        The value of `fn(*args, **kwargs)`, awaited if it can be.

    Raises:
        RuntimeError: If this is trio code, if `to_asyncio` did not start this code, or if that
            call has ended.
    """
    check_callable("fn", fn)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("to_trio() is for asyncio code. In trio, call the function itself")
    client = current_client.get()
    if client is None:
        raise RuntimeError(
            "to_trio() is for code that to_asyncio() started, and finds it by a context variable. "
            "To keep those in a thread, start it with asyncio.to_thread()"
        )
    caller = AsyncioCaller()
    try:
        outcome = await client.exchange(caller, lambda _: call_at_home(fn, *args, **kwargs))
    except SessionClosedError:
        raise RuntimeError(_ENDED) from None
    if caller.cancel is not None:
        raise cancel_unless_interrupted(caller.cancel, outcome)
    if outcome.cancelled:
        raise asyncio.CancelledError
    return outcome.unwrap()
