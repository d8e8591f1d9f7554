"""Spending. Amounts are kept as integers, so a thousand charges of 0.001 make exactly 1.

A budget has three kinds of hold. A reservation is refused if it does not fit. An expense waits.
Savings are what an expense has left behind for a later one.

Invariants, between calls:

- `_held` is what is left of all the open holds.
- The first expense in line waits only while another is open, and the budget is not used up. So it
  never waits for a reservation, which its own caller might hold. Every change wakes it.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from decimal import MAX_PREC, Context, Decimal

import attrs

from nursery_guard._core.accounting.errors import BudgetExhaustedError
from nursery_guard._util.checks import check_amount, check_type
from nursery_guard._util.enclosure import Room
from nursery_guard._util.threads import ThreadOwner

_PER_USD = 10**18
_EXACT = Context(MAX_PREC)
"""The user's own context for decimals may have only a few digits."""
_numbers = itertools.count()


@attrs.frozen
class Usage:
    """An amount of spending.

    Attributes:
        usd: Dollars.
        tokens: Tokens, of input and output together.
    """

    usd: float = 0
    tokens: int = 0


@attrs.define
class Amount:
    """Never changed. It is not frozen only because a frozen one takes twice as long to make."""

    usd: int = 0
    """In units of 10**-18 dollars."""
    tokens: int = 0

    @classmethod
    def of(cls, usd: float, tokens: int) -> Amount:
        check_amount(usd, tokens)
        as_written = Decimal(str(usd))  # 0.1 means a tenth
        return cls(round(_EXACT.multiply(as_written, _PER_USD)), int(tokens))

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.usd + other.usd, self.tokens + other.tokens)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.usd - other.usd, self.tokens - other.tokens)

    def at_most(self, other: Amount) -> Amount:
        return Amount(min(self.usd, other.usd), min(self.tokens, other.tokens))

    def at_least(self, other: Amount) -> Amount:
        return Amount(max(self.usd, other.usd), max(self.tokens, other.tokens))

    def usage(self) -> Usage:
        return Usage(self.usd / _PER_USD, self.tokens)


NOTHING = Amount()


@attrs.define(eq=False)
class Hold:
    """What is left of one reservation, expense or savings, in one budget."""

    budget: Budget
    amount: Amount
    room: Amount = NOTHING
    """For an expense: the part of its estimate that the budget could pay when it was let in."""

    def has_room(self, wanted: Usage) -> bool:
        room = self.room.usage()
        return all(getattr(wanted, unit) <= getattr(room, unit) for unit in self.budget._units)


