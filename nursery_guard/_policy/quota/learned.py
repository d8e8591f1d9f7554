"""A model's limits, as its provider's rate headers tell them. No I/O and no clock.

Each limit is followed as a bucket that refills evenly over a minute. A request draws its estimate
as it is sent. Each reply then says what the provider's own bucket held after that request. So a
wrong estimate, a refund and another process's requests are all corrected by the next reply.
"""

import math
from collections.abc import Mapping

import attrs

from nursery_guard._policy.quota.estimates import Estimate

_HEADERS = [
    ("requests", "x-ratelimit-limit-requests", "x-ratelimit-remaining-requests"),
    ("tokens", "x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens"),
    *(
        (unit, f"anthropic-ratelimit-{unit}-limit", f"anthropic-ratelimit-{unit}-remaining")
        for unit in ("requests", "input-tokens", "output-tokens")
    ),
]
_ANY_HEADER = frozenset(limit for _, limit, _ in _HEADERS)

MARGIN = 0.2
"""Seconds' worth that is left in a bucket, since requests do not arrive as evenly as they leave."""
BURST = 1
"""Seconds' worth that may go at once, where a provider may enforce its limit second by second."""
LONGEST_WAIT = 120
"""Seconds. A limit that is really for each second, or is simply wrong, must not stall a run."""


@attrs.define
class _Bucket:
    per_second: float
    size: float
    """The most that it has been seen to hold."""
    level: float
    time: float
    """When it was at that level."""
    is_smoothed: bool

    def level_at(self, now: float) -> float:
        return min(self._usable_size, self.level + (now - self.time) * self.per_second)

    def ready_at(self, wanted: float) -> float:
        """A request that would never fit goes when the bucket is full, and leaves a debt."""
        needed = min(wanted + MARGIN * self.per_second, self._usable_size)
        if self.level >= needed:
            return -math.inf
        return self.time + min((needed - self.level) / self.per_second, LONGEST_WAIT)

    @property
    def _usable_size(self) -> float:
        return min(self.size, max(1, BURST * self.per_second)) if self.is_smoothed else self.size


@attrs.frozen
class Sending:
    """What `LearnedLimits` needs to know of a request, when its reply comes."""

    time: float
    amounts: Mapping[str, float]
    totals: Mapping[str, float]
    """All that had been sent by then, this request included."""


@attrs.define(eq=False)
class LearnedLimits:
    _buckets: dict[str, _Bucket] = attrs.Factory(dict)
    _totals: dict[str, float] = attrs.Factory(dict)
    _latest: float = 0
    """The number of the newest request whose reply has been taken in."""

    @property
    def is_known(self) -> bool:
        return bool(self._buckets)

    def ready_at(self, estimate: Estimate) -> float:
        if not self._buckets:
            return -math.inf
        amounts = _amounts(estimate)
        return max(bucket.ready_at(amounts[unit]) for unit, bucket in self._buckets.items())

    def send(self, estimate: Estimate, now: float) -> Sending:
        amounts = _amounts(estimate)
        for unit, bucket in self._buckets.items():
            bucket.level, bucket.time = bucket.level_at(now) - amounts[unit], now
        self._totals = {unit: self._totals.get(unit, 0) + each for unit, each in amounts.items()}
        return Sending(now, amounts, self._totals)

    def learn(self, request: Sending, headers: Mapping[str, str], now: float) -> bool:
        """Take in a reply's headers. Returns whether they told of any limit."""
        if _ANY_HEADER.isdisjoint(headers):
            return False
        self._latest = max(self._latest, request.totals["requests"])
        for unit, limit_header, remaining_header in _HEADERS:
            limit = _number(headers.get(limit_header))
            if limit is not None and limit >= 1:
                remaining = _number(headers.get(remaining_header))
                self._correct(unit, limit, remaining, request, now)
        return True

    def _correct(
        self, unit: str, limit: float, remaining: float | None, request: Sending, now: float
    ) -> None:
        per_second, sent_since = limit / 60, self._totals[unit] - request.totals[unit]
        bucket = self._buckets.get(unit)
        if bucket is None:
            bucket = self._buckets[unit] = _Bucket(per_second, 0, 0, now, unit == "requests")
            bucket.level = max(1, BURST * per_second) - request.amounts[unit] - sent_since
        bucket.per_second = per_second
        if remaining is None:
            bucket.size, bucket.is_smoothed = limit, True
            return
        bucket.size = min(limit, max(bucket.size, remaining + request.amounts[unit], per_second))
        theirs = min(bucket.size, remaining + (now - request.time) * per_second - sent_since)
        # Only bad news counts if the bucket is smaller than the provider's, or the news is old.
        is_trusted = request.totals["requests"] == self._latest and not bucket.is_smoothed
        bucket.level = theirs if is_trusted else min(theirs, bucket.level_at(now))
        bucket.time = now

    def smooth(self) -> None:
        """A 429 has come although the headers showed room, so go evenly from now on."""
        for bucket in self._buckets.values():
            bucket.is_smoothed = True


def _amounts(estimate: Estimate) -> dict[str, float]:
    tokens = estimate.to_meter()
    return {
        "requests": 1,
        "tokens": tokens,
        "input-tokens": estimate.input_tokens,
        "output-tokens": min(tokens - estimate.input_tokens, estimate.usual_reply),
    }


def _number(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < 1e15 else None
