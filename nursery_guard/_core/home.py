"""What lasts for as long as a session's id does, from one run to the next."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from nursery_guard._accounting.budget import Budget
from nursery_guard._accounting.ledger import Account

if TYPE_CHECKING:
    from nursery_guard._core.run import Run


@attrs.define(eq=False, repr=False)
class Home:
    account: Account
    line: list[Run] = attrs.Factory(list)
    """The live runs, oldest first. They share one slot, and take turns."""
    budget: Budget | None = None
    """The last budget that any of its runs was given. A resume keeps it."""
    slots: dict[object, object] | None = None
    """The value of each `SessionLocal`. Most sessions have none, so it is made on first use."""
