"""What the host's loop needs while trio works for it. Everything here runs in the loop's thread."""

import asyncio
import sys
from collections.abc import Iterator

from nursery_guard._places.crossing.asyncio_runner import FarLoop
from nursery_guard._places.crossing.task_tracker import TaskFactory
from nursery_guard._util.interrupts import protected_contextmanager

TICK = 0.1
"""Seconds. ipykernel acts on an interrupt only when something else wakes its loop."""


class _HostFactory(TaskFactory):
    """Wraps the loop's own task factory, and so also marks the loop as one that is in use."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop.get_task_factory())
        self.far_loop = FarLoop(loop)
        self.users = 0
        self._ticker: asyncio.TimerHandle | None = None
        loop.set_task_factory(self)
        if "ipykernel" in sys.modules:
            self._tick()

    def _tick(self) -> None:
        self._ticker = self.far_loop.loop.call_later(TICK, self._tick)

    def remove(self) -> None:
        if self._ticker is not None:
            self._ticker.cancel()
        if self.far_loop.loop.get_task_factory() is self:
            self.far_loop.loop.set_task_factory(self.inner)


@protected_contextmanager
def hosting(loop: asyncio.AbstractEventLoop) -> Iterator[FarLoop]:
    """Make the loop fit to run subagents. The last user to leave puts it back as it was."""
    factory: object = loop.get_task_factory()
    if not isinstance(factory, _HostFactory):
        factory = _HostFactory(loop)
    factory.users += 1
    try:
        yield factory.far_loop
    finally:
        factory.users -= 1
        if not factory.users:
            factory.remove()
