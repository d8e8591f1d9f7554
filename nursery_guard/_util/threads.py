"""The library's own blocking work, and the check that keeps other threads away from its state."""

import functools
import math
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio
from trio.lowlevel import RunVar, enable_ki_protection

from nursery_guard._util.ownership import wrong_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")

_limiter: RunVar[trio.CapacityLimiter] = RunVar("nursery_guard's threads")


def own_limiter() -> trio.CapacityLimiter:
    """It limits nothing, and counts the threads that the library is waiting for."""
    try:
        return _limiter.get()
    except LookupError:
        _limiter.set(trio.CapacityLimiter(math.inf))
        return _limiter.get()


@enable_ki_protection
async def run_blocking(fn: Callable[[*Args], T], *args: *Args, abandon: bool = False) -> T:
    """Run `fn(*args)` in a thread, without queueing behind the user's threads in trio's pool.

    A cancel waits for `fn` to return, unless it may `abandon` the thread.
    """
    return await trio.to_thread.run_sync(
        functools.partial(fn, *args), abandon_on_cancel=abandon, limiter=own_limiter()
    )


def check_thread(owner: int, what: str) -> None:
    """Raise unless the caller is in the thread `owner`, as `threading.get_ident` names it."""
    if threading.get_ident() != owner:
        raise wrong_thread(what)


def check_in_trio(what: str, way_out: str) -> None:
    """Under asyncio, trio's own errors would not say what is wrong."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            f"{what} needs trio: start the program with trio.run, or under asyncio use {way_out}"
        )
