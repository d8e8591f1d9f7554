"""The asyncio tasks of one `to_asyncio` call. Everything here runs in the loop's thread."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from types import CoroutineType, FrameType
from typing import Any

from nursery_guard.bridge._failures import logger

PATIENCE = 5.0
"""Seconds between cancels of one task. asyncio delivers each once, so code can swallow it."""

_current: ContextVar["Family"] = ContextVar("family")


class Family:
    """A first task and all that descend from it. When the first ends, the rest are cancelled.

    It works by callbacks, since other code could cancel a supervising task.
    """

    def __init__(self, on_end: Callable[[], object]) -> None:
        self._on_end = on_end
        self._tasks: set[asyncio.Task[Any]] = set()
        self._awaited: set[asyncio.Task[Any]] = set()
        """Once these have ended, the others are left over. Until then they may serve a cleanup."""

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        _current.set(self)
        self._first = asyncio.Task(coroutine)
        self._awaited.add(self._first)
        self._adopt(self._first)

    def cancel(self) -> None:
        """Cancel the first task alone, so that a framework can unwind in its own order."""
        _cancel(self._first)

    def _adopt(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        self._awaited.discard(task)
        if not self._tasks:
            self._on_end()
        elif not self._awaited:
            self._awaited = set(self._tasks)
            for leftover in self._awaited:
                if leftover.cancelling():  # another cancel now would cut its cleanup short
                    _cancel_later(leftover)
                else:
                    _cancel(leftover)


def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    """The loop's task factory. A task joins the family of the code that starts it."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    family = _current.get(None)
    if family is not None and family._tasks:
        family._adopt(task)
    return task


def _cancel(task: asyncio.Task[Any]) -> None:
    if task.cancel():
        _cancel_later(task)


def _cancel_later(task: asyncio.Task[Any]) -> None:
    def insist() -> None:
        stack = "".join(traceback.StackSummary.extract(_frames(task.get_coro())).format())
        logger.warning("an asyncio task is still running long after it was cancelled:\n%s", stack)
        _cancel(task)

    timer = task.get_loop().call_later(PATIENCE, insist)
    task.add_done_callback(lambda _: timer.cancel())


def _frames(coroutine: object) -> Iterator[tuple[FrameType, int]]:
    """Down the chain of awaits, of which `Task.get_stack` gives only the top."""
    while isinstance(coroutine, CoroutineType) and coroutine.cr_frame is not None:
        yield coroutine.cr_frame, coroutine.cr_frame.f_lineno
        coroutine = coroutine.cr_await