class Budget:
    """One pool of dollars and tokens, for a subtree, a tree or several trees of one thread.

    Once either amount is used up, the budget refuses new subagents, resumes and model requests with
    `BudgetExhaustedError`. Give it to `open_session`, or to `spawn_subagent` and its like.

    Args:
        usd: The most dollars, or None for no limit.
        tokens: The most tokens, or None for no limit.
        hard: Whether using it up also cancels the subagents that it covers. A tree's own budget
            never cancels the root or the root's monitors.

    Raises:
        ValueError: An amount is negative or not finite.
    """

    def __init__(
        self, usd: float | None = None, tokens: int | None = None, hard: bool = False
    ) -> None:
        check_type("hard", hard, bool)
        self._limit = Amount.of(0 if usd is None else usd, 0 if tokens is None else tokens)
        given = {"usd": usd, "tokens": tokens}
        self._units = [unit for unit, limit in given.items() if limit is not None]
        self._hard = hard
        self._spent = self._held = NOTHING
        self._number = next(_numbers)
        self._owner = ThreadOwner("Budget")
        self._stoppers: dict[Callable[[], None], None] = {}
        """One for each tree or subtree that it was given to, and that is still alive."""
        self._expenses: set[Hold] = set()
        self._line: OrderedDict[Callable[[], object], None] = OrderedDict()
        """The expenses that wait, oldest first, each as the function that wakes it."""

    def __repr__(self) -> str:
        return f"Budget(usd={self.usd}, tokens={self.tokens}, hard={self.hard})"

    @property
    def usd(self) -> float | None:
        """The limit in dollars, if there is one."""
        return self._limit.usage().usd if "usd" in self._units else None

    @property
    def tokens(self) -> int | None:
        """The limit in tokens, if there is one."""
        return self._limit.tokens if "tokens" in self._units else None

    @property
    def hard(self) -> bool:
        """Whether using it up cancels the subagents that it covers."""
        return self._hard

    @property
    def spent(self) -> Usage:
        """Everything that has been charged to it, which can be more than the limit."""
        return self._spent.usage()

    @property
    def held(self) -> Usage:
        """What open reservations and expenses have set aside, and not yet spent."""
        return self._held.usage()

    @property
    def used_up(self) -> bool:
        """Whether the dollars or the tokens that are spent have reached their limit."""
        return self._full_unit() is not None

    @property
    def in_use(self) -> bool:
        """Whether it is the budget of a tree that is open, or of a subagent that is alive."""
        return bool(self._stoppers)

    def _full_unit(self, more: Amount = NOTHING) -> str | None:
        spent = self._spent if more is NOTHING else self._spent + more
        for unit in self._units:
            if getattr(spent, unit) >= getattr(self._limit, unit):
                return unit
        return None

    def _short_unit(self, needed: Amount) -> str | None:
        """The unit in which that much would be over the limit, if any."""
        for unit in self._units:
            if getattr(needed, unit) > getattr(self._limit, unit):
                return unit
        return None

    def _attach(self, stopper: Callable[[], None]) -> None:
        self._owner.claim()
        self._stoppers[stopper] = None

    def _detach(self, stopper: Callable[[], None]) -> None:
        del self._stoppers[stopper]
        self._owner.release()

    def _reserve(self, estimate: Amount) -> Hold:
        self._held += estimate
        return Hold(self, estimate)

    def _try_expense(
        self, estimate: Amount, own: Iterable[Hold], wake: Callable[[], object]
    ) -> Hold | None:
        """Open an expense, or else keep its place in line until `wake` says to try again.

        `own` are the reservations and the savings that the expense may spend.
        """
        self._line[wake] = None
        taken = self._spent + self._held
        must_wait = self._expenses and self._short_unit(taken + estimate) and not self.used_up
        if must_wait or wake is not next(iter(self._line)):
            return None
        self._leave_line(wake)
        free = (self._limit - taken).at_least(NOTHING)
        room = sum((each.amount for each in own if each.budget is self), free)
        hold = self._reserve(estimate)
        hold.room = estimate.at_most(room)
        self._expenses.add(hold)
        return hold

    def _leave_line(self, wake: Callable[[], object]) -> None:
        self._line.pop(wake, None)
        self._wake_first()

    def _wake_first(self) -> None:
        if self._line:
            next(iter(self._line))()

    def _resize(self, hold: Hold, amount: Amount) -> None:
        self._held += amount - hold.amount
        hold.amount = amount
        self._wake_first()

    def _release(self, hold: Hold) -> None:
        self._expenses.discard(hold)
        self._held -= hold.amount
        hold.amount = NOTHING
        self._wake_first()

    def _charge(self, amount: Amount, *nests: Iterable[Hold]) -> list[Callable[[], None]]:
        """Record it, and return the stoppers to call if it has just used up a hard budget.

        The amount is drawn once from each nest of holds, innermost hold first.
        """
        may_stop = self._hard and not self.used_up
        self._spent += amount
        for holds in nests:
            left = amount
            for hold in holds:
                if hold.budget is self:
                    left -= self._draw(hold, left)
        self._wake_first()
        return [*self._stoppers] if may_stop and self.used_up else []

    def _draw(self, hold: Hold, amount: Amount) -> Amount:
        drawn = amount.at_most(hold.amount)
        hold.amount -= drawn
        self._held -= drawn
        return drawn


