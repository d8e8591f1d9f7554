"""Running a function on an asyncio loop in another thread."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Callable
from typing import Any

import trio

from nursery_guard._crossing.callers import call_soon
from nursery_guard._crossing.desk import Desk
from nursery_guard._crossing.families import Family
from nursery_guard._crossing.line import Line, current_line
from nursery_guard._crossing.outcomes import CANCELLED, Outcome
from nursery_guard._crossing.visit import SHORTEST_GRACE, Visit
from nursery_guard._util.interrupts import protected

current_loop: contextvars.ContextVar[FarLoop] = contextvars.ContextVar("far loop")
"""The loop of the nearest asyncio host or bridge."""


@protected
class FarLoop:
    """An asyncio loop, as trio sees it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop

    async def run(self, fn: Callable[[Line], Any], desk: Desk, family: type[Family]) -> Any:
        """Await `fn(line)` on the loop, serving it at the desk, and return its value or raise."""
        outcome = await self.attend(Visit(_AsyncioLink(self.loop, fn, family), desk))
        if outcome.cancelled:  # a CancelledError is no Exception, and would end the whole tree
            raise RuntimeError("other asyncio code cancelled this call's task")
        return outcome.unwrap()

    async def attend(self, visit: Visit) -> Outcome:
        return await visit.run()


class _AsyncioLink:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, fn: Callable[[Line], Any], family: type[Family]
    ) -> None:
        self._loop = loop
        self._fn = fn
        self._make_family = family
        self._outcome = CANCELLED  # if the task is cancelled before its first step

    # The trio side

    def start(self, visit: Visit) -> None:
        self._visit = visit
        self._token = trio.lowlevel.current_trio_token()
        self._line = Line.to_thread(self._token, visit.desk.receive)
        visit.desk.send = self._line.receive
        self._family = self._make_family(self._report, max(visit.desk.grace, SHORTEST_GRACE))
        self._loop.call_soon_threadsafe(self._start_family)  # in a copy of this context

    def cancel(self) -> None:
        call_soon(self._loop, self._family.cancel)

    def insist(self) -> None:
        if self._loop.is_closed():  # abandoned, with the task still on it
            self._visit.far_ended(CANCELLED)
        else:
            call_soon(self._loop, self._family.insist)

    # The asyncio side

    def _start_family(self) -> None:
        self._family.start(self._main())

    async def _main(self) -> None:
        current_line.set(self._line)
        forget_async_library()
        try:
            awaitable = self._fn(self._line)
            if not inspect.isawaitable(awaitable):
                raise TypeError(
                    f"fn must be an async function, but it returned {awaitable!r}. "
                    "To run a plain function as a subagent, write in_thread(fn)"
                )
            self._outcome = Outcome(await awaitable)
        except BaseException as error:
            self._outcome = Outcome.of_exception(error)

    def _report(self) -> None:
        self._token.run_sync_soon(self._visit.far_ended, self._outcome)


def forget_async_library() -> None:
    """`anyio.run` leaves its library's name in the context, which far code inherits."""
    sniffio = sys.modules.get("sniffio")
    if sniffio is not None:
        sniffio.current_async_library_cvar.set(None)
