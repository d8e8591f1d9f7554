"""A request's whole way: through the budgets, through the gate, and back after a 429."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal

import trio

from nursery_guard import (
    BudgetExhaustedError,
    Capacity,
    Expense,
    Savings,
    Session,
    SessionLocal,
    Usage,
)
from nursery_guard._policy.quota.estimates import Estimate
from nursery_guard._policy.quota.gate import Gate, LeaseTicket, paced_as
from nursery_guard._policy.quota.learned import LearnedLimits
from nursery_guard._policy.quota.pools import gate_of
from nursery_guard._policy.quota.quota_gate import CapRoom, QuotaGate
from nursery_guard._policy.quota.rate import Rate
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard.events import LeaseChanged, Paused, Refused

MOST_REFUSALS = 32
"""Ends a request that is always refused, while the provider accepts others."""

_UNLISTED = "\0"
"""A model for which no capacity has an entry."""

_orders = itertools.count()
_event_numbers = SessionLocal[Iterator[int]]("lease numbers", factory=lambda _: itertools.count(1))


@protected
class QueuedRequest:
    """A request for one reply of one model. It keeps its place in line over all its attempts.

    Its last gate keeps its provider's pause and pace. That is the outermost quota's gate, or else
    the one gate that all requests with no quota share.

    Args:
        session: Who asks and pays.
        model: The name that rates and pools go by.
        quotas: The gates of the quotas over it, innermost first.
        alias: Another name of the model, which is used instead if a rate or a pool names it.
        pools: Whether the tree's `Capacity` binds a model that has no rate in any quota.
    """

    def __init__(
        self,
        session: Session,
        model: str,
        quotas: Sequence[QuotaGate] = (),
        *,
        alias: str | None = None,
        pools: bool = True,
    ) -> None:
        for quota in quotas:
            quota.check_usable()
        self._session, self._capacity = session, session.capacity
        if alias not in (None, model) and _has_own_limit(alias, self._capacity, quotas):
            model = alias
        self._model, self._provider = model, paced_as(model)
        self._quotas = quotas
        rates = [rate[1] for rate in (quota.rate_for(model) for quota in quotas) if rate]
        self._learns = not any(rate.requests_per_minute or rate.tokens_per_minute for rate in rates)

        # Always taken in this order, so that no two requests can wait for each other.
        self._gates: list[Gate] = [*quotas] or [gate_of(None)]
        if pools and self._capacity is not None and not rates:
            self._gates.insert(0, gate_of(self._capacity))
        self._pace = self._gates[-1].pace_of(self._provider)
        self._order = next(_orders)
        self._first_round = self._pace.round
        self._refusals = 0
        self._last_ticket: LeaseTicket
        self._expense: Expense
        self.rooms: list[CapRoom] = []
        """What the latest attempt may spend under each quota that has a cap."""

    def attempt(
        self,
        hold: Callable[[], Usage] | None = None,
        *,
        keep: Callable[[], Usage] = Usage,
        input_tokens: int = 0,
        max_output: int | None = None,
        savings: Savings | None = None,
        overdraw: bool = False,
    ) -> AbstractAsyncContextManager[None]:
        """Sit out any pause without the permit, and then hold a lease for one attempt.

        Args:
            hold: Gives the most that the attempt can cost. It is called again during a wait.
            keep: Gives what the attempt must leave in the budgets besides, for its `savings`.
            input_tokens: What a rate counts it as, with `max_output` or else a usual reply.
            max_output: Its cap, if it has one.
            savings: For `Session.expense`.
            overdraw: Likewise.
        """
        estimate = Estimate(
            self._gates[-1].costs[self._model],
            input_tokens=input_tokens,
            tokens=None if max_output is None else input_tokens + max_output,
            hold=hold,
        )
        expense = self._session.expense(
            estimate=lambda: _sum(estimate.to_hold(), keep()), overdraw=overdraw, savings=savings
        )
        return self._pay_and_lease(estimate, expense, sits_out_pauses=True)

    def attempt_costing(
        self, usd: float | None, tokens: int | None
    ) -> AbstractAsyncContextManager[None]:
        """Hold a lease for one attempt, with the caller's own estimates where there are any."""
        estimate = Estimate(self._gates[-1].costs[self._model], usd=usd, tokens=tokens)
        return self._pay_and_lease(estimate, self._session.expense(estimate=estimate.to_hold))

    # For use inside an attempt's block

    def has_room(self, cost: Usage, kept: Usage) -> bool:
        """Whether the budgets and the caps can pay `cost`, and the budgets still keep `kept`."""
        under_caps = all(room.fits(cost.usd) for room in self.rooms)
        return under_caps and self._expense.has_room(_sum(cost, kept))

    def require(self, cost: Usage, kept: Usage) -> None:
        """Raise `BudgetExhaustedError` where `has_room` would say no."""
        for room in self.rooms:
            if not room.fits(cost.usd):
                raise _reported(self._session, room.refusal(self._session, cost.usd))
        self._expense.require(_sum(cost, kept))

    def learn_limits(self, headers: Mapping[str, str]) -> None:
        """Take in the headers of a reply. A configured rate wins over what they say."""
        ticket = self._last_ticket
        assert ticket.sending is not None
        if self._learns and ticket.learned.learn(ticket.sending, headers, trio.current_time()):
            self._gates[-1].serve()

    def rate_limited(self, retry_after: float | None) -> bool:
        """Report a 429. Returns whether to ask again."""
        self._refusals += 1
        ticket, now = self._last_ticket, trio.current_time()
        ticket.learned.smooth()
        seconds = self._pace.refuse(ticket, self._first_round, retry_after, now)
        if seconds is None or self._refusals >= MOST_REFUSALS:
            return False
        if seconds > 0:
            self.pause(seconds)
            asked = f"asked for a wait of {retry_after:g} s" if retry_after else "gave no delay"
            self._report_pause(seconds, f"it refused a request with a 429, and {asked}")
        return True

    def pause(self, seconds: float) -> None:
        """Pause its provider for all who share its tree's capacity, or any of its quotas."""
        capacity, provider = self._capacity, self._provider
        if capacity is not None and "/" not in provider:
            capacity.pause(provider, seconds)  # so that no subagent takes a permit to wait in
        for gate in self._quotas or self._gates[-1:]:
            gate.pause(provider, seconds)

    def _report_pause(self, seconds: float, reason: str | None) -> None:
        session = self._session
        if session.observed:
            event = Paused(
                session_id=session.id,
                run=session.run,
                provider=self._provider,
                seconds=seconds,
                reason=reason,
            )
            session.emit(event)

    def _paused_until(self) -> float:
        capacity, provider = self._capacity, self._provider
        until = self._gates[-1].paused_until(provider)
        return until if capacity is None else max(until, capacity.paused_until(provider))

    @protected_asynccontextmanager
    async def _pay_and_lease(
        self,
        estimate: Estimate,
        expense: AbstractAsyncContextManager[Expense],
        sits_out_pauses: bool = False,
    ) -> AsyncIterator[None]:
        while sits_out_pauses and (until := self._paused_until()) > trio.current_time():
            self._report_pause(until - trio.current_time(), None)
            async with self._session.waiting():
                await trio.sleep_until(until)
        async with expense as opened, self.lease(estimate, lambda: opened.charged):
            self._expense = opened
            yield

    @protected_asynccontextmanager
    async def lease(self, estimate: Estimate, charged: Callable[[], Usage]) -> AsyncIterator[None]:
        """Hold a lease at each gate, which is settled by what `charged` gives at the end."""
        leases = {gate: self._ticket(gate, estimate, charged) for gate in self._gates}
        first, self._last_ticket = self._gates[0], leases[self._gates[-1]]
        report = _Report(first, leases[first], self._quotas)
        answered = False
        try:
            for gate, ticket in leases.items():
                await _pass(gate, ticket, report)
            self.rooms = [
                gate.room_of(leases[gate]) for gate in self._quotas if gate.usd is not None
            ]
            report.emit("held")
            yield
            answered = True
            estimate.learn(charged())
        finally:
            for gate, ticket in leases.items():
                gate.leave(ticket, answered)
            report.emit("free")

    def _ticket(self, gate: Gate, estimate: Estimate, charged: Callable[[], Usage]) -> LeaseTicket:
        is_paced_here = gate is self._gates[-1] and self._learns
        return LeaseTicket(
            session=self._session,
            model=self._model,
            line=gate.line_for(self._model),
            order=self._order,
            pace=gate.pace_of(self._provider),
            learned=gate.learned[self._model] if is_paced_here else LearnedLimits(),
            estimate=estimate,
            charged=charged,
        )


