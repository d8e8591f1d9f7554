"""The public face of the permit queue, and the part of it that needs a clock."""

import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from types import EllipsisType, MappingProxyType
from typing import Any

import attrs
import trio
from trio.lowlevel import ParkingLot, Task

from nursery_guard._core.accounting.errors import DeadlockError, WaiterCancelledError
from nursery_guard._core.accounting.permits import PermitQueue, Sizes, check_provider
from nursery_guard._core.failures import call_safely
from nursery_guard._core.run import calling_run
from nursery_guard._core.spending import check_outside_expense
from nursery_guard._core.waits import Wait
from nursery_guard._util.checks import check_callable, check_seconds, check_text
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.models import provider_of
from nursery_guard._util.threads import ThreadOwner

_NONE: Mapping[str, int | None] = MappingProxyType({})


@attrs.frozen(kw_only=True)
class PoolStatistics:
    """A snapshot of one pool of a `Capacity`."""

    limit: int | None
    """The most permits that the pool hands out, or None for no limit."""
    in_use: int
    """The permits that are held."""
    queued: int
    """How many are waiting for one."""
    holders: tuple[str, ...]
    """Session ids. A `permit()` outside any session is named after its task."""


@attrs.frozen(kw_only=True)
class CapacityStatistics:
    """A snapshot of a `Capacity`, from its `statistics`."""

    total: int | None
    """The limit on all pools together, or None."""
    in_use: int
    """The permits that are held, in all pools."""
    queued: int
    """How many are waiting for one, in all pools."""
    paused: frozenset[str]
    """The providers that are paused."""
    pools: Mapping[str | None, PoolStatistics]
    """The pools in use, by the names that `Capacity.pool_for` gives."""


@protected
class Capacity:
    """How many subagents may work at once. Those that may not yet are `queued` for a permit.

    One pool applies to a model: its own entry, else its provider's, else a pool of its own of size
    `default`. Service is in the order of the start calls, skipping those whose pool is full or
    paused. A session that waits holds no permit, so a capacity cannot deadlock a tree.

    One capacity can serve several trees of one trio thread. While that thread is using it, any
    change or wait from another thread raises `RuntimeError`.

    Args:
        total: The limit on all pools together, which also covers subagents with no model.
        default: The limit for each model that has no entry. Every limit may be None, for none.
        providers: Limits by the text before a model's first slash. All of a provider's models
            share its pool.
        models: Limits by a model's whole name.

    Example:
        ```python
        Capacity(total=12, providers={"acme": 8}, models={"local/big": 1})
        ```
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
        self._unfinished_pauses: dict[str, float] = {}
        """Those that outlasted their trio run, each with its end by `time.monotonic`."""
        self._tasks: set[Task] = set()
        """Those inside `permit()`."""
        self._on_resize: list[Callable[[], object]] = []
        self._owner = ThreadOwner("Capacity")

    @property
    def total(self) -> int | None:
        """The limit on all pools together, or None."""
        return self._queue.sizes.total

    def pool_for(self, model: str | None) -> str | None:
        """Return the name of the model's pool: the model itself, `provider/*`, or None for none."""
        _check_model(model)
        return self._queue.sizes.pool_for(model)[0]

    def limit_for(self, model: str | None) -> int | None:
        """Return the limit of the model's pool, leaving `total` aside."""
        _check_model(model)
        return self._queue.sizes.pool_for(model)[1]

    def resize(
        self,
        *,
        total: int | EllipsisType | None = ...,
        default: int | EllipsisType | None = ...,
        providers: Mapping[str, int | None] | EllipsisType = ...,
        models: Mapping[str, int | None] | EllipsisType = ...,
    ) -> None:
        """Replace the settings that are given. Lowering one stops nobody who holds a permit."""
        self._owner.check()
        given: dict[str, Any] = {
            "total": total,
            "default": default,
            "providers": providers,
            "models": models,
        }
        changes = {name: value for name, value in given.items() if value is not ...}
        self._queue.resize(attrs.evolve(self._queue.sizes, **changes))
        for fn in tuple(self._on_resize):
            call_safely(fn)

    def on_resize(self, fn: Callable[[], object]) -> None:
        """Call `fn()` after each `resize`, for as long as this capacity lives.

        This is for other queues that follow the same limits. An exception is logged.
        """
        check_callable("fn", fn)
        self._owner.check()
        self._on_resize.append(fn)

    def statistics(self) -> CapacityStatistics:
        """Take a snapshot of who holds permits, and how many wait."""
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

    def cancel_waiters(self, model: str | None = None) -> None:
        """Fail those queued for this model, or for any, with `WaiterCancelledError`."""
        _check_model(model)
        self._owner.check()
        tickets = [ticket for ticket in self._queue.waiters() if model in (None, ticket.model)]
        for ticket in tickets:  # all first, or one could be served as another is stopped
            self._queue.drop(ticket)
        for ticket in tickets:
            ticket.owner.evict()

    def pause(self, provider: str, seconds: float) -> None:
        """Hand out no permit for this provider's models for a while, as after a 429.

        This holds up the provider's model requests too. If the trio run ends first, the rest of
        the pause applies to the next tree that is opened with this capacity.

        Args:
            provider: The text before a model's first slash.
            seconds: From now. A longer pause that is under way is not shortened.
        """
        check_provider("provider", provider)
        check_seconds("seconds", seconds)
        self._owner.check()
        until = trio.current_time() + seconds
        if provider not in self._pauses:
            self._owner.claim()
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
            self._unfinished_pauses[provider] = time.monotonic() + pause.until - trio.current_time()
            del self._pauses[provider]
            self._queue.set_paused(provider, False)
            pause.over.set()
            self._owner.release()

    def _resume_pauses(self) -> None:
        while self._unfinished_pauses:
            provider, until = self._unfinished_pauses.popitem()
            seconds = until - time.monotonic()
            if seconds > 0:
                self.pause(provider, seconds)

    def paused_until(self, provider: str) -> float:
        """Return when the provider's pause ends, on trio's clock, or `-math.inf` if it has none."""
        pause = self._pauses.get(provider)
        return -math.inf if pause is None else pause.until

    async def unpaused(self, model: str) -> None:
        """Return once the model's provider is not paused. The caller keeps its permit.

        Cancelling this changes nothing.
        """
        check_text("model", model)
        self._owner.check()
        await trio.lowlevel.checkpoint()
        while pause := self._pauses.get(provider_of(model)):
            await pause.over.wait()

    def permit(self, model: str | None) -> AbstractAsyncContextManager[None]:
        """Hold a permit for an `async with` block. If the wait is cancelled, nothing is held.

        To bound model requests, use `nursery_guard.quota` instead.

        Raises:
            DeadlockError: The calling task or its session already holds a permit of this
                capacity, or is inside a request.
            WaiterCancelledError: `cancel_waiters` took it out of the queue.
        """
        _check_model(model)
        return self._permit(model)

    @protected_asynccontextmanager
    async def _permit(self, model: str | None) -> AsyncIterator[None]:
        self._owner.check()
        await trio.lowlevel.checkpoint_if_cancelled()
        check_outside_expense("wait for a permit")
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
            ticket = queue.issue(model, task.name if run is None else run.id, borrower)
            self._owner.claim()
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
                self._owner.release()


@attrs.define(eq=False, repr=False)
class _Pause:
    until: float
    over: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False, repr=False)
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
