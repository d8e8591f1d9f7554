"""Why a request gave no answer, and whether and when to try again."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import attrs

FIRST_DELAY = 0.5
LONGEST_DELAY = 120


@attrs.frozen
class Failure:
    why: str = attrs.field(repr=False)
    """May be the server's own words, with a key among them."""
    attempts: int = 5
    """How many are worth making in all."""
    status: int | None = None
    retry_after: float | None = None

    @classmethod
    def reported(cls, error: Mapping[str, Any]) -> "Failure":
        why, code = str(error.get("message") or error), str(error.get("code"))
        if not (code.isdecimal() and 300 <= (status := int(code)) <= 599):
            return cls(why)
        if status == 429 and error.get("type") != "insufficient_quota":
            attempts = 8  # the delays then add up to a minute, which is the usual window
        else:
            attempts = 5 if status >= 500 or status == 408 else 1
        return cls(f"HTTP {status}: {why}", attempts, status, _seconds(error.get("retry_after")))

    @property
    def rate_limited(self) -> bool:
        return self.status == 429 and self.attempts > 1

    def delay(self, attempt: int) -> float:
        backoff = FIRST_DELAY * 2.0 ** (attempt - 1)
        return min(backoff if self.retry_after is None else self.retry_after, LONGEST_DELAY)


def _seconds(retry_after: object) -> float | None:
    try:
        seconds = float(str(retry_after))
    except ValueError:
        try:
            date = parsedate_to_datetime(str(retry_after))
        except (ValueError, OverflowError):
            return None
        seconds = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return None if seconds < 0 or math.isnan(seconds) else seconds
