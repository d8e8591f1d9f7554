"""Charges and reservations of one run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from trio.lowlevel import enable_ki_protection

from nursery_guard._accounting.budget import Amount, Hold
from nursery_guard._accounting.errors import BudgetExhaustedError
from nursery_guard._core.run import Run
from nursery_guard.events import Charged

# The reservations around the calling code, innermost first. Tasks started inside inherit them.
_holds: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())


@enable_ki_protection
def charge(run: Run, amount: Amount, model: str | None) -> None:
    tree, budget = run.tree, run.tree.ledger.budget
    run.account.charge(amount)
    stoppers = [] if budget is None else budget._charge(amount, _holds.get())
    if tree.observers and tree.root.tasks:
        usage = amount.usage()
        tree.emit(
            Charged(
                session_id=run.account.id,
                run=run.number,
                model=model,
                usd=usage.usd,
                tokens=usage.tokens,
            )
        )
    for stop in stoppers:
        stop()


@contextmanager
@enable_ki_protection
def reserve(run: Run, estimate: Amount) -> Iterator[None]:
    budget = run.tree.ledger.budget
    if budget is None:
        yield
        return
    try:
        hold = budget._reserve(run.account.id, estimate)
    except BudgetExhaustedError as refusal:
        run.refused("a reservation", refusal)
        raise
    token = _holds.set((hold, *_holds.get()))
    try:
        yield
    finally:
        budget._draw(hold, estimate)
        _holds.reset(token)
