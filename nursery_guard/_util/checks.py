"""Argument checks. Misuse raises what Python would, and names the argument."""

import contextlib
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from urllib.parse import urlsplit

MAX_DEPTH = 10
"""The most levels that a tree may be given."""


def check_int(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value}")


def check_limit(name: str, value: object) -> None:
    """A positive integer, or None for no limit."""
    if value is not None:
        check_int(name, value)


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not value >= 0:  # written this way round to catch NaN
        raise ValueError(f"{name} must be 0 or more seconds, not {value}")


def check_quantity(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value) or value < 0:
        raise ValueError(f"{name} must be finite and not negative, not {value}")


def check_amount(usd: float, tokens: int) -> None:
    if type(usd) is float and type(tokens) is int and 0 <= usd < math.inf and tokens >= 0:
        return  # the usual case, which each model request meets several times
    check_quantity("usd", usd)
    check_quantity("tokens", tokens)
    if tokens != int(tokens):
        raise ValueError(f"tokens must be a whole number, not {tokens}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")


def check_text(name: str, value: object) -> None:
    check_type(name, value, str)
    if not value:
        raise ValueError(f"{name} must not be empty")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")


def url_fault(text: str) -> str | None:
    """What is wrong with an API's address, in words that do not repeat it."""
    with contextlib.suppress(ValueError):  # urlsplit's own messages quote the text
        parts = urlsplit(text)
        reachable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if reachable and "@" not in parts.netloc and not re.search(r"\s", text):
            return None
    return "must be an http:// or https:// address, with no user or password in it"


def variable_fault(text: str) -> str | None:
    """What is wrong with a variable's name. It is not repeated, since it is often the key."""
    if text.isascii() and text.isidentifier():
        return None
    return "must be the name of an environment variable, not a key"


ACCESS = ("read", "write", "shell", "network")


def check_access(access: Iterable[str]) -> frozenset[str]:
    if isinstance(access, str):
        raise TypeError(f"access must be a set of words, such as {{{access!r}}}, not one string")
    words = frozenset(access)
    if unknown := words.difference(ACCESS):
        raise ValueError(f"access must be of {', '.join(ACCESS)}, not {min(map(repr, unknown))}")
    return words
