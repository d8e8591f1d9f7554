"""Dataclasses, TypedDicts and pydantic models, to and from JSON. Only this imports pydantic."""

import dataclasses
import functools
import operator
import sys
import types
import typing
from typing import TYPE_CHECKING, Any

from nursery_guard._util.text import one_line

if TYPE_CHECKING:
    import pydantic

MOST_FAULTS = 5


def is_record(kind: object) -> bool:
    """Whether it is a dataclass, a TypedDict or a pydantic model. This imports nothing."""
    if not isinstance(kind, type):
        return False
    # By their marks: `typing.is_typeddict` does not know the TypedDict of typing_extensions.
    marks = ("__required_keys__", "__pydantic_validator__")
    return dataclasses.is_dataclass(kind) or any(hasattr(kind, mark) for mark in marks)


def adapter_for(kind: Any) -> "pydantic.TypeAdapter[Any]":
    """Raises `TypeError` for a type that pydantic cannot take."""
    import pydantic

    try:
        if sys.version_info < (3, 12):
            kind = _backported(kind, ())
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
        adapter.json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise TypeError(f"{kind!r} cannot be described in JSON: {error}") from error
    return adapter


def faults_in_words(error: "pydantic.ValidationError", *, under: str = "") -> str:
    """The first few faults, each after the path to its value."""
    faults = []
    for fault in error.errors()[:MOST_FAULTS]:
        path = ".".join(str(step) for step in (under, *fault["loc"]) if step != "")
        faults.append(one_line(f"{path}: {fault['msg']}" if path else fault["msg"], 200))
    return "; ".join(faults)


def _backported(kind: Any, within: tuple[object, ...]) -> Any:
    """Replace each `typing.TypedDict` by that of typing_extensions, as pydantic asks on 3.11.

    This cannot reach into the fields of a dataclass, or a TypedDict that holds itself. For those,
    pydantic's own error says what to do.
    """
    import typing_extensions

    if typing.is_typeddict(kind) and kind not in within:
        fields = {}
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            field = _backported(hint, (*within, kind))
            if typing.get_origin(field) not in (typing.Required, typing.NotRequired):
                is_required = name in kind.__required_keys__
                field = field if is_required else typing.NotRequired[field]
            fields[name] = field
        backport = typing.cast(Any, typing_extensions.TypedDict)(kind.__name__, fields)
        backport.__doc__ = kind.__doc__
        return backport

    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    new_parts = tuple(_backported(part, within) for part in parts)
    if all(map(operator.is_, new_parts, parts)):
        return kind
    if origin is types.UnionType:
        return functools.reduce(operator.or_, new_parts)
    return origin[new_parts if len(new_parts) > 1 else new_parts[0]]
