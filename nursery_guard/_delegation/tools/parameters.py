"""A function's parameters as a JSON schema, and a model's JSON as its arguments."""

import copy
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import attrs

from nursery_guard._util.adapters import adapter_for, faults_in_words, is_record
from nursery_guard._util.interrupts import call_user
from nursery_guard._util.text import encodable, escape, one_line

if TYPE_CHECKING:
    import pydantic

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_WRONG_TYPE = {"string_type", "int_type", "float_type", "bool_type", "list_type", "literal_error"}
"""The faults of pydantic that the schema's own words explain."""


@attrs.frozen
class Parameter:
    name: str
    kind: Any
    required: bool
    schema: dict[str, Any]
    field: "pydantic.fields.FieldInfo | None" = None
    """The `Field(...)` that stands where the function's default would."""

    @functools.cached_property
    def _adapter(self) -> "pydantic.TypeAdapter[Any]":
        """Made on first use, since most of a toolset's parameters are never given."""
        return adapter_for(self.kind)

    def parse(self, value: object) -> object:
        """Raises a ValueError that names the fault."""
        import pydantic

        try:
            text = json.dumps(_tidied(value), allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise self._wrong_type() from None
        try:
            # As JSON, since only then does strict mode take an object for a dataclass.
            return call_user(self._adapter.validate_json, text, strict=True)
        except pydantic.ValidationError as error:
            if error.errors()[0]["type"] in _WRONG_TYPE and not _holds_a_record(self.kind):
                raise self._wrong_type() from None
            raise ValueError(escape(faults_in_words(error, under=self.name))) from None

    def _wrong_type(self) -> ValueError:
        if _holds_a_record(self.kind):
            return ValueError(f"{self.name} must be plain JSON, with finite numbers")
        return ValueError(f"{self.name} must be {_in_words(self.schema)}")


def _tidied(value: object) -> object:
    """JSON Schema takes 5.0 for an integer, and a lone surrogate for text. Pydantic does not."""
    match value:
        case float() if value.is_integer() and abs(value) < 2**63:
            return int(value)
        case str():
            return encodable(value)
        case list():
            return [_tidied(item) for item in value]
        case dict():
            return {key: _tidied(item) for key, item in value.items()}
    return value


def parameters_of(fn: Callable[..., object]) -> dict[str, Parameter]:
    """All but the first, which is the session."""
    parameters = list(inspect.signature(fn, eval_str=True).parameters.values())
    if not parameters:
        raise TypeError(f"fn must take the session as its first argument, and {fn!r} takes none")
    return {each.name: _parameter(each) for each in parameters[1:]}


def _parameter(given: inspect.Parameter) -> Parameter:
    name, kind, required = given.name, given.annotation, given.default is given.empty
    if given.kind not in (given.POSITIONAL_OR_KEYWORD, given.KEYWORD_ONLY):
        raise TypeError(f"parameter {name!r} of a tool must be one that is passed by name")
    field = None
    if type(given.default).__module__ == "pydantic.fields":  # as in `usd: int = Field(le=5)`
        field = given.default
        kind, required = Annotated[kind, _without_default(field)], field.is_required()
    has_record = _holds_a_record(kind)
    try:
        schema = _schema(kind, name)
    except (KeyError, IndexError, TypeError) as error:
        raise TypeError(
            f"parameter {name!r} of a tool must be annotated as str, int, float, bool, a Literal "
            "of strings, a dataclass, a TypedDict, a pydantic model or a list of those, "
            f"with `| None` or without{f'. {error}' if has_record else ''}"
        ) from None
    return Parameter(name, kind, required, schema, field)


def _without_default(field: "pydantic.fields.FieldInfo") -> "pydantic.fields.FieldInfo":
    """Pydantic warns of a default in the annotation of anything but a record's field."""
    import pydantic

    bare: pydantic.fields.FieldInfo = pydantic.Field(description=field.description)
    bare.metadata = field.metadata
    return bare


def _holds_a_record(kind: object) -> bool:
    return is_record(kind) or any(map(_holds_a_record, typing.get_args(kind)))


def _schema(kind: Any, name: str) -> dict[str, Any]:
    """What a record refers to is under "$defs", named for the parameter so that none can clash."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        about = " ".join(part for part in parts if isinstance(part, str))
        schema = _schema(parts[0], name)
        if not all(isinstance(part, str) for part in parts[1:]):
            schema |= _constraints(kind)
        return schema | ({"description": about} if about else {})
    if origin in (typing.Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
        return _schema(next(part for part in parts if part is not types.NoneType), name)
    if origin is Literal and all(isinstance(part, str) for part in parts):
        return {"type": "string", "enum": list(parts)}
    if origin is list:
        items = _schema(parts[0], name)
        definitions = {"$defs": items.pop("$defs")} if "$defs" in items else {}
        return {"type": "array", "items": items, **definitions}
    if is_record(kind):
        return adapter_for(kind).json_schema(ref_template=f"#/$defs/{name}_{{model}}")
    return {"type": _JSON_TYPES[kind]}


def _constraints(kind: Any) -> dict[str, Any]:
    """What an annotation such as `Field(le=5)` adds to the schema of its type."""
    schema = adapter_for(kind).json_schema()
    schema = schema.pop("anyOf", [{}])[0] | schema  # the other choice is None
    from_the_type = ("items", "properties", "additionalProperties", "$defs", "$ref")
    return {key: value for key, value in schema.items() if key not in from_the_type}


def schema_of(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """A new copy each time, which the caller may change."""
    properties, definitions = {}, {}
    for name, parameter in parameters.items():
        properties[name] = _copy_of(parameter)
        for model, definition in properties[name].pop("$defs", {}).items():
            definitions[f"{name}_{model}"] = definition
    schema = {
        "type": "object",
        "properties": properties,
        "required": [name for name, each in parameters.items() if each.required],
        "additionalProperties": False,
    }
    return schema | {"$defs": definitions} if definitions else schema


def _copy_of(parameter: Parameter) -> dict[str, Any]:
    """Schemas are made for every request, and most are flat, so most need no deep copy."""
    schema = parameter.schema
    is_flat = all(isinstance(value, str) for value in schema.values())
    return dict(schema) if is_flat else copy.deepcopy(schema)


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
                arguments[name] = parameter.parse(given[name])
            except ValueError as fault:
                faults.append(str(fault))
        elif parameter.required:
            faults.append(f"{name} is missing")
        elif parameter.field is not None:
            arguments[name] = parameter.field.get_default(call_default_factory=True)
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
