"""How a tree in another thread or process uses the journal and the quotas around it.

Both stay at home, and each request reaches them through the portal. So a stored reply is still used
once in a run, and a quota needs no store. Home may itself be far, and then passes the call on.
"""

import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, cast

import attrs
import trio

from nursery_guard import Session, SessionLocal, Usage
from nursery_guard._metering.journal.recording import Journal, JournaledRequest, position_of
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.settings import FarMeter, Meter, meter_of
from nursery_guard._policy.quota import CapRoom, Estimate, QueuedRequest
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager

if TYPE_CHECKING:
    from nursery_guard.portals import Portal


def journal_of(meter: Meter) -> Journal | None:
    if meter._journal is None and meter._far.journal is not None:
        return cast(Journal, _FarJournal(_way_home(meter._far)))
    return meter._journal


def queue_for(
    meter: Meter, session: Session, model: str, alias: str, *, pools: bool = True
) -> QueuedRequest:
    """A place in line at every quota of the meter, here or at home."""
    gates = [quota._gate for quota in meter._quotas.values()]
    if not meter._far.quotas:
        return QueuedRequest(session, model, gates, alias=alias, pools=pools)
    request = _FarQueuedRequest(session, model, gates, alias=alias, pools=pools)
    request.home, request.names = _way_home(meter._far), (model, alias)
    return request


def _way_home(far: FarMeter) -> "Portal":
    if far.portal is None:  # home may be blocked until this thread ends
        raise MeterError(
            "This request was not sent, because its tree's thread has no way to the journal or "
            "the quota around it. Start that code with in_thread from nursery_guard.portals."
        )
    return far.portal


@attrs.frozen
class _FarJournal:
    """Has the methods of a `Journal`. As with those, a cancel does not stop them halfway."""

    _home: "Portal"

    def __getattr__(self, method: str) -> Callable[..., Any]:
        @protected
        async def call(request: JournaledRequest, *args: object) -> object:
            with trio.CancelScope(shield=True):
                return await self._home.call(_use_journal, method, request, *args)
            raise AssertionError("a shielded call was cancelled")

        return call


@protected
class _FarQueuedRequest(QueuedRequest):
    home: "Portal"
    names: tuple[str, str]
    """Of its model, either of which a rate at home may go by."""
    _pause = 0.0

    @protected_asynccontextmanager
    async def lease(self, estimate: Estimate, charged: Callable[[], Usage]) -> AsyncIterator[None]:
        async with super().lease(estimate, charged), AsyncExitStack() as stack:
            usd, costs = estimate.to_hold().usd, attrs.evolve(estimate.costs)
            fixed = attrs.evolve(estimate, costs=costs, usd=usd, hold=None)
            with self._session.throttled("rate"):
                leasing = self.home.enter(_lease, *self.names, fixed)
                key, rooms = await stack.enter_async_context(leasing)
            self.rooms += rooms
            self._pause = 0
            try:
                yield
            finally:
                with trio.CancelScope(shield=True):
                    await self.home.call(_settle, key, charged(), self._pause)

    def pause(self, seconds: float) -> None:
        super().pause(seconds)
        self._pause = seconds


# What runs at home


@attrs.define
class _OpenLease:
    request: QueuedRequest
    charged: Usage = attrs.Factory(Usage)


_open_leases = SessionLocal[dict[str, _OpenLease]]("far leases", factory=lambda session: {})


@protected
async def _use_journal(
    session: Session, method: str, request: JournaledRequest, *args: object
) -> object:
    meter = meter_of(session)
    sample = request.sample if request.sample.name else meter._sample
    position = f"{position_of(session)}/{request.position}"
    use = getattr(journal_of(meter), method)
    return await use(attrs.evolve(request, sample=sample, position=position), *args)


@protected_asynccontextmanager
async def _lease(
    session: Session, model: str, alias: str, estimate: Estimate
) -> AsyncIterator[tuple[str, list[CapRoom]]]:
    """The far tree holds the budgets itself, and has a capacity of its own."""
    lease = _OpenLease(queue_for(meter_of(session), session, model, alias, pools=False))
    key, leases = uuid.uuid4().hex, _open_leases.get(session)
    async with lease.request.lease(estimate, lambda: lease.charged):
        leases[key] = lease
        try:
            yield key, lease.request.rooms
        finally:
            del leases[key]


@protected
def _settle(session: Session, key: str, charged: Usage, pause: float) -> None:
    lease = _open_leases.get(session)[key]
    lease.charged = charged
    if pause:
        lease.request.pause(pause)
