"""Why a request gave no reply, and whether and when to try again."""

import enum
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import attrs

FIRST_DELAY = 0.5
LONGEST_DELAY = 120
"""A server that asks for a longer wait is not asked again, as with the official client."""
BAD_REQUEST = (400, 422)
"""The statuses that blame what was in the request."""


class FailureKind(enum.Enum):
    RATE_LIMIT = enum.auto()
    SERVER = enum.auto()
    """The server said that it failed, and may do better next time."""
    BROKEN = enum.auto()
    """There was no connection, or the stream was cut or malformed."""
    SILENCE = enum.auto()
    UNAVAILABLE = enum.auto()
    """No request to this model can pass for now: the key is wrong, say, or the credit is gone."""
    OVERFLOW = enum.auto()
    REFUSED = enum.auto()
    """This request can never pass, but others may."""


ATTEMPTS = {
    FailureKind.RATE_LIMIT: math.inf,
    FailureKind.SERVER: 5,
    FailureKind.BROKEN: 5,
    FailureKind.SILENCE: 2,
}
"""Each kind's own count. Other kinds get one attempt. For 429s, the gate says when to give up."""

OUTAGES = {
    FailureKind.RATE_LIMIT,
    FailureKind.SERVER,
    FailureKind.BROKEN,
    FailureKind.SILENCE,
    FailureKind.UNAVAILABLE,
}
"""The kinds that say something of the model, and nothing of the request."""

_OVERFLOW = re.compile(
    "|".join(
        [
            r"context[ _-](length|window|size|limit)",
            r"(prompt|input|request|string)[ _](\(\d+ tokens\) )?(is )?too[ _](long|large)",
            r"(maximum|maximum allowed|range of) (prompt|input|model) length",
            r"input token(s exceed| count)",
            r"model token limit",
            r"too many (input )?tokens",
            r"reduce the length",
            # The server has worked out the room for the reply, and found none.
            r"max_new_tokens. must be",
            r"max_tokens must be at least 1, got -",
        ]
    ),
    re.IGNORECASE,
)
_NESTED = ("message", "msg", "detail", "error", "metadata", "raw", "innererror", "inner_error")
"""Where servers and gateways put an error's words, or the error that caused it."""
_DEEPEST = 12


@attrs.frozen
class Failure:
    kind: FailureKind
    why: str = attrs.field(repr=False)
    """May be the server's own words, with a key among them."""
    status: int | None = None
    code: str | None = attrs.field(default=None, repr=False)
    retry_after: float | None = None

    @classmethod
    def reported(cls, error: object) -> "Failure":
        """Read the `error` of a chunk, which a transport may have added its own fields to."""
        fields = error if isinstance(error, Mapping) else {"message": error}
        status = _status(fields.get("http_status")) or _status(fields.get("code"))
        facts = list(_facts(fields))
        causes = [text for key, text in facts if key not in ("code", "type")]
        codes = [text for wanted in ("code", "type") for key, text in facts if key == wanted]
        retry_after = _retry_after(fields)

        kind = _kind(status, " ".join([*causes, *codes]), retry_after, fields.get("should_retry"))
        code = codes[0] if codes else None
        why = _in_words(status, code, causes)
        if retry_after is not None and retry_after > LONGEST_DELAY:
            why = f"it asks for a wait of {retry_after:.0f} s. {why}"
        return cls(kind, why, status, code, retry_after)

    def delay(self, count: int) -> float:
        """The seconds to wait after that many failures of this kind."""
        if self.retry_after is not None:
            return self.retry_after
        return FIRST_DELAY * 2.0 ** (count - 1)


def _kind(
    status: int | None, words: str, retry_after: float | None, should_retry: object
) -> FailureKind:
    if status == 429:
        too_large = "request too large" in words.lower()  # for the whole limit, so no wait helps
    else:
        too_large = status == 413 or bool(_OVERFLOW.search(words))
    if too_large:
        return FailureKind.OVERFLOW
    if "insufficient_quota" in words or (retry_after or 0) > LONGEST_DELAY:
        return FailureKind.UNAVAILABLE

    if should_retry is None:
        passing = status in (None, 408, 409, 429) or (status or 0) >= 500
        should_retry = passing or retry_after is not None
    if not should_retry:
        return FailureKind.REFUSED if status in BAD_REQUEST else FailureKind.UNAVAILABLE
    if status is None:
        return FailureKind.BROKEN
    return FailureKind.RATE_LIMIT if status == 429 else FailureKind.SERVER


def _facts(value: object, key: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each text in an error with its key, from the outermost to the innermost."""
    if depth > _DEEPEST:
        return
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            inner = json.loads(value)
            value = inner if any(_facts(inner, key, depth + 1)) else value
    if isinstance(value, Mapping):
        for name in ("code", "type", *_NESTED):
            yield from _facts(value.get(name), name, depth + 1)
        if isinstance(value.get("loc"), list):  # a validation error's words do not name the field
            yield "msg", f"{value.get('msg')}: {'.'.join(map(str, value['loc']))}"
    elif isinstance(value, list):
        for item in value[:1]:
            yield from _facts(item, key, depth + 1)
    elif value and isinstance(value, str | int) and not (key == "code" and _status(value)):
        yield key, str(value)


def _in_words(status: int | None, code: str | None, causes: list[str]) -> str:
    """The innermost cause comes first, since a long message is cut at its end."""
    words = causes[-1] if causes else "no reason was given"
    if causes and causes[0] not in words:
        words = f"{words} (reported as: {causes[0]})"
    labels = [label for label in (status and f"HTTP {status}", code) if label]
    return f"{', '.join(labels)}: {words}" if labels else words


def _status(code: object) -> int | None:
    if isinstance(code, str) and re.fullmatch("[0-9]{3}", code):
        code = int(code)
    return code if isinstance(code, int) and 300 <= code <= 599 else None


def _retry_after(fields: Mapping[str, Any]) -> float | None:
    milliseconds = _duration(fields.get("retry_after_ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    given = fields.get("retry_after")
    try:
        date = parsedate_to_datetime(str(given))
    except (ValueError, OverflowError):
        return _duration(given)
    date = date.replace(tzinfo=date.tzinfo or UTC)
    return _duration((date - datetime.now(UTC)).total_seconds())


def _duration(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
