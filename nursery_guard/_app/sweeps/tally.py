"""What one item of a sweep has used, and the row that reports it."""

from typing import Any, Literal, NamedTuple

import attrs

from nursery_guard import BudgetExhaustedError, RootSession, State, Usage
from nursery_guard.events import Admitted, Charged, Event, Refused, Requested

ItemState = Literal["completed", "failed", "cancelled", "not_started"]


class Row(NamedTuple):
    """How one item of a sweep went. `pandas.DataFrame(rows)` makes a table of these.

    The costs and counts are those of the item's whole tree, with any tree or host that was opened
    inside it. Of a tree in another thread or process, only the dollars and tokens count. A replayed
    request counts as it did when it was paid for.
    """

    item: Any
    value: Any = None
    """What `fn` returned, if the item completed."""
    error: Exception | None = None
    """What `fn` raised, or else the refusal by which the sweep's cap cut the item short."""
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

    row: Row
    """It says that the item has not started, until the item ends."""
    _total_usd: float | None
    """The cap on the whole sweep."""
    root: RootSession | None = None
    """While the item runs."""
    refusal: BudgetExhaustedError | None = None
    """By the cap on the whole sweep. Whatever the item returns after that is no fair result."""
    usd: float = 0
    replayed_usd: float = 0
    is_unpriced: bool = False
    most_needed: float = 0
    """The peak of the dollars that it has spent and holds."""
    _requests: int = 0
    _subagents: int = 0

    def end(self, value: object, error: Exception | None, seconds: float) -> None:
        root, self.root = self.root, None
        spent = root.statistics().subtree if root else Usage()
        if self.refusal and spent == Usage():
            return
        error = self.refusal if error is None else error
        state: ItemState = "failed"
        if error is None:
            state = "completed" if root and root.state is State.COMPLETED else "cancelled"
        self.row = Row(
            item=self.row.item,
            value=value if state == "completed" else None,
            error=error,
            state=state,
            usd=None if self.is_unpriced else spent.usd,
            tokens=spent.tokens,
            requests=self._requests,
            subagents=self._subagents,
            seconds=seconds,
            root_id=root.id if root else None,
        )

    def count(self, event: Event) -> None:
        """Observe its tree, and the trees inside that."""
        if isinstance(event, Requested):
            self._requests += event.error is None or event.input_tokens > 0
            self.replayed_usd += event.usd if event.replayed else 0
            self.is_unpriced |= event.unpriced
            if self.root and (budget := self.root.budget):
                self.most_needed = max(self.most_needed, budget.spent.usd + budget.held.usd)
        elif isinstance(event, Charged):
            self.usd += event.usd
        elif isinstance(event, Admitted):
            self._subagents += event.run == 1 and not event.is_monitor
        elif isinstance(event, Refused) and self._is_total(event.limit):
            self.refusal = BudgetExhaustedError(
                spawner_id=event.session_id,
                unit="usd",
                used=event.count,
                limit=event.limit,
                which="the sweep's cap",
            )

    def _is_total(self, limit: float) -> bool:
        return isinstance(limit, float) and limit == self._total_usd  # the other limits are ints
