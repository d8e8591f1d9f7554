"""Charges, reservations, expenses and savings of one run."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, closing
from contextvars import ContextVar

import trio
from trio.lowlevel import ParkingLot

from nursery_guard._core.accounting.budget import (
    NOTHING,
    Amount,
    Budget,
    Hold,
    Usage,
    check_fits,
    check_not_used_up,
    lack_of_room,
    rooms_of_holds,
)
from nursery_guard._core.accounting.errors import BudgetExhaustedError, DeadlockError
from nursery_guard._core.run import Run, calling_run
from nursery_guard._core.throttling import throttled
from nursery_guard._util.enclosure import Enclosure, Room, already_told
from nursery_guard._util.interrupts import (
    protected,
    protected_asynccontextmanager,
    protected_contextmanager,
)
from nursery_guard.events import Charged


class Expense:
    """One thing that is being paid for, such as a model request. `Session.expense` yields it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._payer = calling_run()
        self._is_open = True
        self._holds: list[Hold] = []
        self._far_rooms: tuple[Room, ...] = ()
        self._charged = NOTHING

    @property
    def charged(self) -> Usage:
        """What has been charged inside the block. It can still be read after the block."""
        return self._charged.usage()

    @property
    def rooms(self) -> tuple[Room, ...]:
        """What it may spend in each budget, as plain data for `RootSession.enclosure` to carry."""
        return *rooms_of_holds(self._run.budget_scopes, self._holds), *self._far_rooms

    def has_room(self, amount: Usage) -> bool:
        """Whether this much can be charged inside the block without passing any budget.

        The whole estimate has room, unless the expense was let in only because no other was open.
        Nothing above the estimate has. The budgets of an enclosing session count too.
        """
        if not self._far_rooms and all(hold.has_room(amount) for hold in self._holds):
            return True  # the usual case, for which no refusal need be worked out
        return self._lack_of_room(amount) is None

    def require(self, amount: Usage) -> None:
        """Refuse the expense, unless it `has_room` for this much.

        Raises:
            BudgetExhaustedError: It has not. The error names the budget that is short.
        """
        refusal = self._lack_of_room(amount)
        if refusal is not None:
            self._run.refused("a request", refusal)
            raise refusal

    def _lack_of_room(self, amount: Usage) -> BudgetExhaustedError | None:
        return lack_of_room(self.rooms, self._run.id, Amount.of(amount.usd, amount.tokens))


@protected
class Savings:
    """What a session keeps back in its budgets for a later expense. `Session.savings` yields it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._holds = [scope.budget._reserve(NOTHING) for scope in run.budget_scopes]

    def keep(self, amount: Usage) -> None:
        """Keep this much from now on, in place of what was kept before.

        This never waits and is never refused. So to raise the amount, call this inside an expense
        whose estimate included it.
        """
        _check_thread(self._run)
        kept = Amount.of(amount.usd, amount.tokens)
        for hold in self._holds:
            hold.budget._resize(hold, kept)


# Tasks that are started inside a block inherit these.
reservations: ContextVar[tuple[Hold, ...]] = ContextVar("reservations", default=())
_expense: ContextVar[Expense | None] = ContextVar("expense", default=None)


def _open_expense() -> Expense | None:
    """The expense around the calling code. A subagent that was started there is not inside it."""
    around = _expense.get()
    if around is not None and around._is_open and around._payer is calling_run():
        return around
    return None


def check_outside_expense(action: str) -> None:
    """Others may be queueing for this expense to settle, so it must not come to wait for them."""
    if _open_expense() is not None:
        raise DeadlockError(
            f"This code is inside a request, and so cannot {action}: others may be waiting for "
            "the request to end. Do it after the block."
        )


def _check_thread(run: Run) -> None:
    run.tree.check_thread()
    for scope in run.budget_scopes:  # once the run has ended, another thread may have the budget
        scope.budget._owner.check()


def is_covered_by(run: Run, budget: object) -> bool:
    """Whether the run's charges reach this budget already."""
    enclosure = run.tree.enclosure
    return any(scope.budget is budget for scope in run.budget_scopes) or (
        enclosure is not None and enclosure.includes(budget)
    )


def charge(run: Run, amount: Amount, model: str | None) -> None:
    _check_thread(run)
    run.record.account.own += amount
    told = already_told.get()
    if told:
        already_told.set(())  # or what an observer starts would inherit it
    pass_up(run, amount, model, told)


