"""The events that describe a run. Building one changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from nursery_guard import events
from nursery_guard._accounting.errors import SpawnRefusedError
from nursery_guard._accounting.permits import Ticket
from nursery_guard._util.text import describe

if TYPE_CHECKING:
    from nursery_guard._core.run import Run

Permit = Literal["queued", "held", "free"]


def opened(run: Run) -> events.Opened:
    budget = run.own_budget
    return events.Opened(
        session_id=run.id,
        limits=run.tree.ledger.limits,
        budget_usd=None if budget is None else budget.usd,
        budget_tokens=None if budget is None else budget.tokens,
    )


def admitted(run: Run, parent: Run) -> events.Admitted:
    ledger, account, budget = run.tree.ledger, run.home.account, run.own_budget
    return events.Admitted(
        session_id=run.id,
        run=run.number,
        parent_id=parent.id,
        parent_run=parent.number,
        name=run.name,
        model=run.model,
        depth=account.depth,
        is_monitor=account.is_monitor,
        running=parent.home.account.running,
        live=ledger.live,
        started=ledger.started,
        monitors=ledger.monitors,
        budget_usd=None if budget is None else budget.usd,
        budget_tokens=None if budget is None else budget.tokens,
    )


def refused(run: Run, name: str, refusal: SpawnRefusedError) -> events.Refused:
    return events.Refused(
        session_id=run.id,
        run=run.number,
        name=name,
        gate=refusal.gate,
        count=refusal._count,
        limit=refusal.limit,
        retryable=refusal.retryable,
        message=refusal.message,
    )


def state_changed(run: Run, previous: events.State) -> events.StateChanged:
    woken_by, woken_by_run = run.woken_by or (None, None)
    return events.StateChanged(
        session_id=run.id,
        run=run.number,
        previous=previous,
        state=run.state,
        woken_by=woken_by,
        woken_by_run=woken_by_run,
    )


def permit_of(ticket: Ticket | None) -> Permit:
    if ticket is None or ticket.pool is None:
        return "free"
    return "queued" if ticket.queued else "held"


def permit_changed(run: Run) -> events.PermitChanged:
    assert run.tree.capacity is not None
    sizes, ticket = run.tree.capacity._queue.sizes, run.ticket
    pool, limit = sizes.pool_for(run.model)
    return events.PermitChanged(
        session_id=run.id,
        run=run.number,
        permit=permit_of(ticket),
        pool=pool,
        limit=limit,
        total=sizes.total,
        taken_from=None if ticket is None else ticket.taken_from,
    )


def ended(run: Run) -> events.Ended:
    ledger = run.tree.ledger
    return events.Ended(
        session_id=run.id,
        run=run.number,
        state=run.state,
        error=_described(run.error),
        live=ledger.live,
        started=ledger.started,
        monitors=ledger.monitors,
    )


def closed(run: Run, error: BaseException | None) -> events.Closed:
    return events.Closed(session_id=run.id, state=run.state, error=_described(error))


def _described(error: BaseException | None) -> str | None:
    return None if error is None else describe(error)
