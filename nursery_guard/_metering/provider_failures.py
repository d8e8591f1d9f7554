"""Why a request gave no reply, and whether and when to try again.

This is the one reader of a provider's failures. It does no I/O, and imports nothing of ours.
"""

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
"""The statuses that say that the request is malformed."""
REFUSALS = (*BAD_REQUEST, 403, 451)
"""The statuses that may blame what was in the request. Moderators and firewalls answer 403."""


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
_THROTTLE = re.compile(
    r"throttl|rate[ _-]?limit|too many requests|tokens per (second|min|hour|day)", re.IGNORECASE
)
_EMPTY_ACCOUNT = re.compile(
    "|".join(
        [
            r"insufficient[ _](account )?(quota|balance|credit|funds)",
            r"(balance|credits?) (is |are )?(too low|insufficient|exhausted|depleted)",
            r"(out of|no remaining|not enough|all available) credits",
            r"billing_(hard_limit_reached|not_active)",
            r"exceeded_current_quota|arrearage|余额不足",
        ]
    ),
    re.IGNORECASE,
)
"""Not "exceeded your current quota", which is also how Gemini words a limit for each minute."""
_FLAGGED = re.compile(r"flagged|content[ _](filter|policy)|data_inspection_failed", re.IGNORECASE)

_NUMBER = r"\d{1,9}(?:\.\d{1,12})?"
_DELAY_FIELD = re.compile(rf"""retry_?(?:delay|after)[\\"']+:[\\"' ]*({_NUMBER})""", re.IGNORECASE)
_SPAN = re.compile(rf"({_NUMBER}) ?(ms|milli|s|m|h)[a-z]* ?", re.IGNORECASE)
_DELAY_IN_WORDS = re.compile(
    rf"(?:try again|retry) (?:in|after) ((?:{_SPAN.pattern}){{1,3}})", re.IGNORECASE
)
_SECONDS_IN = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}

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
    def of_response(cls, status: int, headers: Mapping[str, str], body: str) -> "Failure":
        """Read an HTTP response that is no success. `headers` must answer to lower-case names."""
        return cls.reported(error_fields(status, headers, body))

    @classmethod
    def reported(cls, error: object) -> "Failure":
        """Read the `error` of a chunk, which a transport may have added its own fields to."""
        fields = error if isinstance(error, Mapping) else {"message": error}
        status = _status(fields.get("http_status")) or _status(fields.get("code"))
        facts = list(_facts(fields))
        causes = [text for key, text in facts if key not in ("code", "type")]
        codes = [text for wanted in ("code", "type") for key, text in facts if key == wanted]
        words = " ".join([*causes, *codes])
        retry_after = _retry_after(fields)
        if retry_after is None and _is_throttle(status, words):
            retry_after = _delay_in_body(fields)

        kind = _kind(status, words, retry_after, fields.get("should_retry"))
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


def error_fields(status: int, headers: Mapping[str, str], body: str) -> dict[str, Any]:
    """A failed response as the `error` of a chunk, which is how a transport reports it."""
    return {
        "http_status": status,
        "error": body,
        "retry_after": headers.get("retry-after"),
        "retry_after_ms": headers.get("retry-after-ms"),
        "should_retry": {"true": True, "false": False}.get(headers.get("x-should-retry", "")),
    }


def _kind(
    status: int | None, words: str, retry_after: float | None, should_retry: object
) -> FailureKind:
    is_throttle = _is_throttle(status, words)
    # A request that is larger than a whole rate limit is throttled, but no wait can help it.
    if status == 413 or "request too large" in words.lower():
        return FailureKind.OVERFLOW
    if _EMPTY_ACCOUNT.search(words):
        return FailureKind.UNAVAILABLE
    if not is_throttle and _OVERFLOW.search(words):
        return FailureKind.OVERFLOW
    if (retry_after or 0) > LONGEST_DELAY:
        return FailureKind.UNAVAILABLE
    if status is None and _FLAGGED.search(words):
        return FailureKind.REFUSED

    if should_retry is None:
        passing = is_throttle or status in (None, 408, 409) or (status or 0) >= 500
        should_retry = passing or retry_after is not None
    if not should_retry:
        return FailureKind.REFUSED if status in (None, *REFUSALS) else FailureKind.UNAVAILABLE
    if is_throttle:
        return FailureKind.RATE_LIMIT
    return FailureKind.BROKEN if status is None else FailureKind.SERVER


def _is_throttle(status: int | None, words: str) -> bool:
    """Gateways pass a throttle on under other statuses, and streams give it none."""
    return status == 429 or bool(_THROTTLE.search(words))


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


def _delay_in_body(fields: Mapping[str, Any]) -> float | None:
    """The body is searched as text, since gateways nest one server's JSON in another's strings."""
    try:
        text = str(fields)
    except RecursionError:
        return None
    if field := _DELAY_FIELD.search(text):
        return float(field[1])
    if sentence := _DELAY_IN_WORDS.search(text):
        spans = _SPAN.findall(sentence[1])
        return sum(float(number) * _SECONDS_IN[unit.lower()] for number, unit in spans)
    return None


def _duration(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
