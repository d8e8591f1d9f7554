"""From an event to its line."""

import functools
import json
import math
import reprlib
import time
from collections.abc import Callable
from typing import Any

import attrs
import cattrs
from cattrs.gen import make_dict_unstructure_fn, override

from nursery_guard._observe.trace.schema import (
    KINDS,
    MAX_LINE,
    MAX_NUMBER,
    VERSION,
    content_fields,
    limit_column,
    load,
)
from nursery_guard._util.keys import Keys
from nursery_guard.approval import Answer
from nursery_guard.events import Event, LimitsChanged, Opened, Progress, State

Row = dict[str, Any]
MAX_TEXT = 100_000

_NAMES = {kind: name for name, kind in KINDS.items()}
# The output is ASCII, in which lone surrogates survive as escapes.
_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = MAX_TEXT
_repr.maxlist = _repr.maxtuple = _repr.maxdict = _repr.maxset = 20
_repr.maxlevel = 3


def encode(event: Event, root_id: str, content: bool, traced_apart: bool = False) -> bytes:
    """One line. Raises if a field of one of our own kinds holds what its type rules out."""
    kind = type(event)
    name = _NAMES.get(kind) or f"custom.{kind.__module__}.{kind.__qualname__}"
    timestamp = time.time_ns() // 1000 / 1e6
    row: Row = {"version": VERSION, "kind": name, "timestamp": timestamp, "root_id": _cut(root_id)}
    if kind in _NAMES:
        row |= _own_columns(event, content)
    else:
        row |= _custom_columns(event, content)
    if traced_apart:
        row["traced_apart"] = True
    line = _json.encode(row)
    if len(line) > MAX_LINE:
        raise ValueError(f"its row is longer than the limit of {MAX_LINE:,} bytes")
    return f"{line}\n".encode()


def _own_columns(event: Event, content: bool) -> Row:
    kind: type = type(event)
    row = _unstructurer(kind, content)(event)
    if isinstance(event, Progress):
        partial = row.pop("partial", None)
        if partial is not None:
            text, is_json = _as_text(partial)
            row["partial_json" if is_json else "partial"] = text
    elif isinstance(event, Opened | LimitsChanged):
        for name, limit in row.pop("limits").items():
            row[limit_column(name)] = _capped(limit) if isinstance(limit, int | float) else limit
    return row


def _custom_columns(event: Event, content: bool) -> Row:
    """The prefix keeps a field called `kind` or `count` out of our columns."""
    hidden = set() if content else content_fields(type(event))
    base: type = Event
    return _unstructurer(base, content)(event) | {
        f"custom_{field.name}": _custom_value(event, field.name)
        for field in attrs.fields(type(event))
        if field.name not in attrs.fields_dict(Event) and field.name not in hidden
    }


@functools.cache
def _unstructurer(kind: type[Event], content: bool) -> Callable[[Event], Row]:
    hooks: dict[object, Callable[[Any], object]] = {
        str: _cut,
        str | None: lambda text: text and _cut(text),
        int: _capped,
        int | None: lambda number: number and _capped(number),
        float: _capped,
        float | None: lambda number: number and _capped(number),
        State: str,
        Answer | None: lambda answer: answer,
        object: lambda value: value,
    }
    hidden = set() if content else content_fields(kind)
    overrides: dict[str, Any] = {
        field.name: override(omit=field.name in hidden, unstruct_hook=hooks.get(field.type))
        for field in attrs.fields(kind)
    }
    return make_dict_unstructure_fn(kind, cattrs.Converter(), **overrides)


def _capped(number: float) -> float:
    return MAX_NUMBER if number > MAX_NUMBER else number


def _cut(text: str) -> str:
    """Both ends are kept, since a partial result grows at its end."""
    text = Keys().hide(text)  # before a cut can halve a secret
    if len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2
    return f"{text[:half]}[… {len(text) - MAX_TEXT:,} characters left out …]{text[-half:]}"


def _custom_value(event: Event, name: str) -> object:
    try:
        return _scalar(getattr(event, name, None))
    except BaseException:  # whatever a user's object raises, it must not cost the row
        return "<unreadable>"


def _scalar(value: object) -> object:
    if isinstance(value, int) and abs(value) <= MAX_NUMBER:
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return None if value is None else _as_text(value)[0]


def _as_text(value: object) -> tuple[str, bool]:
    """Any object as text of a bounded length, and whether that text is JSON."""
    try:
        if isinstance(value, str):
            return _cut(value), False
        text = _as_json(value)
        if text is not None:
            return text, True
        return _cut(_repr.repr(value)), False
    except BaseException:  # whatever a user's __repr__ raises, it must not cost the row
        return f"<{type(value).__qualname__}>", False


def _as_json(value: object) -> str | None:
    """Piece by piece, so as to give up early on a huge value."""
    text = ""
    try:
        for piece in _json.iterencode(value):
            text += piece
            if len(text) > MAX_TEXT:
                return None
        text = Keys().hide(text)
        load(text)  # the reader must be able to take it
    except (TypeError, ValueError, RecursionError):
        return None
    return text
