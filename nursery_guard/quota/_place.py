"""A request's whole way: through the budgets, through the gate, and back after a 429."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Literal

import trio

from nursery_guard import BudgetExhaustedError, Session, SessionLocal, Usage
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.models import provider_of
from nursery_guard.events import LeaseChanged, Refused
from nursery_guard.quota._estimates import Estimate
from nursery_guard.quota._gate import Gate, LeaseTicket, paced_as
from nursery_guard.quota._pools import gate_of
from nursery_guard.quota._rate import Rate

if TYPE_CHECKING:
    from nursery_guard.quota._quota import Quota

MOST_REFUSALS = 32
"""Ends a request that is always refused, while the provider accepts others."""

_orders = itertools.count()
_event_numbers = SessionLocal[Iterator[int]]("lease numbers", factory=lambda _: itertools.count(1))


@protected
class PlaceInLine:
    """A place in line for one reply of one model, which is kept over all the attempts.

    A model that has no rate in the quota is bound by the tree's `Capacity`, unless `pools` is off.
    """

    def __init__(
        self, session: Session, model: str, quota: "Quota | None", *, pools: bool = True
    ) -> None:
        if quota is not None:
            quota._check_usable()
        self._session = session
        self._model = model
        # Always taken in this order, so that no two requests can wait for each other.
        self._gates: list[Gate] = [] if quota is None else [quota._gate]
        if quota is None or (pools and session.capacity and not quota._gate.rate_for(model)):
            self._gates.insert(0, gate_of(session.capacity))
        self._pace = self._gates[-1].pace_of(paced_as(model))
        self._order = next(_orders)
        self._first_round = self._pace.round
        self._refusals = 0
        self._tickets: list[LeaseTicket] = []

    @protected_asynccontextmanager
    async def request(
        self,
        *,
        input_tokens: int = 0,
        input_usd: float = 0,
        max_output: int | None = None,
        overdraw: bool = False,
    ) -> AsyncIterator[None]:
        """Sit out any pause without the permit, and then hold a lease for one attempt."""
        while (until := self._paused_until()) > trio.current_time():
            async with self._session.waiting():
                await trio.sleep_until(until)
        estimate = Estimate(
            self._gates[-1].costs[self._model],
            input_usd=input_usd,
            input_tokens=input_tokens,
            tokens=None if max_output is None else input_tokens + max_output,
        )
        async with self._lease(estimate, overdraw):
            yield

    def request_costing(
        self, usd: float | None, tokens: int | None
    ) -> AbstractAsyncContextManager[None]:
        """Hold a lease for one attempt, with the caller's own estimates where there are any."""
        estimate = Estimate(self._gates[-1].costs[self._model], usd=usd, tokens=tokens)
        return self._lease(estimate, overdraw=False)

    def rate_limited(self, retry_after: float | None) -> bool:
        """Report a 429, from inside the block. Returns whether to ask again."""
        self._refusals += 1
        ticket, now = self._tickets[-1], trio.current_time()
        seconds = self._pace.refuse(ticket, self._first_round, retry_after, now)
        if seconds is None or self._refusals >= MOST_REFUSALS:
            return False
        if seconds > 0:
            capacity, provider = self._session.capacity, provider_of(self._model)
            if capacity is not None and provider:
                capacity.pause(provider, seconds)
            self._gates[-1].pause(paced_as(self._model), seconds)
        return True

    def _paused_until(self) -> float:
        capacity, provider = self._session.capacity, provider_of(self._model)
        if capacity is not None and provider:
            until = capacity.paused_until(provider)
            if until > max(trio.current_time(), self._pace.paused_until):
                self._pace.pause(until)
        return self._pace.paused_until

    @protected_asynccontextmanager
    async def _lease(self, estimate: Estimate, overdraw: bool) -> AsyncIterator[None]:
        session = self._session
        async with session.expense(estimate=estimate.to_hold, overdraw=overdraw) as expense:
            tickets = self._tickets = [
                self._ticket(gate, estimate, lambda: expense.charged) for gate in self._gates
            ]
            report = _Report(self._gates[0], tickets[0])
            answered = False
            try:
                for gate, ticket in zip(self._gates, tickets, strict=True):
                    await _pass(gate, ticket, report)
                report.emit("held")
                yield
                answered = True
                estimate.learn(expense.charged)
            finally:
                for gate, ticket in zip(self._gates, tickets, strict=True):
                    gate.leave(ticket, answered)
                report.emit("free")

    def _ticket(self, gate: Gate, estimate: Estimate, charged: Callable[[], Usage]) -> LeaseTicket:
        return LeaseTicket(
            session=self._session,
            model=self._model,
            line=gate.line_for(self._model),
            order=self._order,
            pace=gate.pace_of(paced_as(self._model)),
            estimate=estimate,
            charged=charged,
        )


async def _pass(gate: Gate, ticket: LeaseTicket, report: "_Report") -> None:
    gate.join(ticket)
    if ticket.queued:
        report.emit("queued")
        with ticket.session.throttled("rate"):
            await gate.wait(ticket)
    if isinstance(ticket.error, BudgetExhaustedError):
        report.refused(ticket.error)
    if ticket.error is not None:
        raise ticket.error


class _Report:
    """Tells the tree's observers of one attempt."""

    def __init__(self, gate: Gate, ticket: LeaseTicket) -> None:
        self._gate = gate
        self._ticket = ticket
        self._last: str | None = None
        self._number = 0

    def refused(self, error: BudgetExhaustedError) -> None:
        session = self._ticket.session
        session.emit(
            Refused(
                session_id=session.id,
                run=session.run,
                name="a request",
                gate=error.gate,
                count=error.used,
                limit=error.limit,
                retryable=error.retryable,
                message=error.message,
            )
        )

    def emit(self, lease: Literal["queued", "held", "free"]) -> None:
        ticket, session = self._ticket, self._ticket.session
        never_began = lease == "free" and self._last is None
        if not session.observed or lease == self._last or never_began:
            return
        self._last = lease
        self._number = self._number or next(_event_numbers.get(session))
        name, rate = self._gate.rate_for(ticket.model) or (None, Rate())
        session.emit(
            LeaseChanged(
                session_id=session.id,
                run=session.run,
                lease=lease,
                number=self._number,
                model=ticket.model,
                rate=name,
                concurrent=rate.concurrent,
                requests_per_minute=rate.requests_per_minute,
                tokens_per_minute=rate.tokens_per_minute,
                tokens=ticket.estimate.to_meter() if lease == "queued" else ticket.tokens,
                taken_from=ticket.taken_from if lease == "held" else None,
            )
        )
