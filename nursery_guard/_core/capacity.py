"""The public face of the permit queue, and the part of it that needs a clock."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from types import EllipsisType, MappingProxyType
from typing import Any

import attrs
import trio
from trio.lowlevel import ParkingLot, Task, enable_ki_protection

from nursery_guard._accounting.errors import DeadlockError, WaiterCancelledError
from nursery_guard._accounting.permits import PermitQueue, Sizes, check_provider
from nursery_guard._core.waits import Wait, calling_run
from nursery_guard._util.checks import check_seconds, check_text
from nursery_guard._util.interrupts import protected_asynccontextmanager
from nursery_guard._util.models import provider_of

_NONE: Mapping[str, int | None] = MappingProxyType({})


@attrs.frozen(kw_only=True)
class PoolStatistics:
    limit: int | None
    in_use: int
    queued: int
    holders: tuple[str, ...]
    """Session ids. A `permit()` outside any session is named after its task."""


@attrs.frozen(kw_only=True)
class CapacityStatistics:
    total: int | None
    in_use: int
    queued: int
    paused: frozenset[str]
    pools: Mapping[str | None, PoolStatistics]
    """Those in use, by model, by `provider/*`, or under None for subagents with no model."""


class Capacity:
    """How many subagents may work at once. One can serve several trees.

    One pool applies to a model: its own entry, else its provider's, else `default` for each model.
    `total` applies on top. `None` is unlimited.
    """

    def __init__(
        self,
        *,
        total: int | None = None,
        default: int | None = 5,
        providers: Mapping[str, int | None] = _NONE,
        models: Mapping[str, int | None] = _NONE,
    ) -> None:
        self._queue = PermitQueue(Sizes(total, default, providers, models))
        self._pauses: dict[str, _Pause] = {}
        self._tasks: set[Task] = set()
        """Those inside `permit()`."""

    def limit_for(self, model: str | None) -> int | None:
        """The limit of the pool that applies, leaving `total` aside."""
        _check_model(model)
        return self._queue.sizes.pool_for(model)[1]

    @enable_ki_protection
    def resize(
        self,
        *,
        total: int | EllipsisType | None = ...,
        default: int | EllipsisType | None = ...,
        providers: Mapping[str, int | None] | EllipsisType = ...,
        models: Mapping[str, int | None] | EllipsisType = ...,
    ) -> None:
        """Replace the settings that are given. Lowering one stops nobody."""
        given: dict[str, Any] = {
            "total": total,
            "default": default,
            "providers": providers,
            "models": models,
        }
        changes = {name: value for name, value in given.items() if value is not ...}
        self._queue.resize(attrs.evolve(self._queue.sizes, **changes))

    def statistics(self) -> CapacityStatistics:
        queue = self._queue
        pools = {
            name: PoolStatistics(
                limit=pool.limit,
                in_use=len(pool.holders),
                queued=len(pool.line.tickets),
                holders=tuple(ticket.holder for ticket in pool.holders),
            )
            for name, pool in queue.pools.items()
        }
        return CapacityStatistics(
            total=queue.sizes.total,
            in_use=queue.in_use,
            queued=sum(pool.queued for pool in pools.values()),
            paused=frozenset(queue.paused),
            pools=MappingProxyType(pools),
        )

    @enable_ki_protection
    def cancel_waiters(self, model: str | None = None) -> None:
        """Fail those queued for this model, or for any, with `WaiterCancelledError`."""
        _check_model(model)
        tickets = [ticket for ticket in self._queue.waiters() if model in (None, ticket.model)]
        for ticket in tickets:  # all first, or one could be served as another is stopped
            self._queue.drop(ticket)
        for ticket in tickets:
            ticket.owner.evict()

    @enable_ki_protection
    def pause(self, provider: str, seconds: float) -> None:
        """Hand out no permit for this provider's models for a while. It never shortens a pause."""
        check_provider("provider", provider)
        check_seconds("seconds", seconds)
        until = trio.current_time() + seconds
        if provider not in self._pauses:
            self._pauses[provider] = _Pause(until)
            self._queue.set_paused(provider, True)
            # A system task, because a capacity belongs to no tree and so has no nursery.
            trio.lowlevel.spawn_system_task(self._sit_out, provider)
        self._pauses[provider].until = max(self._pauses[provider].until, until)

    async def _sit_out(self, provider: str) -> None:
        pause = self._pauses[provider]
        try:
            while trio.current_time() < pause.until:  # noqa: ASYNC110 (it may be extended)
                await trio.sleep_until(pause.until)
        finally:
            del self._pauses[provider]
            self._queue.set_paused(provider, False)
            pause.over.set()

    async def unpaused(self, model: str) -> None:
        """Return once the model's provider is not paused. The caller keeps its permit."""
        check_text("model", model)
        await trio.lowlevel.checkpoint()
        while pause := self._pauses.get(provider_of(model)):
            await pause.over.wait()

    def permit(self, model: str | None) -> AbstractAsyncContextManager[None]:
        """Hold a permit for the block. If the wait for it is cancelled, nothing is held."""
        _check_model(model)
        return self._permit(model)

    @protected_asynccontextmanager
    async def _permit(self, model: str | None) -> AsyncIterator[None]:
        await trio.lowlevel.checkpoint_if_cancelled()
        task, run, queue = trio.lowlevel.current_task(), calling_run(), self._queue
        wait = Wait(run)
        ours = [each for each in wait.runs if each.ticket and each.ticket.queue is queue]
        if task in self._tasks or any(not each.waits for each in ours):
            raise DeadlockError(
                "This code already holds a permit of that Capacity, and could wait for itself. "
                "Use a second Capacity for requests."
            )
        # The session is waiting. Keep it so, or it could take back the permit that this needs.
        async with wait if ours else nullcontext():
            borrower = _Borrower()
            ticket = queue.issue(model, task.name if run is None else run.account.id, borrower)
            self._tasks.add(task)
            try:
                queue.request(ticket)
                if ticket.queued:
                    await borrower.lot.park()
                else:
                    await trio.lowlevel.cancel_shielded_checkpoint()
                if borrower.evicted:
                    raise WaiterCancelledError("The wait for a permit was cancelled.")
                yield
            finally:
                self._tasks.remove(task)
                queue.drop(ticket)


@attrs.define
class _Pause:
    until: float
    over: trio.Event = attrs.Factory(trio.Event)


@attrs.define
class _Borrower:
    lot: ParkingLot = attrs.Factory(ParkingLot)
    evicted: bool = False

    def wake(self) -> None:
        self.lot.unpark_all()

    def evict(self) -> None:
        self.evicted = True
        self.wake()


def _check_model(model: str | None) -> None:
    if model is not None:
        check_text("model", model)
