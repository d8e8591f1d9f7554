"""What a request used and cost, by the server's report or by an estimate."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from nursery_guard.config import Price

CHARACTERS_PER_TOKEN = 4

# A report beyond these is a server's bug, and would use up any budget.
_MOST_TOKENS = 100_000_000
_MOST_USD = 10_000
_TICKS_PER_USD = 10**10


@attrs.frozen
class Tokens:
    input: int = 0
    """All of the input, the cached part included."""
    output: int = 0
    """All of the output, thinking included."""
    cached: int = 0

    def usd(self, price: Price | None) -> float:
        if price is None:
            return 0
        cached_price = price.input if price.cached_input is None else price.cached_input
        fresh = self.input - self.cached
        return (fresh * price.input + self.cached * cached_price + self.output * price.output) / 1e6


def estimated_tokens(characters: int) -> int:
    return math.ceil(characters / CHARACTERS_PER_TOKEN)


def reported_tokens(usage: Mapping[str, Any]) -> Tokens | None:
    """The tokens in a chunk's `usage`, or None if they are missing or absurd."""

    def count(path: str) -> int | None:
        number = _number(usage, path, _MOST_TOKENS)
        return None if number is None else int(number)

    read, written, total = map(count, ("prompt_tokens", "completion_tokens", "total_tokens"))
    if not read or (written is None and total is None):
        return None
    # Some servers leave thinking out of completion_tokens, and that field out when it is 0.
    written = written or 0
    thinking = count("completion_tokens_details.reasoning_tokens") or 0
    if thinking > written:
        written += thinking
    written = max(written, (total or 0) - read)
    cached = count("prompt_tokens_details.cached_tokens") or count("prompt_cache_hit_tokens") or 0
    return Tokens(read, written, min(cached, read))


def reported_usd(usage: Mapping[str, Any]) -> float | None:
    """The cost in a chunk's `usage`, or None if it is missing or absurd."""
    ticks = _number(usage, "cost_in_usd_ticks", _MOST_USD * _TICKS_PER_USD)
    if ticks is not None:
        return ticks / _TICKS_PER_USD
    cost = _number(usage, "cost", _MOST_USD)
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the user's own key behind a gateway, `cost` is only the gateway's fee.
    return cost + (_number(usage, "cost_details.upstream_inference_cost", _MOST_USD) or 0)


def _number(usage: Mapping[str, Any], path: str, most: int) -> float | None:
    value: object = usage
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 <= value <= most else None
