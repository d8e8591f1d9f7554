"""The library's own blocking work.

Each piece gets a new thread, which has ended when the call returns. Trio's pool would queue it
behind the user's threads, and keep its idle workers alive after the tree has closed.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Self, TypeVar, TypeVarTuple

import outcome
import trio
from trio.lowlevel import Abort, RunVar, enable_ki_protection

from nursery_guard._util.interrupts import protected

T = TypeVar("T")
Args = TypeVarTuple("Args")

_holds: RunVar[int] = RunVar("holds on a virtual clock", default=0)
_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


class Abandoned(BaseException):
    """Ends work whose result nobody will take."""


@protected
class ClockHold:
    """Marks a wait for work outside trio, which a virtual clock must not jump over."""

    def __init__(self) -> None:
        self._held = False

    def __enter__(self) -> Self:
        self.set(True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.set(False)

    def set(self, held: bool) -> None:
        _holds.set(_holds.get() + held - self._held)
        self._held = held


def clock_is_held() -> bool:
    return _holds.get() > 0


@enable_ki_protection
async def run_blocking(fn: Callable[[*Args], T], *args: *Args, abandon: bool = False) -> T:
    """Run `fn(*args)` in a thread. A cancel waits for it, unless it may `abandon` the thread."""
    await trio.lowlevel.checkpoint_if_cancelled()
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    abandoned = threading.Event()

    def work() -> None:
        _abandoned.set(abandoned)
        result = outcome.capture(fn, *args)
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(finish, result)

    def finish(result: outcome.Outcome[T]) -> None:
        thread.join()  # asking for this was its last act
        if not abandoned.is_set():
            trio.lowlevel.reschedule(task, result)

    def abort(_: object) -> Abort:
        if not abandon:
            return Abort.FAILED
        abandoned.set()
        return Abort.SUCCEEDED

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(work,), name="nursery_guard work", daemon=True
    )
    thread.start()
    with ClockHold():
        value: T = await trio.lowlevel.wait_task_rescheduled(abort)
    return value


def stop_if_abandoned() -> None:
    """For long work under `run_blocking` to call now and then."""
    if _abandoned.get().is_set():
        raise Abandoned