def _has_own_limit(model: str, capacity: Capacity | None, quotas: Sequence[QuotaGate]) -> bool:
    has_pool = capacity is not None and capacity.limit_for(model) != capacity.limit_for(_UNLISTED)
    return has_pool or any(quota.rate_for(model) for quota in quotas)


def _sum(first: Usage, second: Usage) -> Usage:
    return Usage(first.usd + second.usd, first.tokens + second.tokens)


def _reported(session: Session, error: BudgetExhaustedError) -> BudgetExhaustedError:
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
    return error


async def _pass(gate: Gate, ticket: LeaseTicket, report: "_Report") -> None:
    gate.join(ticket)
    if ticket.queued:
        report.emit("queued")
        with ticket.session.throttled("rate"):
            await gate.wait(ticket)
    if isinstance(ticket.error, BudgetExhaustedError):
        raise _reported(ticket.session, ticket.error)
    if ticket.error is not None:
        raise ticket.error


class _Report:
    """Tells the tree's observers of one attempt."""

    def __init__(self, gate: Gate, ticket: LeaseTicket, quotas: Sequence[QuotaGate]) -> None:
        self._gate = gate
        self._quotas = quotas
        self._ticket = ticket
        self._last: str | None = None
        self._number = 0

    def emit(self, lease: Literal["queued", "held", "free"]) -> None:
        ticket, session = self._ticket, self._ticket.session
        never_began = lease == "free" and self._last is None
        if not session.observed or lease == self._last or never_began:
            return
        self._last = lease
        self._number = self._number or next(_event_numbers.get(session))
        name, rate = self._gate.rate_for(ticket.model) or (None, Rate())
        capped = (quota for quota in self._quotas if quota.usd is not None)
        nearest = min(capped, key=lambda quota: (quota.usd or 0) - quota.spent, default=None)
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
                quota=None if nearest is None else nearest.name,
                quota_usd=None if nearest is None else nearest.usd,
                quota_spent=None if nearest is None else nearest.spent,
            )
        )
