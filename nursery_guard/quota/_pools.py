"""The gate for requests that no quota's rate covers: the pools of the tree's `Capacity`.

A lease is counted apart from a permit. A session keeps its permit while it waits for a lease, so
one count for both could fill up with waiters.
"""

import math
import weakref

import attrs
from trio.lowlevel import RunVar

from nursery_guard import Capacity
from nursery_guard.quota._gate import Gate, paced_as
from nursery_guard.quota._rate import Rate


class PoolGate(Gate):
    """Each model has a line of its own, so that a resize moves nobody."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__()
        self._capacity = weakref.proxy(capacity)  # the gate is to be freed with it
        capacity.on_resize(self._resized)

    def line_for(self, model: str) -> str:
        return model

    def rate_for(self, model: str) -> tuple[str, Rate] | None:
        limit = self._capacity.limit_for(model)
        if limit is None and self._capacity.total is None:
            return None
        return self._capacity.pool_for(model), Rate(concurrent=limit)

    def _resized(self) -> None:
        if self.lines:
            self.serve()

    def _admit(self, now: float, freed_by: str | None) -> float:
        while self.lines:
            self._follow_pauses(now)
            ticket = next((each for each in self.offers(now) if self._has_room(each.model)), None)
            if ticket is None:
                break
            self.grant(ticket, now, freed_by)
        return math.inf

    def _follow_pauses(self, now: float) -> None:
        for model, line in self.lines.items():
            until = self._capacity.paused_until(paced_as(model))
            if until > max(now, line[0].pace.paused_until):
                line[0].pace.pause(until)

    def _has_room(self, model: str) -> bool:
        capacity = self._capacity
        if capacity.total is not None and len(self.held) >= capacity.total:
            return False
        limit: int | None = capacity.limit_for(model)
        if limit is None:
            return True
        pool = capacity.pool_for(model)
        counts = self.held_by_line.items()
        return sum(count for other, count in counts if capacity.pool_for(other) == pool) < limit


@attrs.define
class _Gates:
    """Those of one trio run. A pace is on that run's clock, which a `Capacity` may outlive."""

    by_capacity: weakref.WeakKeyDictionary[Capacity, PoolGate] = attrs.Factory(
        weakref.WeakKeyDictionary
    )
    unlimited: Capacity = attrs.Factory(lambda: Capacity(default=None))
    """Stands in for all the trees that have no capacity, since they meet the same providers."""


_gates: RunVar[_Gates] = RunVar("nursery_guard's gates")


def gate_of(capacity: Capacity | None) -> PoolGate:
    """The one gate of all the trees that share this capacity."""
    try:
        gates = _gates.get()
    except LookupError:
        gates = _Gates()
        _gates.set(gates)
    capacity = capacity or gates.unlimited
    if capacity not in gates.by_capacity:
        gates.by_capacity[capacity] = PoolGate(capacity)
    return gates.by_capacity[capacity]
