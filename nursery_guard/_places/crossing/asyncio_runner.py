"""Running a function on an asyncio loop in another thread."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Callable
from typing import Any

import trio

from nursery_guard._places.crossing.call_client import CallClient, current_client
from nursery_guard._places.crossing.call_server import CallServer
from nursery_guard._places.crossing.callers import call_soon
from nursery_guard._places.crossing.outcomes import CANCELLED, Outcome
from nursery_guard._places.crossing.remote_run import SHORTEST_GRACE, RemoteRun
from nursery_guard._places.crossing.task_tracker import TaskTracker
from nursery_guard._util.interrupts import protected

current_loop: contextvars.ContextVar[FarLoop] = contextvars.ContextVar("far loop")
"""The loop of the nearest asyncio host or bridge."""


@protected
class FarLoop:
    """An asyncio loop, as trio sees it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop

    async def run(
        self, fn: Callable[[CallClient], Any], server: CallServer, tracker: type[TaskTracker]
    ) -> Any:
        """Await `fn(client)` on the loop while `server` takes its calls. Return or raise."""
        outcome = await self.attend(RemoteRun(_AsyncioRunner(self.loop, fn, tracker), server))
        if outcome.cancelled:  # a CancelledError is no Exception, and would end the whole tree
            raise RuntimeError("other asyncio code cancelled this call's task")
        return outcome.unwrap()

    async def attend(self, remote_run: RemoteRun) -> Outcome:
        return await remote_run.run()


def far_loop_for(user: str) -> FarLoop:
    """The current loop. If there is none, the error says that `user` needs one."""
    far_loop = current_loop.get(None)
    if far_loop is None:
        raise RuntimeError(
            f"{user} needs an asyncio loop. From asyncio, use aio.open_session(). "
            "From trio, it needs a bridge: async with open_bridge(), open_session() as root"
        )
    return far_loop


class _AsyncioRunner:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        fn: Callable[[CallClient], Any],
        tracker: type[TaskTracker],
    ) -> None:
        self._loop = loop
        self._fn = fn
        self._make_tracker = tracker
        self._outcome = CANCELLED  # if the task is cancelled before its first step

    # The trio side

    def start(self, remote_run: RemoteRun) -> None:
        self._remote_run = remote_run
        self._token = trio.lowlevel.current_trio_token()
        self._client = CallClient.to_thread(self._token, remote_run.server.receive)
        remote_run.server.send = self._client.receive
        self._tracker = self._make_tracker(
            self._report, max(remote_run.server.grace, SHORTEST_GRACE)
        )
        self._loop.call_soon_threadsafe(self._start_tracker)  # in a copy of this context

    def cancel(self) -> None:
        call_soon(self._loop, self._tracker.cancel)

    def escalate(self) -> None:
        if self._loop.is_closed():  # abandoned, with the task still on it
            self._remote_run.far_ended(CANCELLED)
        else:
            call_soon(self._loop, self._tracker.escalate)

    # The asyncio side

    def _start_tracker(self) -> None:
        self._tracker.start(self._main())

    async def _main(self) -> None:
        current_client.set(self._client)
        forget_async_library()
        try:
            awaitable = self._fn(self._client)
            if not inspect.isawaitable(awaitable):
                raise TypeError(
                    f"fn must be an async function, but it returned {awaitable!r}. "
                    "To run a plain function as a subagent, write in_thread(fn)"
                )
            self._outcome = Outcome(await awaitable)
        except BaseException as error:
            self._outcome = Outcome.of_exception(error)

    def _report(self) -> None:
        self._token.run_sync_soon(self._remote_run.far_ended, self._outcome)


def forget_async_library() -> None:
    """`anyio.run` leaves its library's name in the context, which far code inherits."""
    sniffio = sys.modules.get("sniffio")
    if sniffio is not None:
        sniffio.current_async_library_cvar.set(None)
