"""The gate for requests that no quota's rate covers: the pools of the tree's `Capacity`.

A lease is counted apart from a permit. A session keeps its permit while it waits for a lease, so
one count for both could fill up with waiters.
"""

import math
import weakref

import trio
from trio.lowlevel import RunVar

from nursery_guard import Capacity
from nursery_guard._policy.quota.gate import Gate, paced_as
from nursery_guard._policy.quota.rate import Rate


class PoolGate(Gate):
    """Each model has a line of its own, so that a resize moves nobody."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__()
        self._capacity = weakref.proxy(capacity)  # the gate is to be freed with it
        capacity.on_resize(self.serve)

    def pause(self, provider: str, seconds: float) -> None:
        """The capacity owns the pause. The pace only follows it, to resume slowly."""
        if "/" not in provider:  # a model that is named by a path has no provider
            self._capacity.pause(provider, seconds)
        super().pause(provider, seconds)

    def paused_until(self, provider: str) -> float:
        until, pace = self._capacity.paused_until(provider), self.pace_of(provider)
        if until > pace.paused_until and until > trio.current_time():
            pace.pause(until)
        return pace.paused_until

    def line_for(self, model: str) -> str:
        return model

    def rate_for(self, model: str) -> tuple[str, Rate] | None:
        limit = self._capacity.limit_for(model)
        if limit is None and self._capacity.total is None:
            return None
        return self._capacity.pool_for(model), Rate(concurrent=limit)

    def serve(self, freed_by: str | None = None) -> None:
        if self.lines:
            super().serve(freed_by)

    def _admit(self, now: float, freed_by: str | None) -> float:
        while self.lines:
            for model in self.lines:
                self.paused_until(paced_as(model))
            ticket = next(
                (each for each in self.offers(now) if self._pool_has_room(each.model)), None
            )
            if ticket is None:
                break
            self.grant(ticket, now, freed_by)
        return math.inf

    def _pool_has_room(self, model: str) -> bool:
        capacity = self._capacity
        if capacity.total is not None and len(self.held) >= capacity.total:
            return False
        limit: int | None = capacity.limit_for(model)
        if limit is None:
            return True
        pool = capacity.pool_for(model)
        counts = self.held_by_line.items()
        return sum(count for other, count in counts if capacity.pool_for(other) == pool) < limit


_gates: weakref.WeakKeyDictionary[Capacity, PoolGate] = weakref.WeakKeyDictionary()

unlimited: RunVar[Capacity | None] = RunVar("the capacity with no limits", default=None)
"""Every request with no quota passes its gate, and so they all share their providers' pauses."""


def gate_of(capacity: Capacity | None) -> PoolGate:
    """The one gate of all the trees that share this capacity, for as long as it lives."""
    capacity = capacity or unlimited.get()
    if capacity is None:
        capacity = Capacity(default=None)
        unlimited.set(capacity)
    gate = _gates.get(capacity)
    if gate is None:
        gate = _gates[capacity] = PoolGate(capacity)
    gate.join_this_run()
    return gate
