"""How far code waits for home, and is cancelled: under asyncio, under trio, or in a thread."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import math
import queue
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import trio

from nursery_guard._places.crossing.outcomes import Cancelled, consists_of
from nursery_guard._places.crossing.wire_messages import Message
from nursery_guard._util.interrupts import protected_contextmanager


class Caller(abc.ABC):
    """The far task or thread behind one call. Only `deliver` and `interrupt` are thread-safe."""

    cancel: BaseException | None = None
    """The cancel that `next_reply` has held back, if any."""

    @abc.abstractmethod
    def deliver(self, reply: Message) -> None: ...

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Cancel the code inside `interruptible`, now or as soon as it begins."""

    @abc.abstractmethod
    def interruptible(self) -> contextlib.AbstractContextManager[object]:
        """A block that absorbs the cancels which `interrupt` causes, and no others."""

    @abc.abstractmethod
    async def checkpoint(self) -> None:
        """Raise a cancel that is due, before anything is sent."""

    @abc.abstractmethod
    async def next_reply(self, withdraw: Callable[[], None]) -> Message:
        """Wait for a reply, come what may. On a cancel, call `withdraw`."""

    def postpone_cancel(self) -> None:  # noqa: B027 (most cancels stay in force by themselves)
        """Have a cancel that was held back arrive at the next wait."""

    async def raise_cancelled(self) -> NoReturn:
        """Say that home has cancelled the call, though this caller did not withdraw it."""
        raise Cancelled


def async_caller() -> Caller:
    return TrioCaller() if trio.lowlevel.in_trio_task() else AsyncioCaller()


def call_soon(loop: asyncio.AbstractEventLoop, fn: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        loop.call_soon_threadsafe(fn, *args)


class AsyncioCaller(Caller):
    """asyncio delivers a cancel once, and counts cancels so that each canceller knows its own.

    The count is trusted even where it may be stale. The exception cannot settle that, since
    `gather` and anyio drop the first of two cancels, and a wrong guess would swallow it.
    """

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._loop = task.get_loop()
        self._earlier_cancels = task.cancelling()
        self._own_cancels = 0
        self._inside = False
        self._interrupted = False
        self._replies: asyncio.Queue[Message] = asyncio.Queue()

    def deliver(self, reply: Message) -> None:
        call_soon(self._loop, self._replies.put_nowait, reply)

    def interrupt(self) -> None:
        call_soon(self._loop, self._cancel_task)

    def _cancel_task(self) -> None:
        self._interrupted = True
        if self._inside and self._task.cancel():
            self._own_cancels += 1

    @protected_contextmanager
    def interruptible(self) -> Iterator[None]:
        self._inside = True
        if self._interrupted:
            self._loop.call_soon(self._cancel_task)
        try:
            yield
        except BaseException as error:
            others = self._task.cancelling() - self._own_cancels - self._earlier_cancels
            only_ours = self._own_cancels > 0 and others <= 0
            if not (only_ours and consists_of(error, asyncio.CancelledError)):
                raise
        finally:
            self._inside = False
            for _ in range(self._own_cancels):
                self._task.uncancel()

    async def checkpoint(self) -> None:
        if self._task.cancelling():  # let a postponed cancel land
            await asyncio.sleep(0)

    async def next_reply(self, withdraw: Callable[[], None]) -> Message:
        while True:
            try:
                return await self._replies.get()
            except asyncio.CancelledError as cancel:
                if self.cancel is None:  # anyio repeats a cancel at every turn of the loop
                    self.cancel = cancel
                    withdraw()

    def postpone_cancel(self) -> None:
        if self.cancel is not None:
            self._loop.call_soon(self._cancel_again, self.cancel.args)

    def _cancel_again(self, args: tuple[object, ...]) -> None:
        # The canceller, such as an `asyncio.timeout`, may have taken its cancel back meanwhile.
        if self._task.cancelling() > self._earlier_cancels and not self._task.done():
            self._task.uncancel()
            self._task.cancel(*args[:1])

    async def raise_cancelled(self) -> NoReturn:
        raise asyncio.CancelledError


class TrioCaller(Caller):
    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._scope = trio.CancelScope()
        self._sender, self._replies = trio.open_memory_channel[Message](math.inf)

    def deliver(self, reply: Message) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._sender.send_nowait, reply)

    def interrupt(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)

    def interruptible(self) -> trio.CancelScope:
        return self._scope

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    async def next_reply(self, withdraw: Callable[[], None]) -> Message:
        try:
            return await self._replies.receive()
        except (trio.Cancelled, KeyboardInterrupt) as cancel:
            self.cancel = cancel
            withdraw()
        with trio.CancelScope(shield=True):
            return await self._replies.receive()
        raise AssertionError("a shielded wait was cancelled")

    def postpone_cancel(self) -> None:
        if isinstance(self.cancel, KeyboardInterrupt):
            raise self.cancel

    async def raise_cancelled(self) -> NoReturn:
        await trio.lowlevel.checkpoint()
        raise Cancelled  # the caller is shielded, and only trio can make a trio.Cancelled


_around: ContextVar[tuple[ThreadCaller, ...]] = ContextVar("interruptible blocks", default=())


class ThreadCaller(Caller):
    """Its async methods block the thread, and never yield."""

    def __init__(self, body: ThreadCaller | None = None) -> None:
        """`body` stands for the subagent's function, of which a pool's thread has no context."""
        self._enclosing = () if body is None else (body, *_around.get())
        self._interrupted = False
        self._replies: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._waiting_inside: set[ThreadCaller] = set()

    def deliver(self, reply: Message) -> None:
        self._replies.put(reply)

    def interrupt(self) -> None:
        self._interrupted = True
        for caller in self._waiting_inside.copy():
            caller._replies.put(None)

    @protected_contextmanager
    def interruptible(self) -> Iterator[None]:
        token = _around.set((*self._enclosing, self))
        try:
            yield
        except Cancelled:
            if not self._interrupted or self._is_cancelled():
                raise
        finally:
            _around.reset(token)

    def _is_cancelled(self) -> bool:
        return any(block._interrupted for block in self._enclosing)

    def raise_if_cancelled(self) -> None:
        """Raise, unless the thread is already unwinding from a cancel: that is cleanup."""
        if not self._is_cancelled():
            return
        error = sys.exception()
        while error is not None and not isinstance(error, Cancelled):
            error = error.__context__
        if error is None:
            raise Cancelled

    async def checkpoint(self) -> None:
        self.raise_if_cancelled()

    async def next_reply(self, withdraw: Callable[[], None]) -> Message:
        for block in self._enclosing:
            block._waiting_inside.add(self)
        try:
            while True:
                if self._is_cancelled():
                    withdraw()
                reply = self._replies.get()
                if reply is not None:
                    return reply
        finally:
            for block in self._enclosing:
                block._waiting_inside.discard(self)
