"""The two ways over the bridge, and the errors for taking one from the wrong side."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, overload

import trio
from trio.lowlevel import enable_ki_protection

from nursery_guard._util.checks import check_callable
from nursery_guard.bridge._calls import Call, Errand, current_visit
from nursery_guard.bridge._loop import current_bridge

P = ParamSpec("P")
T = TypeVar("T")


@enable_ki_protection
async def to_asyncio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """From trio, run an asyncio function on the bridge's loop, and return its value or raise.

    Cancelling this cancels it. Either way, the tasks that it started and their `to_trio` calls
    are cancelled, and have ended when this does. A worker thread cannot be stopped, and runs on.
    """
    check_callable("fn", fn)
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("to_asyncio() is for trio code. In asyncio, await the function itself")
    if (bridge := current_bridge.get(None)) is None:
        raise RuntimeError(
            "to_asyncio() needs a bridge: async with open_bridge(), open_session() as root"
        )
    await trio.lowlevel.checkpoint_if_cancelled()
    value: T = await bridge.visit(Call(functools.partial(fn, *args, **kwargs)))
    return value


@overload
async def to_trio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
async def to_trio(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
async def to_trio(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From asyncio, run a trio function, async or plain, in the calling session.

    In a worker thread, write `asyncio.run(to_trio(...))`. Cancelling this cancels the function,
    and unwinds once its cleanup is done. It always runs up to its first checkpoint, so a charge
    made in a `finally` counts.
    """
    check_callable("fn", fn)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("to_trio() is for asyncio code. In trio, call the function itself")
    if (visit := current_visit.get()) is None:
        raise RuntimeError(
            "to_trio() is for code that to_asyncio() started, and finds it by a context variable. "
            "To keep those in a thread, start it with asyncio.to_thread()"
        )
    return await visit.send(Errand(functools.partial(fn, *args, **kwargs)))
