"""Spending. Amounts are kept as integers, so a thousand charges of 0.001 make exactly 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from decimal import Decimal

import attrs

from nursery_guard._accounting.errors import BudgetExhaustedError
from nursery_guard._util.checks import check_type

_PER_USD = 10**18


@attrs.frozen
class Usage:
    """An amount of dollars and of tokens."""

    usd: float = 0
    tokens: int = 0


@attrs.frozen
class Amount:
    usd: int = 0
    """In units of 10**-18 dollars."""
    tokens: int = 0

    @classmethod
    def of(cls, usd: float, tokens: int) -> Amount:
        for name, value in (("usd", usd), ("tokens", tokens)):
            if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if not math.isfinite(value) or value < 0:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
        if tokens != int(tokens):
            raise ValueError(f"tokens must be a whole number, not {tokens}")
        return cls(round(Decimal(str(usd)) * _PER_USD), int(tokens))  # 0.1 means a tenth

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.usd + other.usd, self.tokens + other.tokens)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.usd - other.usd, self.tokens - other.tokens)

    def at_most(self, other: Amount) -> Amount:
        return Amount(min(self.usd, other.usd), min(self.tokens, other.tokens))

    def usage(self) -> Usage:
        return Usage(self.usd / _PER_USD, self.tokens)


NOTHING = Amount()


@attrs.define(eq=False)
class Hold:
    """What is left of one reservation."""

    budget: Budget
    amount: Amount


class Budget:
    """One pool of dollars and tokens, for one tree or several. `None` is no limit.

    Once it is used up, it refuses new subagents. A `hard` one also cancels those that are alive.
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
        self._stoppers: list[Callable[[], None]] = []
        """One for each open tree."""

    def __repr__(self) -> str:
        return f"Budget(usd={self.usd}, tokens={self.tokens}, hard={self.hard})"

    @property
    def usd(self) -> float | None:
        return self._limit.usage().usd if "usd" in self._units else None

    @property
    def tokens(self) -> int | None:
        return self._limit.tokens if "tokens" in self._units else None

    @property
    def hard(self) -> bool:
        return self._hard

    @property
    def spent(self) -> Usage:
        return self._spent.usage()

    @property
    def held(self) -> Usage:
        """What open reservations have not yet spent."""
        return self._held.usage()

    @property
    def used_up(self) -> bool:
        return self._full_unit() is not None

    def _full_unit(self) -> str | None:
        for unit in self._units:
            if getattr(self._spent, unit) >= getattr(self._limit, unit):
                return unit
        return None

    def _admit(self, spawner_id: str) -> None:
        if unit := self._full_unit():
            raise self._refusal(spawner_id, unit, self._spent)

    def _reserve(self, spawner_id: str, estimate: Amount) -> Hold:
        taken = self._spent + self._held
        for unit in self._units:
            if getattr(taken + estimate, unit) > getattr(self._limit, unit):
                raise self._refusal(spawner_id, unit, taken, getattr(estimate.usage(), unit))
        self._held += estimate
        return Hold(self, estimate)

    def _charge(self, amount: Amount, holds: Iterable[Hold]) -> list[Callable[[], None]]:
        """Record it, and return the stoppers to call if it has just used up a hard budget."""
        had_room = not self.used_up
        self._spent += amount
        for hold in holds:
            if hold.budget is self:
                amount -= self._draw(hold, amount)
        return [*self._stoppers] if self._hard and had_room and self.used_up else []

    def _draw(self, hold: Hold, amount: Amount) -> Amount:
        drawn = amount.at_most(hold.amount)
        hold.amount -= drawn
        self._held -= drawn
        return drawn

    def _refusal(
        self, spawner_id: str, unit: str, used: Amount, wanted: float | None = None
    ) -> BudgetExhaustedError:
        return BudgetExhaustedError(
            spawner_id=spawner_id,
            unit=unit,
            used=getattr(used.usage(), unit),
            limit=getattr(self, unit),
            wanted=wanted,
        )
