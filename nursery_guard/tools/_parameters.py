"""A function's parameters as a JSON schema, and a model's JSON as its arguments."""

import inspect
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import attrs
import cattrs

from nursery_guard._util.text import encodable, escape, one_line

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def _strictly(value: Any, kind: Any) -> object:
    """Left alone, cattrs would make `True` of "false", and a list of a string's letters."""
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise TypeError
    return encodable(value) if isinstance(value, str) else value


def _is_list(kind: object) -> bool:
    return typing.get_origin(kind) is list


def _list(value: Any, kind: type) -> list[object]:
    _strictly(value, list)
    return [_converter.structure(item, typing.get_args(kind)[0]) for item in value]


_converter = cattrs.Converter()
for _kind in _JSON_TYPES:
    _converter.register_structure_hook(_kind, _strictly)
_converter.register_structure_hook_func(_is_list, _list)


def _schema(kind: Any) -> dict[str, Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        about = " ".join(part for part in parts if isinstance(part, str))
        return _schema(parts[0]) | ({"description": about} if about else {})
    if origin in (typing.Union, types.UnionType) and parts[1:] == (types.NoneType,):
        return _schema(parts[0])
    if origin is Literal and all(isinstance(part, str) for part in parts):
        return {"type": "string", "enum": list(parts)}
    if origin is list:
        return {"type": "array", "items": _schema(parts[0])}
    return {"type": _JSON_TYPES[kind]}


@attrs.frozen
class Parameter:
    kind: Any
    required: bool


def parameters_of(fn: Callable[..., object]) -> dict[str, Parameter]:
    """All but the first, which is the session."""
    parameters = list(inspect.signature(fn, eval_str=True).parameters.values())
    if not parameters:
        raise TypeError(f"fn must take the session as its first argument, and {fn!r} takes none")
    for each in parameters[1:]:
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"parameter {each.name!r} of a tool must be one that is passed by name")
        try:
            _schema(each.annotation)
        except (KeyError, TypeError):
            raise TypeError(
                f"parameter {each.name!r} of a tool must be annotated as str, int, float, bool, "
                "a Literal of strings or a list of those, with `| None` or without"
            ) from None
    return {p.name: Parameter(p.annotation, p.default is p.empty) for p in parameters[1:]}


def schema_of(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: _schema(each.kind) for name, each in parameters.items()},
        "required": [name for name, each in parameters.items() if each.required],
        "additionalProperties": False,
    }


def arguments_for(parameters: Mapping[str, Parameter], given: object) -> dict[str, Any]:
    """Raises a ValueError that names every fault. A null is an argument left out."""
    if isinstance(given, str):
        try:
            given = json.loads(given.strip() or "{}", strict=False)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"they are not valid JSON ({one_line(str(error), 100)})") from None
    if not isinstance(given, Mapping | None):
        raise ValueError("they must be one JSON object")
    given = {name: value for name, value in (given or {}).items() if value is not None}
    unknown = [name for name in given if name not in parameters]
    faults = [f"there is no {quoted(name)}" for name in unknown[:5]]
    arguments = {}
    for name, parameter in parameters.items():
        if name in given:
            try:
                arguments[name] = _converter.structure(given[name], parameter.kind)
            except Exception:  # cattrs raises a bare Exception for a Literal
                faults.append(f"{name} must be {_in_words(_schema(parameter.kind))}")
        elif parameter.required:
            faults.append(f"{name} is missing")
    if faults:
        raise ValueError("; ".join(faults))
    return arguments


def _in_words(schema: Mapping[str, Any]) -> str:
    if "enum" in schema:
        return f"one of {', '.join(schema['enum'])}"
    if "items" in schema:
        return f"an array, with each item {_in_words(schema['items'])}"
    return "an integer" if schema["type"] == "integer" else f"a {schema['type']}"


def quoted(word: object) -> str:
    """A model's own word, fit to be said back to it."""
    return f"'{escape(one_line(str(word), 60))}'"
