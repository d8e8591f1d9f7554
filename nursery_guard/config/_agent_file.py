"""One agent in Markdown, as Claude Code and opencode keep them."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs

from nursery_guard._util.text import one_line
from nursery_guard.config._named_tables import AgentConfig
from nursery_guard.config._permissions import read_access
from nursery_guard.config._structure import ConfigFindings

T = TypeVar("T")

_UNSET = ("", "null", "~")
# Their key, and the request's field.
_SAMPLING = {
    "temperature": "temperature",
    "top_p": "top_p",
    "topP": "top_p",
    "top_k": "top_k",
    "topK": "top_k",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "seed": "seed",
    "max_tokens": "max_tokens",
    "maxTokens": "max_tokens",
}


@attrs.frozen
class AgentFile:
    """A file's front matter, in which every value is text, a list or a dict, and its body."""

    _keys: Mapping[str, Any]
    _body: str
    _found: ConfigFindings

    @property
    def is_disabled(self) -> bool:
        return any(self._keys.get(key) in ("true", "True") for key in ("disable", "disabled"))

    def name(self) -> str | None:
        return self._read(["name"], _name)

    def agent(self) -> AgentConfig:
        return AgentConfig(
            description=self._read(["description"], _description) or "",
            access=self._access(),
            model=self._read(["model"], _model),
            instructions=self._body.strip(),
            params=self._params(),
            fallback_models=self._read(["fallback_models"], _models) or (),
            max_turns=self._read(["maxTurns", "max_turns", "steps", "maxSteps"], _count),
        )

    def _read(self, spellings: Iterable[str], convert: Callable[[Any], T]) -> T | None:
        """The value of the first of these keys that is set. None if that is a fault, too."""
        for key in spellings:
            if self._keys.get(key, "") in _UNSET:
                continue
            try:
                return convert(self._keys[key])
            except ValueError as error:
                self._found.faults.append(f"{key}: {error}")
        return None

    def _access(self) -> frozenset[str]:
        try:
            access, withheld = read_access(self._keys)
        except ValueError as error:
            self._found.faults.append(str(error))
            return frozenset()
        if withheld:
            self._found.warnings.append(
                f"the agent gets no {' or '.join(withheld)} access, since "
                '"ask" and rules for single paths or commands cannot be enforced here; '
                "to give it, allow those tools outright"
            )
        return access

    def _params(self) -> dict[str, Any]:
        params: dict[str, Any] = {}
        # opencode's first version takes them at the top or in `options`, and its second in a body.
        for part in (self, self._part("options"), self._part("request")._part("body")):
            for key, field in _SAMPLING.items():
                number = part._read([key], _number)
                if number is not None:
                    params[field] = number
            effort = part._read(["reasoningEffort", "reasoning_effort"], _name)
            if effort is not None:
                params["reasoning_effort"] = effort
        return params

    def _part(self, key: str) -> "AgentFile":
        value = self._keys.get(key)
        return AgentFile(value if isinstance(value, dict) else {}, "", self._found)


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("must be one line of text")
    return value.strip()


def _description(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text; put it in quotes")
    return value.replace("\\n", "\n").strip()  # Claude Code spells line breaks so


def _model(value: object) -> str | None:
    model = _name(value).partition("#")[0]  # opencode puts a variant there, which no server knows
    return None if model.lower() in ("inherit", "") else model


def _models(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else re.findall(r"[^\s,]+", _name(value))
    names = (item.get("model") if isinstance(item, dict) else item for item in items)
    return tuple(filter(None, map(_model, names)))


def _number(value: object) -> float:
    if not isinstance(value, str):
        raise ValueError("must be a number")
    with contextlib.suppress(ValueError):
        if math.isfinite(float(value)):
            return int(value) if value.lstrip("-").isdigit() else float(value)
    raise ValueError(f'must be a number, not "{one_line(value, 12)}"')


def _count(value: object) -> int:
    number = _number(value)
    if number < 1 or number != int(number):
        raise ValueError("must be an integer of at least 1")
    return int(number)
