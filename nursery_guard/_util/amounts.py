"""Dollars and counts, as a person or a model reads them."""

import math


def dollars(usd: float, decimals: int = 4) -> str:
    """Rounded to these decimals, or to as many more as it takes to show two figures."""
    if 0 < usd < 1:
        decimals = max(decimals, 1 - math.floor(math.log10(usd)))
    return f"${usd:,.{decimals}f}"


def short_dollars(usd: float) -> str:
    """Whole dollars, or else cents, for a line that has little room."""
    return dollars(usd, 0 if usd == int(usd) else 2)


def exact_dollars(usd: float) -> str:
    """Cents, and any further decimals down to the billionths in which spending is counted."""
    whole, _, decimals = f"${usd:,.9f}".partition(".")
    return f"{whole}.{decimals.rstrip('0'):0<2}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
