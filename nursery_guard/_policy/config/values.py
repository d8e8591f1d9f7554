"""The kinds of value in a file. Each type carries the function that reads it, or says why not."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from nursery_guard._util.checks import ACCESS, MAX_DEPTH, url_fault
from nursery_guard._util.extras import MissingExtraError
from nursery_guard._util.text import one_line, printable
from nursery_guard.quota import open_quota

_LARGEST = 10**18
_PATTERNS_LENGTH = 20_000
_KINDS: dict[type, str] = {dict: "a table", list: "a list", str: "text"}


def kind_of(value: object) -> str:
    """Name a value without quoting any text, which could be a secret in the wrong place."""
    if isinstance(value, int | float) and _LARGEST < abs(value) < math.inf:
        return "a number that large"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return _KINDS.get(type(value), "a date or time")


def number(
    wanted: str,
    low: float = 0,
    high: float = _LARGEST,
    *,
    whole: bool = False,
    unlimited: float | str | None = "refused",
) -> Callable[[object], object]:
    """A reader of numbers from `low` to `high`. `unlimited` is what that word stands for."""
    if unlimited != "refused":
        wanted += ', or "unlimited"'

    def read(value: Any) -> object:
        if unlimited != "refused" and value in ("unlimited", math.inf):
            return unlimited
        if type(value) in (int, float) and low <= value <= high:
            if not whole:
                return value
            if value == int(value):
                return int(value)
        is_short = isinstance(value, str) and len(value) <= 12  # longer text could be a key
        shown = f'"{printable(value)}"' if is_short else kind_of(value)
        raise ValueError(f"must be {wanted}, not {shown}")

    return read


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {kind_of(value)}")
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {kind_of(value)}")
    return value


def _name(value: object) -> str:
    name = _text(value)
    if not name or name != name.strip():
        raise ValueError("must be a name that is not empty, with no space around it")
    return name


def _provider_name(value: object) -> str:
    name = _name(value)
    if "/" in name:
        raise ValueError('names a model; a provider is only the part before the first "/"')
    return name


def _words(value: object, example: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
        raise ValueError(f"must be a list of texts, such as {example}")
    return value


def _access(value: object) -> frozenset[str]:
    words = frozenset(_words(value, '["read", "network"]'))
    unknown = ", ".join(f'"{word}"' for word in sorted(words.difference(ACCESS)))
    if unknown:
        raise ValueError(f"may hold only {', '.join(ACCESS)}; not {one_line(unknown, 80)}")
    return words


def _arguments(value: object, example: str = '["--model", "small"]') -> tuple[str, ...]:
    words = _words(value, example)
    if any("\0" in word for word in words):
        raise ValueError("must not hold a NUL character")
    return tuple(words)


def _command(value: object) -> tuple[str, ...]:
    words = _arguments(value, '["some-agent", "-p"]')
    if not words or not words[0]:
        raise ValueError("must begin with the program to run")
    return words


def _cli(value: object) -> object:
    if value not in ("claude", "codex", "opencode"):
        raise ValueError('must be "claude", "codex" or "opencode"; any other program is a command')
    return value


def _list_of(read: Callable[[object], str], example: str) -> Callable[[object], tuple[str, ...]]:
    return lambda value: tuple(map(read, _words(value, example)))


def _patterns(value: object) -> tuple[str, ...]:
    from pathspec import GitIgnoreSpec  # which most configs need not wait for

    patterns = tuple(map(_name, _words(value, '["build/report.txt"]')))
    if sum(map(len, patterns)) > _PATTERNS_LENGTH:
        raise ValueError(f"is longer than the limit of {_PATTERNS_LENGTH:,} characters")
    for pattern in patterns:
        try:
            GitIgnoreSpec.from_lines([pattern])
        except (ValueError, re.error):
            raise ValueError(f'"{one_line(pattern, 60)}" is no pattern of .gitignore') from None
    return patterns


def _params(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"must be a table of keys and values, not {kind_of(value)}")
    for field in ("model", "messages", "tools"):
        if field in value:
            raise ValueError(f"must not set {field}, which the model loop sets itself")
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise ValueError("may hold only what JSON can: no date, time, inf or nan") from None
    return value


def _url(value: object) -> str:
    url = _text(value)
    fault = url_fault(url)
    if fault:
        raise ValueError(fault)
    return url


def _quota_store(value: object) -> str:
    store = _text(value)
    is_url = store.startswith(("valkey://", "valkeys://", "redis://", "rediss://"))
    # A mistyped URL must not pass as a path, because a path is shown in messages.
    is_path = store and not re.search(r"://|\0", store) and not (":" in store and "@" in store)
    if not (is_url or is_path):
        raise ValueError("must be the path of an SQLite file, or a valkey:// or redis:// URL")
    with contextlib.suppress(MissingExtraError):  # opening the quota will say how to install it
        open_quota(store=store)  # which checks a URL's parts, and opens nothing until it is entered
    return store


def _variable(value: object) -> str:
    name = _text(value)
    if not name.isidentifier():
        raise ValueError("must be the name of an environment variable, never the key itself")
    return name


_COUNT = "an integer of at least 1"
_SECONDS = "a number of seconds above 0"
_ABOVE_ZERO = math.ulp(0)

Count = Annotated[int, number(_COUNT, 1, whole=True)]
Limit = Annotated[int | None, number(_COUNT, 1, whole=True, unlimited=None)]
OptionalCount = Annotated[int | None, number(_COUNT, 1, whole=True)]
LimitFromZero = Annotated[
    int | None, number("an integer of at least 0", whole=True, unlimited=None)
]
Depth = Annotated[int, number(f"an integer from 1 to {MAX_DEPTH}", 1, MAX_DEPTH, whole=True)]
Seconds = Annotated[float, number(_SECONDS, _ABOVE_ZERO)]
PerMinute = Annotated[float | None, number("a number above 0", _ABOVE_ZERO, unlimited=None)]
Timeout = Annotated[float | None, number(_SECONDS, _ABOVE_ZERO, unlimited=None)]
# For these two the core does not take None to mean "for ever".
Allowance = Annotated[float | None, number(_SECONDS, _ABOVE_ZERO, unlimited=math.inf)]
Grace = Annotated[float, number("0 or more seconds", unlimited=math.inf)]
Dollars = Annotated[float, number("0 or more dollars")]
DollarLimit = Annotated[float | None, number("0 or more dollars", unlimited=None)]
OptionalDollars = Annotated[float | None, number("0 or more dollars")]
Flag = Annotated[bool, _flag]
Text = Annotated[str, _text]
Name = Annotated[str, _name]
ProviderName = Annotated[str, _provider_name]
Model = Annotated[str | None, _name]
Access = Annotated[frozenset[str], _access]
Command = Annotated[tuple[str, ...] | None, _command]
Arguments = Annotated[tuple[str, ...], _arguments]
Cli = Annotated[Literal["claude", "codex", "opencode"] | None, _cli]
Models = Annotated[tuple[str, ...], _list_of(_name, '["acme/small"]')]
AgentNames = Annotated[tuple[str, ...] | None, _list_of(_name, '["reader"]')]
Patterns = Annotated[tuple[str, ...], _patterns]
Params = Annotated[Mapping[str, Any], _params]
QuotaStore = Annotated[str | None, _quota_store]
Url = Annotated[str | None, _url]
Variable = Annotated[str | None, _variable]
Variables = Annotated[tuple[str, ...], _list_of(_variable, '["GITHUB_TOKEN"]')]
