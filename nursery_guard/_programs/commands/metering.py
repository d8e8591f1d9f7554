"""Charging what a coding agent says that it has spent, once.

A program may report single requests, or the total of its whole conversation, or both. A total
includes the requests already charged, and the earlier runs of a resumed conversation.
"""

from collections.abc import Callable

import attrs

from nursery_guard import Usage
from nursery_guard.config import Price


@attrs.frozen(kw_only=True)
class Spending:
    """Tokens of three kinds that do not overlap, and their cost if the program knows it."""

    fresh: float = 0
    cached: float = 0
    written: float = 0
    usd: float = 0


@attrs.define
class Bill:
    """What one conversation has been charged, over all its runs."""

    last_total: Usage = attrs.Factory(Usage)
    since_total: Usage = attrs.Factory(Usage)


class Meter:
    """Turns the reports of one run into calls of `charge`."""

    def __init__(self, bill: Bill, price: Price | None, charge: Callable[[Usage], None]) -> None:
        self._bill = bill
        self._price = price
        self._charge = charge
        self._requests: dict[str, Usage] = {}

    def request(self, id: str, so_far: Spending) -> None:
        """One request's spending. A later report of the same request is charged for the rise."""
        charged = self._requests.get(id, Usage())
        rise = _excess(self._priced(so_far), over=charged)
        self._requests[id] = _sum(charged, rise)
        self._bill.since_total = _sum(self._bill.since_total, rise)
        self._charge(rise)

    def total(self, spending: Spending) -> None:
        """The whole conversation's spending."""
        total = self._priced(spending)
        if total == Usage():  # a run that could not begin knows nothing of the earlier runs
            return
        counted_afresh = total.tokens < self._bill.last_total.tokens
        rise = total if counted_afresh else _excess(total, over=self._bill.last_total)
        uncharged = _excess(rise, over=self._bill.since_total)
        self._bill.last_total = total
        self._bill.since_total = Usage()
        self._charge(uncharged)

    def _priced(self, spending: Spending) -> Usage:
        tokens = int(spending.fresh + spending.cached + spending.written)
        price = self._price
        if spending.usd or price is None:
            return Usage(spending.usd, tokens)
        cached_price = price.input if price.cached_input is None else price.cached_input
        read = spending.fresh * price.input + spending.cached * cached_price
        return Usage((read + spending.written * price.output) / 1e6, tokens)


def _sum(first: Usage, second: Usage) -> Usage:
    return Usage(first.usd + second.usd, first.tokens + second.tokens)


def _excess(usage: Usage, *, over: Usage) -> Usage:
    usd = round(usage.usd - over.usd, 12)  # or the error of the subtraction would be charged
    return Usage(max(0, usd), max(0, usage.tokens - over.tokens))
