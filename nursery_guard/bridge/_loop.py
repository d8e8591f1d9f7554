"""The asyncio loop, and the life of its thread."""

import asyncio
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from nursery_guard import current_session
from nursery_guard.bridge._asyncio_tasks import create_task
from nursery_guard.bridge._calls import Call, Visit, see_out

current_bridge: ContextVar["Bridge"] = ContextVar("bridge")


def open_bridge() -> contextlib.AbstractAsyncContextManager[None]:
    """Run an asyncio loop in a thread: `async with open_bridge(), open_session() as root`.

    However the block ends, leaving it waits for the loop's tasks, its executor and its thread.
    """
    return Bridge()


class Bridge:
    def __init__(self) -> None:
        self._visits: set[Visit] = set()
        self._interruption: BaseException | None = None
        self._open = True
        self._serving = True
        """Like `_open`, but for the loop's thread, and until the last visit is over."""

    # The trio side

    @enable_ki_protection
    async def __aenter__(self) -> None:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError("open_bridge() is for trio code: call it under trio.run()")
        if _in_session():
            raise RuntimeError(
                "a bridge inside a session would close before its background subagents end. "
                "Open it first: async with open_bridge(), open_session() as root"
            )
        await trio.lowlevel.checkpoint()
        self._token, self._finished = trio.lowlevel.current_trio_token(), trio.Event()
        self._loop = asyncio.SelectorEventLoop()  # Windows's default would take over trio's signals
        self._loop.set_task_factory(create_task)
        # Unbounded, or sync tools that wait for subagents could hold every thread that those need.
        self._loop.set_default_executor(ThreadPoolExecutor(sys.maxsize, "asyncio"))
        self._thread = threading.Thread(target=self._serve, name="asyncio bridge", daemon=True)
        self._thread.start()
        self._outer = current_bridge.set(self)

    @enable_ki_protection
    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        self._open = False
        for visit in self._visits:  # of tasks that were started in a nursery outside the block
            visit.stop(RuntimeError("the open_bridge() block ended during this call"))
        for visit in tuple(self._visits):
            await see_out(visit.over, self._interrupt)
        self._loop.call_soon_threadsafe(self._stop_serving)
        await see_out(self._finished, self._interrupt)
        self._thread.join()  # setting `_finished` was its last act
        current_bridge.reset(self._outer)
        if self._interruption is not None and self._interruption is not exc:
            raise self._interruption
        if exc is None:
            await trio.lowlevel.checkpoint_if_cancelled()

    async def visit(self, call: Call) -> Any:
        if not self._open:
            raise RuntimeError("the open_bridge() block in which this task started has ended")
        if self._interruption is not None:
            raise self._interruption
        visit = Visit(self._loop, call)
        self._visits.add(visit)
        try:
            return await visit.run()
        finally:
            self._visits.remove(visit)

    def _interrupt(self, exc: BaseException) -> None:
        if self._interruption is None and not isinstance(exc, trio.Cancelled):
            self._interruption = exc
            for visit in self._visits:
                visit.stop(exc)

    # The asyncio side

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):  # for its way of closing
                while self._serving:
                    try:
                        self._loop.run_forever()
                    except (KeyboardInterrupt, SystemExit) as exc:
                        # From any task or callback. The loop must go on, for the others' cleanup.
                        self._token.run_sync_soon(self._interrupt, exc)
        except BaseException as exc:
            self._token.run_sync_soon(self._interrupt, exc)
        self._token.run_sync_soon(self._finished.set)

    def _stop_serving(self) -> None:
        self._serving = False
        self._loop.stop()


def _in_session() -> bool:
    try:
        current_session()
    except RuntimeError:
        return False
    return True
