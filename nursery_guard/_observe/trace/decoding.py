"""From a parsed line to its event. Whatever is wrong with one is a ValueError."""

import functools
import reprlib
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn_from_attrs, override

from nursery_guard import Limits, State
from nursery_guard._observe.trace.schema import (
    ALWAYS_WRITTEN,
    KINDS,
    MAX_NUMBER,
    VERSION,
    content_fields,
    limit_column,
    load,
)
from nursery_guard.approval import Answer
from nursery_guard.events import Event, Progress, StateChanged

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
        kind = row["kind"]
        if type(kind) is not str:
            raise _wrong("kind", "text", kind)
        return _reader(kind)(row) if kind in KINDS else None
    except KeyError as error:
        raise ValueError(f"the row has no {error}") from None


def root_id_in(row: Row) -> str | None:
    """None for a row from before that column was added."""
    root_id = row.get("root_id")
    if root_id is not None and type(root_id) is not str:
        raise _wrong("root_id", "text", root_id)
    return root_id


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


def _structurer(kind: type, column_of: Callable[[str], str] = str) -> Any:
    converter = cattrs.Converter(detailed_validation=False)
    fields = []
    overrides: dict[str, Any] = {}
    for field in attrs.fields(kind):
        column = column_of(field.name)
        hook = _hook(kind, field.type, column) or _by_cattrs(converter, column)
        if column in ALWAYS_WRITTEN:
            field = field.evolve(default=attrs.NOTHING)
        elif field.default is not attrs.NOTHING and NoneType not in get_args(field.type):
            hook = _null_as_default(field.default, hook)
        fields.append(field)
        overrides[field.name] = override(rename=column, struct_hook=hook)
    return make_dict_structure_fn_from_attrs(fields, kind, converter, **overrides)


def _hook(kind: type, annotation: object, column: str) -> Hook | None:
    """cattrs' own hooks coerce: they would take "5" or True for 5, and None for "None"."""
    if column in ("limits", "partial"):  # `_reader` has already made these
        return lambda value, _: value
    if annotation is State:
        ended = kind is not StateChanged
        return _one_of([state for state in State if state.ended == ended], column)
    choices = _literals(annotation)
    if choices:
        return _one_of(choices, column)
    hooks: dict[object, Hook] = {
        str: _exactly(str, "text", column),
        bool: _exactly(bool, "true or false", column),
        int: _whole(column),
        float: _number(column, -MAX_NUMBER if column == "time" else 0),
        Answer: _one_of(Answer, column),
    }
    match get_args(annotation):
        case (inner, last) if last is NoneType and inner in hooks:
            return lambda value, _: None if value is None else hooks[inner](value, _)
    return hooks.get(annotation)


def _literals(annotation: object) -> list[str]:
    """The choices of a `Literal`, or of a union of them. Any other type has none."""
    parts = [annotation] if get_origin(annotation) is Literal else get_args(annotation)
    if all(get_origin(part) is Literal for part in parts):
        return [choice for part in parts for choice in get_args(part)]
    return []


def _by_cattrs(converter: cattrs.Converter, column: str) -> Hook:
    def hook(value: Any, annotation: Any) -> Any:
        try:
            return converter.structure(value, annotation)
        except Exception:
            raise _wrong(column, str(annotation), value) from None

    return hook


def _null_as_default(default: Any, hook: Hook) -> Hook:
    """pandas fills in nulls when it saves older rows together with newer ones."""
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        default = default.factory()
    return lambda value, annotation: default if value is None else hook(value, annotation)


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
