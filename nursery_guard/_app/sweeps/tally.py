"""What one item of a sweep has used, and the row that reports it."""

from typing import Any, Literal, NamedTuple

import attrs

from nursery_guard import BudgetExhaustedError, RootSession, State, Usage
from nursery_guard.events import Admitted, Event, Refused, Requested

ItemState = Literal["completed", "failed", "cancelled", "not_started"]


class Row(NamedTuple):
    """How one item of a sweep went. `pandas.DataFrame(rows)` makes a table of these.

    The costs and counts are those of the item's whole tree, with any tree or host that was opened
    inside it. A replayed request counts as it did when it was paid for.
    """

    item: Any
    value: Any = None
    """What `fn` returned, if the item completed."""
    error: Exception | None = None
    """What `fn` raised, if the item failed."""
    state: ItemState = "not_started"
    """An item is cancelled if its own code cancels its root."""
    usd: float | None = 0
    """None if the cost of one of its requests is not known."""
    tokens: int = 0
    requests: int = 0
    """Model requests, apart from those that failed at no cost, as after a 429."""
    subagents: int = 0
    seconds: float = 0
    root_id: str | None = None
    """The id of its tree in events and traces. Each run of the sweep makes new ids."""


@attrs.define(eq=False)
class Tally:
    """What is known of one item so far."""

    item: Any
    _total_usd: float | None
    """The cap on the whole sweep."""
    root: RootSession | None = None
    value: Any = None
    error: Exception | None = None
    seconds: float | None = None
    """None until it has ended."""
    replayed_usd: float = 0
    is_unpriced: bool = False
    _requests: int = 0
    _subagents: int = 0
    _was_refused_by_total: bool = False

    @property
    def spent(self) -> Usage:
        return Usage() if self.root is None else self.root.statistics().subtree

    @property
    def has_met_total(self) -> bool:
        """Whether the cap on the whole sweep has refused it anything."""
        error = self.error
        is_refusal = isinstance(error, BudgetExhaustedError) and error.limit == self._total_usd
        return is_refusal or self._was_refused_by_total

    @property
    def state(self) -> ItemState:
        if self.error is not None:
            return "not_started" if self.has_met_total and self.spent == Usage() else "failed"
        if self.root is None:
            return "not_started"
        return "completed" if self.root.state is State.COMPLETED else "cancelled"

    def row(self) -> Row:
        if self.state == "not_started":
            return Row(self.item)
        return Row(
            item=self.item,
            value=self.value if self.state == "completed" else None,
            error=self.error,
            state=self.state,
            usd=None if self.is_unpriced else self.spent.usd,
            tokens=self.spent.tokens,
            requests=self._requests,
            subagents=self._subagents,
            seconds=self.seconds or 0,
            root_id=self.root.id if self.root else None,
        )

    def count(self, event: Event) -> None:
        """Observe its tree, and the trees inside that."""
        if isinstance(event, Requested):
            self._requests += event.error is None or event.input_tokens > 0
            self.replayed_usd += event.usd if event.replayed else 0
            self.is_unpriced |= event.unpriced
        elif isinstance(event, Admitted):
            self._subagents += event.run == 1 and not event.is_monitor
        elif isinstance(event, Refused):
            self._was_refused_by_total |= (event.gate, event.limit) == ("budget", self._total_usd)