@attrs.frozen
class BudgetScope:
    """A budget over a session, and how a refusal names it."""

    budget: Budget
    given_to: str | None
    """The session's id, unless that session is only now being admitted."""
    words: str


BudgetScopes = tuple[BudgetScope, ...]
"""Every budget over one session, nearest first."""

WHOLE_TREE = "the whole tree's budget"
ENCLOSING_TREE = "the enclosing tree's budget"


def check_not_used_up(
    scopes: BudgetScopes, spawner_id: str, *, hard_only: bool = False, more: Amount = NOTHING
) -> None:
    """`more` is spending that the budgets have yet to hear of."""
    for scope in scopes:
        budget = scope.budget
        unit = budget._full_unit(more)
        if unit is not None and (budget.hard or not hard_only):
            raise _refusal(scopes, scope, spawner_id, unit, budget._spent + more)


def check_fits(scopes: BudgetScopes, spawner_id: str, estimate: Amount) -> None:
    """A reservation's refusal is final, so the passing estimates of expenses do not count here."""
    for scope in scopes:
        budget = scope.budget
        in_expenses = sum((hold.amount for hold in budget._expenses.copy()), NOTHING)
        taken = budget._spent + budget._held - in_expenses
        unit = budget._short_unit(taken + estimate)
        if unit is not None:
            wanted = getattr(estimate.usage(), unit)
            raise _refusal(scopes, scope, spawner_id, unit, taken, wanted)


def rooms_of_holds(scopes: BudgetScopes, holds: Iterable[Hold]) -> Iterator[Room]:
    """The room of an expense that has these holds."""
    for hold in holds:
        scope = next(scope for scope in scopes if scope.budget is hold.budget)
        yield from _rooms(scopes, scope, hold.room)


def rooms_without_holds(
    scopes: BudgetScopes, estimate: Amount, own: tuple[Hold, ...], more: Amount
) -> Iterator[Room]:
    """The room of an expense that can only read the budgets, as from another thread.

    `own` are the reservations that it may spend. `more` is taken, but the budgets do not know it.
    """
    for scope in scopes:
        budget = scope.budget
        reserved = sum((hold.amount for hold in own if hold.budget is budget), NOTHING)
        free = budget._limit - budget._spent - more - (budget._held - reserved)
        yield from _rooms(scopes, scope, estimate.at_most(free.at_least(NOTHING)))


def _rooms(scopes: BudgetScopes, scope: BudgetScope, left: Amount) -> Iterator[Room]:
    budget = scope.budget
    taken = (budget._limit - left).at_least(budget._spent)
    for unit in budget._units:
        yield Room(
            left=getattr(left, unit),
            unit=unit,
            used=getattr(taken.usage(), unit),
            limit=getattr(budget, unit),
            which=_which(scopes, scope),
            budget_of=scope.given_to,
        )


def lack_of_room(
    rooms: Iterable[Room], spawner_id: str, wanted: Amount
) -> BudgetExhaustedError | None:
    """The refusal of the first budget that has no room for that much, if any."""
    for room in rooms:
        if getattr(wanted, room.unit) > room.left:
            return BudgetExhaustedError(
                spawner_id=spawner_id,
                unit=room.unit,
                used=room.used,
                limit=room.limit,
                wanted=getattr(wanted.usage(), room.unit),
                which=room.which,
                budget_of=room.budget_of,
            )
    return None


def _which(scopes: BudgetScopes, scope: BudgetScope) -> str | None:
    is_obvious = len(scopes) == 1 and scope.words == WHOLE_TREE
    return None if is_obvious else scope.words


def _refusal(
    scopes: BudgetScopes,
    scope: BudgetScope,
    spawner_id: str,
    unit: str,
    used: Amount,
    wanted: float | None = None,
) -> BudgetExhaustedError:
    return BudgetExhaustedError(
        spawner_id=spawner_id,
        unit=unit,
        used=getattr(used.usage(), unit),
        limit=getattr(scope.budget, unit),
        wanted=wanted,
        which=_which(scopes, scope),
        budget_of=scope.given_to,
    )