def pass_up(run: Run, amount: Amount, model: str | None, told: tuple[object, ...]) -> None:
    """Count a charge in the run's budgets, and in every session from the run upward.

    Each enclosing tree reports it as a charge of the session around the inner tree. An observer
    of several of these trees hears of it only from the innermost.
    """
    payers = [run]
    while (outer := payers[-1].root.charges_to) is not None:
        payers.append(outer)
    for payer in payers:
        payer.record.account.charge_subtree(amount)
    around = _open_expense()
    if around is not None:
        around._charged += amount
    nests = reservations.get(), () if around is None else around._holds
    stoppers: list[Callable[[], None]] = []
    for scope in run.budget_scopes:
        stoppers += scope.budget._charge(amount, *nests)

    for payer in payers:
        tree = payer.tree
        if tree.observers and payer.root.tasks:
            usage = amount.usage()
            event = Charged(
                session_id=payer.id,
                run=payer.number,
                model=model,
                usd=usage.usd,
                tokens=usage.tokens,
            )
            observers = tuple(tree.observers.values())
            tree.emit(event, told=told)
            told += observers
    for stop in stoppers:
        stop()
    if run.tree.enclosure is not None:
        run.tree.enclosure.charge(amount.usage().usd, amount.tokens, model, told)


@protected_contextmanager
def reserve(run: Run, estimate: Amount) -> Iterator[None]:
    _check_thread(run)
    enclosure = run.tree.enclosure
    with closing(ExitStack()) as holding:  # its own exit would read the body's exception
        try:
            check_fits(run.budget_scopes, run.id, estimate)
            if enclosure is not None:
                holding.enter_context(enclosure.reserve(estimate.usage().usd, estimate.tokens))
        except BudgetExhaustedError as refusal:
            run.refused("a reservation", refusal)
            raise
        holds = [scope.budget._reserve(estimate) for scope in run.budget_scopes]
        token = reservations.set((*holds, *reservations.get()))
        try:
            yield
        finally:
            for hold in holds:
                hold.budget._release(hold)
            reservations.reset(token)


@protected_contextmanager
def savings(run: Run) -> Iterator[Savings]:
    _check_thread(run)
    opened = Savings(run)
    try:
        yield opened
    finally:
        while opened._holds:
            hold = opened._holds.pop()
            hold.budget._release(hold)


@protected_asynccontextmanager
async def expense(
    run: Run, estimate: Callable[[], Amount], overdraw: bool, savings: Savings | None
) -> AsyncIterator[Expense]:
    _check_thread(run)
    await trio.lowlevel.checkpoint()
    check_outside_expense("begin a second request")
    # Everyone takes budgets in the same order, so no two expenses can wait for each other.
    budgets = sorted(
        (scope.budget for scope in run.budget_scopes), key=lambda budget: -budget._number
    )
    own = (*reservations.get(), *(() if savings is None else savings._holds))
    opened = Expense(run)
    token = _expense.set(opened)
    enclosure = run.tree.enclosure
    try:
        for budget in budgets:
            opened._holds.append(await _hold(run, budget, estimate, own))
        try:
            check_not_used_up(run.budget_scopes, run.id, hard_only=overdraw)
        except BudgetExhaustedError as refusal:
            run.refused("a request", refusal)
            raise
        if enclosure is None:
            yield opened
        else:
            async with _far_hold(run, enclosure, estimate().usage(), overdraw) as opened._far_rooms:
                yield opened
    finally:
        opened._is_open = False
        for hold in opened._holds:
            hold.budget._release(hold)
        _expense.reset(token)


@protected_asynccontextmanager
async def _far_hold(
    run: Run, enclosure: Enclosure, estimate: Usage, overdraw: bool
) -> AsyncIterator[tuple[Room, ...]]:
    async with AsyncExitStack() as holding:
        try:
            with throttled(run, "budget"):
                far = enclosure.expense(estimate.usd, estimate.tokens, overdraw)
                rooms = await holding.enter_async_context(far)
        except BudgetExhaustedError as refusal:
            run.refused("a request", refusal)
            raise
        yield rooms


async def _hold(
    run: Run, budget: Budget, estimate: Callable[[], Amount], own: tuple[Hold, ...]
) -> Hold:
    lot = ParkingLot()

    def wake() -> None:
        lot.unpark_all()

    hold = budget._try_expense(estimate(), own, wake)
    if hold is not None:
        return hold
    try:
        with throttled(run, "budget"):  # this tells observers, who may change things
            while (hold := budget._try_expense(estimate(), own, wake)) is None:
                await lot.park()
        return hold
    finally:
        budget._leave_line(wake)
