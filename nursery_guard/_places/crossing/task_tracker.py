"""The asyncio tasks of one piece of far code. Everything here runs in the loop's thread."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from types import CoroutineType, FrameType
from typing import Any

from nursery_guard._util.logs import logger

Task = asyncio.Task[Any]

_current: ContextVar["TaskTracker"] = ContextVar("tracker")


class TaskTracker:
    """Follows a first task and all that descend from it.

    It ends when the first task has, and so have any others that are being cancelled, such as the
    rest of a cancelled `gather`. Other tasks are left alone: a client that is shared with other
    subagents may have started them.

    It works by callbacks, since other code could cancel a supervising task.
    """

    def __init__(self, on_end: Callable[[], object], patience: float) -> None:
        self._on_end = on_end
        self._patience = patience
        self._ended = False
        self._tasks: set[Task] = set()
        self._awaited: set[Task] = set()
        """Once these have ended, the others are left over. Until then they may serve a cleanup."""

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        _current.set(self)
        self._first = asyncio.Task(coroutine)
        self._awaited.add(self._first)
        self._adopt(self._first)

    def cancel(self) -> None:
        """Cancel the first task alone, so that a framework can unwind in its own order."""
        self._first.cancel()

    def escalate(self) -> None:
        """asyncio delivers a cancel once, so code can swallow it."""
        _cancel_again(self._first)

    def is_awaited(self, leftover: Task) -> bool:
        """Decide whether the tracker's end waits for this task."""
        return leftover.cancelling() > 0

    def _adopt(self, task: Task) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: Task) -> None:
        self._tasks.discard(task)
        self._stop_waiting_for(task)

    def _stop_waiting_for(self, task: Task) -> None:
        self._awaited.discard(task)
        if self._awaited or self._ended:
            return
        self._awaited = set(filter(self.is_awaited, self._tasks))
        for leftover in self._awaited:
            self._check_later(leftover)
        if not self._awaited:
            self._ended = True
            self._on_end()

    def _check_later(self, leftover: Task) -> None:
        def check() -> None:
            if leftover.cancelling():
                _cancel_again(leftover)
                self._check_later(leftover)
            else:  # that cancel was a timeout of its own, and it has gone back to work
                self._stop_waiting_for(leftover)

        timer = leftover.get_loop().call_later(self._patience, check)
        leftover.add_done_callback(lambda _: timer.cancel())


class TaskFactory:
    """A loop's task factory, which hands each task to the tracker of the code that starts it."""

    def __init__(self, inner: Any = None) -> None:
        self.inner = inner
        """The factory that the loop had before."""

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if self.inner is None:
            task = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = self.inner(loop, coroutine, **options)
        tracker = _current.get(None)
        if tracker is not None and not tracker._ended and tracker._first.get_loop() is loop:
            tracker._adopt(task)
        return task

    # anyio cannot work with eager tasks, and knows their factory by these two attributes.

    @property
    def __code__(self) -> object:
        return self.inner.__code__

    @property
    def __closure__(self) -> object:
        return self.inner.__closure__


def _cancel_again(task: Task) -> None:
    if task.cancel():
        stack = "".join(traceback.StackSummary.extract(_frames(task.get_coro())).format())
        logger.warning("an asyncio task is still running long after it was cancelled:\n%s", stack)


def _frames(coroutine: object) -> Iterator[tuple[FrameType, int]]:
    """Down the chain of awaits, of which `Task.get_stack` gives only the top."""
    while isinstance(coroutine, CoroutineType) and coroutine.cr_frame is not None:
        yield coroutine.cr_frame, coroutine.cr_frame.f_lineno
        coroutine = coroutine.cr_await
