"""From a parsed line to its event. Whatever is wrong with one is a ValueError."""

import functools
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, get_args

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn_from_attrs, override

from nursery_guard import Limits, State
from nursery_guard.approval import Answer
from nursery_guard.events import Event, Progress, Refused, StateChanged
from nursery_guard.trace._format import (
    KINDS,
    MAX_NUMBER,
    VERSION,
    content_fields,
    limit_column,
    load,
)

Row = dict[str, Any]
Hook = Callable[[Any, Any], Any]
"""As cattrs calls it: with a value, and the field's type."""


def decode(row: object) -> Event | None:
    """None for a kind that this release does not know."""
    if type(row) is not dict:
        raise _wrong("a row", "a JSON object", row)
    try:
        version = row["version"]
        if version != VERSION or version is True:
            raise _wrong_version(version)
        if type(kind := row["kind"]) is not str:
            raise _wrong("kind", "text", kind)
        return _reader(kind)(row) if kind in KINDS else None
    except KeyError as error:
        raise ValueError(f"the row has no {error}") from None


def _wrong(column: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"{column} must be {wanted}, not {reprlib.repr(value)}")


def _wrong_version(version: object) -> ValueError:
    if type(version) is int and VERSION < version <= MAX_NUMBER:
        return ValueError(
            f"the format is version {version}, and this release reads only version {VERSION}; "
            "upgrade nursery-guard"
        )
    return _wrong("version", str(VERSION), version)


@functools.cache
def _reader(name: str) -> Callable[[Row], Event]:
    kind = KINDS[name]
    structure: Callable[[Row], Event] = _structurer(kind)
    if kind is Progress:
        return lambda row: structure(row | {"partial": _partial(row)})
    if "limits" in attrs.fields_dict(kind):
        limits = _structurer(Limits, limit_column)
        return lambda row: structure(row | {"limits": limits(row)})
    if content := content_fields(kind):
        return lambda row: structure(row | {each: "" for each in content if row.get(each) is None})
    return structure


def _partial(row: Row) -> object:
    if (text := row.get("partial_json")) is None:
        return row.get("partial")
    try:
        return load(_exactly(str, "text", "it")(text, str).strip())
    except ValueError as error:
        raise ValueError(f"partial_json is not valid: {error}") from None


def _structurer(kind: type, column: Callable[[str], str] = str) -> Any:
    # A default would make up a time or a limit for a row that has none.
    later = {"budget_usd", "budget_tokens", "woken_by", "woken_by_run"}
    fields = [
        field if field.name in later else field.evolve(default=attrs.NOTHING)
        for field in attrs.fields(kind)
    ]
    overrides: dict[str, Any] = {}
    for field in fields:
        name = column(field.name)
        overrides[field.name] = override(rename=name, struct_hook=_hook(kind, field.type, name))
    converter = cattrs.Converter(detailed_validation=False)
    return make_dict_structure_fn_from_attrs(fields, kind, converter, **overrides)


def _hook(kind: type, annotation: object, column: str) -> Hook:
    """cattrs' own hooks coerce: they would take "5" or True for 5, and None for "None"."""
    if annotation is State:
        ended = kind is not StateChanged
        return _one_of([state for state in State if state.ended == ended], column)
    if (kind, column) == (Refused, "gate"):
        return _one_of([gate for part in get_args(annotation) for gate in get_args(part)], column)
    hooks: dict[object, Hook] = {
        str: _exactly(str, "text", column),
        bool: _exactly(bool, "true or false", column),
        int: _whole(column),
        float: _number(column, -MAX_NUMBER if column == "time" else 0),
        Answer: _one_of(Answer, column),
        Limits: lambda value, _: value,
        object: lambda value, _: value,
    }
    if annotation in hooks:
        return hooks[annotation]
    hook = hooks[get_args(annotation)[0]]  # the rest are `X | None`
    return lambda value, _: None if value is None else hook(value, _)


def _exactly(kind: type, wanted: str, column: str) -> Hook:
    def hook(value: Any, _: object) -> Any:
        if type(value) is kind:
            return value
        raise _wrong(column, wanted, value)

    return hook


def _whole(column: str) -> Hook:
    def hook(value: Any, _: object) -> int:
        if type(value) is float and value.is_integer():  # as pandas saves a column with gaps
            value = int(value)
        if type(value) is int and 0 <= value <= MAX_NUMBER:
            return value
        raise _wrong(column, "a whole number, at least 0 and below 2**63", value)

    return hook


def _number(column: str, low: int) -> Hook:
    def hook(value: Any, _: object) -> Any:
        if (type(value) is float or type(value) is int) and low <= value <= MAX_NUMBER:
            return value
        raise _wrong(column, f"a number, at least {'-2**63' if low else 0} and below 2**63", value)

    return hook


def _one_of(choices: Iterable[str], column: str) -> Hook:
    known = {str(choice): choice for choice in choices}

    def hook(value: Any, _: object) -> str:
        if type(value) is str and value in known:
            return known[value]
        raise _wrong(column, f"one of {', '.join(known)}", value)

    return hook
