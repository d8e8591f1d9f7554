"""A callback at a deadline."""

import contextvars
from collections.abc import Callable

import trio


class Alarm:
    """Calls `ring` at `scope.deadline`, even during an abort, unless it is dismissed first.

    A bare deadline on a cancel scope would not do: nothing runs when one passes, so nobody
    could record the cause, or notice code that ignores it.
    """

    def __init__(self, nursery: trio.Nursery, deadline: float, ring: Callable[[], None]) -> None:
        self.scope = trio.CancelScope(deadline=deadline, shield=True)
        self._ring: Callable[[], None] | None = ring
        # An empty context, so that the task belongs to no session and keeps none alive.
        contextvars.Context().run(nursery.start_soon, self._sleep)

    def dismiss(self) -> None:
        self._ring = None
        self.scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _sleep(self) -> None:
        with self.scope:
            await trio.sleep_forever()
        if self._ring is not None:
            self._ring()
