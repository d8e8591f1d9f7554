"""Capacity: who holds a permit, and who is next.

                 request            its turn
    (neither) ─────────► queued ─────────► held        drop: to (neither), from anywhere
                                                       seize: to held, even over the limit

Invariants, between calls:

- A held ticket counts once in its pool and once in the total. There is no holding just one.
- `_ready` has the oldest waiter of each pool that has room and is not paused, and nobody else.
  So its oldest is the next to be served, however many waiters and pools there are.
- Either `_ready` is empty or the total is full: no permit idles while a waiter could use it.
- A pool exists only while it has a holder or a waiter.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping
from typing import Protocol

import attrs

from nursery_guard._util.checks import check_limit, check_text, check_type
from nursery_guard._util.models import provider_of


@attrs.frozen
class Sizes:
    total: int | None
    default: int | None
    providers: Mapping[str, int | None]
    models: Mapping[str, int | None]

    def __attrs_post_init__(self) -> None:
        check_limit("total", self.total)
        check_limit("default", self.default)
        for name in ("providers", "models"):
            check_type(name, limits := getattr(self, name), Mapping)
            for key, limit in limits.items():
                check_text(f"each key of {name}", key)
                check_limit(f"{name}[{key!r}]", limit)
            object.__setattr__(self, name, dict(limits))  # the caller may go on to change theirs
        for provider in self.providers:
            check_provider("each key of providers", provider)

    def pool_for(self, model: str | None) -> tuple[str | None, int | None]:
        """The name and the limit of the one pool that applies."""
        if model is None:
            return None, None
        if model in self.models:
            return model, self.models[model]
        if (provider := provider_of(model)) in self.providers:
            return f"{provider}/*", self.providers[provider]
        return model, self.default


def check_provider(name: str, value: str) -> None:
    check_text(name, value)
    if "/" in value:
        raise ValueError(f"{name} must be the text before a model's first '/', not {value!r}")


class Owner(Protocol):
    def wake(self) -> None:
        """The ticket may have left the queue. This must not call back into it."""

    def evict(self) -> None:
        """The ticket was taken out of the queue by `cancel_waiters`."""


@attrs.define(eq=False, repr=False)
class Ticket:
    """A place in the order of service, which it keeps however often it queues."""

    queue: PermitQueue
    order: int
    model: str | None
    holder: str
    owner: Owner
    pool: Pool | None = None
    queued: bool = False
    taken_from: str | None = None
    """While it is held: the holder whose leaving let it out of the queue, if any did."""


@attrs.define(eq=False, repr=False)
class _Line:
    """Tickets, oldest first. One that leaves stays in the heap until it surfaces."""

    tickets: dict[int, Ticket] = attrs.Factory(dict)
    _heap: list[int] = attrs.Factory(list)

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket.order] = ticket
        heapq.heappush(self._heap, ticket.order)

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket.order]
        if len(self._heap) > 2 * len(self.tickets):
            self._heap = sorted(self.tickets)

    def first(self) -> Ticket | None:
        if not self.tickets:
            return None
        while self._heap[0] not in self.tickets:
            heapq.heappop(self._heap)
        return self.tickets[self._heap[0]]


@attrs.define(eq=False, repr=False)
class Pool:
    name: str | None
    limit: int | None
    provider: str | None
    holders: dict[Ticket, None] = attrs.Factory(dict)
    line: _Line = attrs.Factory(_Line)
    offered: Ticket | None = None
    """Its waiter in `_ready`."""


@attrs.define(eq=False, repr=False)
class PermitQueue:
    sizes: Sizes
    in_use: int = 0
    pools: dict[str | None, Pool] = attrs.Factory(dict)
    paused: set[str] = attrs.Factory(set)
    _ready: _Line = attrs.Factory(_Line)
    _orders: Iterator[int] = attrs.Factory(itertools.count)

    def issue(self, model: str | None, holder: str, owner: Owner) -> Ticket:
        return Ticket(self, next(self._orders), model, holder, owner)

    def request(self, ticket: Ticket) -> None:
        if ticket.pool is None:
            self._enter(ticket, queued=True)
            self._serve()

    def seize(self, ticket: Ticket) -> None:
        self._leave(ticket)
        self._enter(ticket, queued=False)

    def drop(self, ticket: Ticket) -> None:
        self._leave(ticket)
        self._serve(freed_by=ticket.holder)

    def waiters(self) -> list[Ticket]:
        return [ticket for pool in self.pools.values() for ticket in pool.line.tickets.values()]

    def resize(self, sizes: Sizes) -> None:
        """Holders keep their permits, and count in whichever pool now applies to them."""
        holders = [ticket for pool in self.pools.values() for ticket in pool.holders]
        tickets = [(ticket, ticket.queued) for ticket in (*holders, *self.waiters())]
        for ticket, _ in tickets:
            self._leave(ticket)
        self.sizes = sizes
        for ticket, queued in tickets:
            self._enter(ticket, queued)
        self._serve()

    def set_paused(self, provider: str, paused: bool) -> None:
        (self.paused.add if paused else self.paused.remove)(provider)
        for pool in self.pools.values():
            self._review(pool)
        self._serve()

    def _serve(self, freed_by: str | None = None) -> None:
        total = self.sizes.total
        while (total is None or self.in_use < total) and (ticket := self._ready.first()):
            self.seize(ticket)
            ticket.taken_from = freed_by
            ticket.owner.wake()

    def _enter(self, ticket: Ticket, queued: bool) -> None:
        name, limit = self.sizes.pool_for(ticket.model)
        if (pool := self.pools.get(name)) is None:
            pool = self.pools[name] = Pool(name, limit, name and provider_of(name))
        ticket.pool, ticket.queued = pool, queued
        if queued:
            pool.line.add(ticket)
        else:
            pool.holders[ticket] = None
            self.in_use += 1
        self._review(pool)

    def _leave(self, ticket: Ticket) -> None:
        if (pool := ticket.pool) is None:
            return
        if ticket.queued:
            pool.line.remove(ticket)
        else:
            del pool.holders[ticket]
            self.in_use -= 1
        ticket.pool, ticket.queued, ticket.taken_from = None, False, None
        self._review(pool)
        if not pool.holders and not pool.line.tickets:
            del self.pools[pool.name]

    def _review(self, pool: Pool) -> None:
        has_room = pool.limit is None or len(pool.holders) < pool.limit
        offer = pool.line.first() if has_room and pool.provider not in self.paused else None
        if offer is not pool.offered:
            if pool.offered is not None:
                self._ready.remove(pool.offered)
            if offer is not None:
                self._ready.add(offer)
            pool.offered = offer
