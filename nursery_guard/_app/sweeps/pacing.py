"""When the next item of a sweep may begin, so that a cap in dollars buys whole answers.

Items that advance together would each get a part of the money, and none would finish. So an item
begins only if what is left should pay for it and for all that have begun. Near the cap, fewer
items run at once, then one at a time, and then no more begin.
"""

import math

import attrs
from trio.lowlevel import ParkingLot

from nursery_guard import Budget
from nursery_guard._app.sweeps.tally import Tally

# What an item is allowed for, as a multiple of the dearest so far.
BESIDE_OTHERS = 4
"""High, since a wrong guess could cut all the items that are running. It costs only time."""
ALONE = 2
"""Low, since up to this much is left unspent."""


@attrs.define
class Pacer:
    _budgets: tuple[Budget, ...]
    """All those over the sweep."""
    _usd_each: float | None
    _running: set[Tally] = attrs.Factory(set)
    _dearest: float | None = None
    """Of the items that have ended. None until one has shown what an item costs."""
    _most_needed: float = 0
    """An item needs room for its holds too, such as what a model loop keeps for a last turn."""
    _next_index: int = 0
    _is_closed: bool = False
    _changed: ParkingLot = attrs.Factory(ParkingLot)

    async def begin(self, index: int, tally: Tally) -> bool:
        """Wait for this item's turn, and return whether it may begin. If so, call `end` later."""
        while index != self._next_index or (self._running and not self._fits_beside_others()):
            await self._changed.park()
        self._next_index += 1
        self._changed.unpark_all()
        self._is_closed |= not self._running and not self._fits_alone()
        if not self._is_closed:
            self._running.add(tally)
        return not self._is_closed

    def end(self, tally: Tally) -> None:
        self._running.remove(tally)
        if tally.row.state == "completed" or tally.usd:
            self._dearest = max(self._dearest or 0, tally.usd)
        self._most_needed = max(self._most_needed, tally.most_needed)
        self._is_closed |= tally.refusal is not None
        self._changed.unpark_all()

    def _left(self) -> float:
        capped = (each.usd - each.spent.usd for each in self._budgets if each.usd is not None)
        return min(capped, default=math.inf)

    def _fits_beside_others(self) -> bool:
        if self._left() == math.inf:
            return True
        spent = [tally.usd for tally in self._running]
        if self._usd_each is not None:
            allowed = self._usd_each
        elif self._dearest is not None:
            allowed = max(BESIDE_OTHERS * max(self._dearest, *spent), self._most_needed)
        else:
            return False
        return allowed + sum(max(0, allowed - usd) for usd in spent) <= self._left()

    def _fits_alone(self) -> bool:
        allowed = ALONE * (self._dearest or 0)
        return min(allowed, allowed if self._usd_each is None else self._usd_each) <= self._left()
