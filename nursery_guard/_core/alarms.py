"""Callbacks at deadlines, all served by one task for each tree.

A bare deadline on a cancel scope would not do: nothing runs when one passes, so nobody could
record the cause, or notice code that ignores it.

Invariant: the top of the heap is an alarm that is still set, and the task sleeps until exactly
then. So a dismissed alarm wakes nobody, and moves no virtual clock.
"""

import contextvars
import heapq
import itertools
import math
from collections.abc import Callable, Iterator

import attrs
import trio

from nursery_guard._util.interrupts import protected


@attrs.define(eq=False, repr=False)
class Alarms:
    _nursery: trio.Nursery | None = None
    """The root's, in which the task runs."""
    _rings: dict[int, Callable[[], None]] = attrs.Factory(dict)
    _heap: list[tuple[float, int]] = attrs.Factory(list)
    """Deadlines with their numbers. A dismissed one stays until it surfaces."""
    _numbers: Iterator[int] = attrs.Factory(itertools.count)
    _sleep: trio.CancelScope | None = None
    """None while there is no task."""

    def open(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery

    def set(self, deadline: float, ring: Callable[[], None]) -> int:
        """Call `ring` then, even during an abort, unless the number returned is dismissed."""
        if self._sleep is None:
            assert self._nursery is not None
            self._sleep = trio.CancelScope(shield=True)
            # An empty context, so that the task belongs to no session and keeps none alive.
            contextvars.Context().run(self._nursery.start_soon, self._serve)
        number = next(self._numbers)
        self._rings[number] = ring
        heapq.heappush(self._heap, (deadline, number))
        self._aim()
        return number

    def dismiss(self, number: int | None) -> None:
        if number in self._rings:
            del self._rings[number]
            self._aim()

    def close(self) -> None:
        self._nursery = None
        sleep, self._sleep = self._sleep, None
        if sleep is not None:
            sleep.cancel()

    def _aim(self) -> None:
        if len(self._heap) > 2 * len(self._rings):
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._rings)
        while self._heap and self._heap[0][1] not in self._rings:
            heapq.heappop(self._heap)
        assert self._sleep is not None
        deadline = self._heap[0][0] if self._heap else math.inf
        if deadline != self._sleep.deadline:  # setting it costs more than all the rest
            self._sleep.deadline = deadline

    @protected
    async def _serve(self) -> None:
        while self._sleep is not None:
            with self._sleep:
                await trio.sleep_forever()
            if self._sleep is None:
                return
            self._sleep = trio.CancelScope(shield=True)
            self._aim()
            while self._heap and self._heap[0][0] <= trio.current_time():
                self._rings.pop(self._heap[0][1])()
                self._aim()
