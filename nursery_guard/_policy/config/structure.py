"""From plain dicts to typed tables, with one line for each thing that is wrong."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.cols import mapping_structure_factory
from cattrs.gen import make_dict_structure_fn

from nursery_guard._policy.config.tables import Tables
from nursery_guard._policy.config.values import kind_of
from nursery_guard._util.text import printable

T = TypeVar("T")
Key = tuple[str, ...]

EMPTY = "the file sets nothing, so the defaults apply"

_SECRET = re.compile(r"(?:api.?key|\bkey|token|secret|password)$", re.IGNORECASE)
_HOMES = {
    key.name: table.name
    for table in attrs.fields(Tables)
    if table.type and attrs.has(table.type)
    for key in attrs.fields(table.type)
} | {"usd": "budget"}  # [quota] has it too
_converter = cattrs.Converter()


@attrs.define
class ConfigFindings:
    """What reading a file has turned up."""

    faults: list[str] = attrs.Factory(list)
    warnings: list[str] = attrs.Factory(list)
    sources: dict[Key, str] = attrs.Factory(dict)
    """For each setting that the file decides, the key that did."""

    def take(self, other: "ConfigFindings", place: str) -> None:
        """Add the faults and warnings that were found in one place, each after its name."""
        self.faults += [f"{place}: {fault}" for fault in other.faults]
        self.warnings += [f"{place}: {warning}" for warning in other.warnings]

    def structure(self, value: object, kind: type[T], at: Key) -> T | None:
        """The value as that kind, or None once its faults have been noted."""
        try:
            return _converter.structure(value, kind)
        except (cattrs.BaseValidationError, ValueError) as error:
            self.faults.extend(_faults(error, at))
            return None


def dotted(key: Key) -> str:
    """A key as TOML spells it, safe to print."""
    parts = (printable(part if len(part) <= 100 else part[:99] + "…") for part in key)
    return ".".join(part if re.fullmatch(r"[\w-]+", part) else f'"{part}"' for part in parts)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a sentence that offers the nearest known word, if one is close."""
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower, n=1)
    return f"; did you mean {by_lower[close[0]]}?" if close else ""


def _is_value(kind: Any) -> bool:
    return get_origin(kind) is Annotated


def _is_table(kind: Any) -> bool:
    return attrs.has(kind) or get_origin(kind) is dict


@_converter.register_structure_hook_factory(_is_value)
def _value_hook(kind: Any) -> Callable[[Any, Any], Any]:
    read = get_args(kind)[1]
    return lambda value, _: read(value)


@_converter.register_structure_hook_factory(_is_table)
def _table_hook(kind: Any) -> Callable[[Any, Any], Any]:
    hook: Callable[[Any, Any], Any]
    if attrs.has(kind):
        hook = make_dict_structure_fn(
            kind, _converter, _cattrs_forbid_extra_keys=True, _cattrs_use_alias=True
        )
    else:
        hook = mapping_structure_factory(kind, _converter)

    def structure_table(value: object, _: object) -> Any:
        if not isinstance(value, dict):
            raise ValueError(f"must be a table of keys and values, not {kind_of(value)}")
        return hook(value, kind)

    return structure_table


def _faults(error: BaseException, at: Key) -> Iterator[str]:
    if isinstance(error, cattrs.BaseValidationError):
        for each in error.exceptions:
            yield from _faults(each, (*at, *_place(each)))
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = [field.alias for field in attrs.fields(error.cl)]
        for name in sorted(error.extra_fields):
            yield f"{dotted((*at, name))}: {_unknown(name, known)}"
    else:
        yield f"{dotted(at)}: {'is missing' if isinstance(error, KeyError) else error}"


def _place(error: BaseException) -> Iterator[str]:
    for note in getattr(error, "__notes__", ()):
        if isinstance(note, cattrs.AttributeValidationNote):
            yield note.name.removeprefix("_")
        elif isinstance(note, cattrs.IterableValidationNote):
            yield str(note.index)


def _unknown(name: str, known: list[str]) -> str:
    close = suggestion(name, known)
    if _SECRET.search(name) and "tokens" not in close:
        return (
            "a secret does not belong in this file; put it in an environment variable, "
            "and name that in the provider's api_key_env"
        )
    if name in _HOMES:
        return f"unknown key; did you mean {_HOMES[name]}.{name}?"
    return "unknown key" + (close or f"; the keys here are {', '.join(known)}")
