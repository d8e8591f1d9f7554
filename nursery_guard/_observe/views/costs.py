"""What was spent, as the views add it up."""

import attrs


@attrs.define
class Cost:
    """A running sum. It changes in place, since one charge is added at every level above it."""

    usd: float = 0
    """The dollars that are known, paid and replayed together."""
    tokens: int = 0
    unpriced: int = 0
    """How many requests have a cost that is not known, and so is missing from `usd`."""
    replayed: int = 0
    """How many requests a journal answered."""
    replayed_usd: float = 0

    def __bool__(self) -> bool:
        return bool(self.usd or self.tokens or self.unpriced or self.replayed)

    @property
    def paid_usd(self) -> float:
        return max(0, round(self.usd - self.replayed_usd, 12))

    def add(self, more: "Cost") -> None:
        self.usd += more.usd
        self.tokens += more.tokens
        if more.unpriced or more.replayed:
            self.unpriced += more.unpriced
            self.replayed += more.replayed
            self.replayed_usd += more.replayed_usd


@attrs.define(eq=False)
class BudgetUse:
    """One budget, and what a tree spent from it."""

    usd: float | None
    tokens: int | None
    holders: dict[str, str] = attrs.Factory(dict)
    """By id, the names of the sessions that were given it."""
    spent: Cost = attrs.Factory(Cost)

    @property
    def share_used(self) -> float:
        shares = (self.spent.usd, self.usd), (self.spent.tokens, self.tokens)
        return max((spent / limit for spent, limit in shares if limit), default=1)
