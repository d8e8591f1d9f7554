"""Home's wait for one piece of far code. Everything here runs in trio.

Invariants:

- A remote run is over once the far code and all its calls have ended, and not before, whatever
  is cancelled. So a slot is never released ahead of the far end's cleanup.
- A stop reaches the far code first, and its calls second.
- The grace period begins when the calls that the stop caught in flight have ended. Until then
  the far code may only be waiting for a slow child.
"""

import contextvars
import math
from collections.abc import Callable
from typing import Protocol

import trio

from nursery_guard._places.crossing.call_server import CallServer, TaskFunction
from nursery_guard._places.crossing.outcomes import Outcome, graver
from nursery_guard._util.interrupts import protected

SHORTEST_GRACE = 0.01
"""Seconds. With none at all, escalating would be a busy loop."""


class Runner(Protocol):
    """What differs from one place to another."""

    def start(self, remote_run: "RemoteRun") -> None:
        """Set the far code going. Unless this raises, `remote_run.far_ended` must follow, once."""

    def cancel(self) -> None:
        """Ask the far code to stop."""

    def escalate(self) -> None:
        """Do what can be done about far code that has outstayed a grace period."""


@protected
class RemoteRun:
    def __init__(self, runner: Runner, server: CallServer) -> None:
        self.server = server
        self.over = trio.Event()
        self._runner = runner
        self._outcome: Outcome | None = None
        self._stopped_by: BaseException | None = None
        self._stopped_or_over = trio.Event()
        self._any_news = trio.Event()
        """It has been stopped, is over, or has a task to start."""
        self._nursery: trio.Nursery | None = None
        self._early: list[tuple[contextvars.Context, TaskFunction]] = []
        self._deadline = math.inf
        self._waiting = trio.CancelScope()

    async def run(self) -> Outcome:
        """Run the far code. After a stop, raise its cause or a graver error of the far code's."""
        self.server.open(self.start_soon, self.stop)
        try:
            self._runner.start(self)
        except Exception as error:
            self.far_ended(Outcome(error=error))
        await self._wait_for(self._any_news)
        if not self.over.is_set():  # a nursery is dear, and code that only reports needs none
            async with trio.open_nursery() as nursery:
                self._nursery = nursery
                for context, fn in self._early:
                    context.run(nursery.start_soon, fn)
                await self._wait_for(self._stopped_or_over)
                while not self.over.is_set():
                    await self._wait_out_grace()
        assert self._outcome is not None
        if self._stopped_by is not None:
            raise graver(self._stopped_by, self._outcome.error)
        return self._outcome

    def start_soon(self, fn: TaskFunction) -> None:
        """Start a task, without which the remote run cannot be over."""
        if self._nursery is not None:
            self._nursery.start_soon(fn)
        else:
            self._early.append((contextvars.copy_context(), fn))
            self._any_news.set()

    async def _wait_for(self, event: trio.Event) -> None:
        try:
            await event.wait()
        except (trio.Cancelled, KeyboardInterrupt) as why:
            self.stop(why)

    async def _wait_out_grace(self) -> None:
        self._waiting = trio.CancelScope(deadline=self._deadline, shield=True)
        try:
            with self._waiting:
                await self.over.wait()
        except KeyboardInterrupt as why:
            self.stop(why)
        if self._waiting.cancelled_caught:
            self._start_grace()
            if self._outcome is None:
                self._runner.escalate()

    def _start_grace(self) -> None:
        self._deadline = trio.current_time() + max(self.server.grace, SHORTEST_GRACE)
        self._waiting.deadline = self._deadline

    def stop(self, why: BaseException) -> None:
        """Cancel both sides, and have `run` raise `why`."""
        if self._stopped_by is not None:
            self._stopped_by = graver(self._stopped_by, why)
            return
        self._stopped_by = why
        self._stopped_or_over.set()
        self._any_news.set()
        if self._outcome is None:
            self._runner.cancel()
        self.server.cancel(on_unwound=self._start_grace)

    def far_ended(self, outcome: Outcome) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self.server.in_turn(lambda: self.server.close(on_empty=self._end))

    def _end(self) -> None:
        self.over.set()
        self._stopped_or_over.set()
        self._any_news.set()


@protected
async def wait_shielded(event: trio.Event, stop: Callable[[BaseException], object]) -> None:
    """Wait for the event, come what may. A cancellation or a Ctrl-C is handed to `stop`."""
    shield = False
    while not event.is_set():
        try:
            with trio.CancelScope(shield=shield):
                await event.wait()
        except (trio.Cancelled, KeyboardInterrupt) as why:
            shield = True
            stop(why)
