"""One agent, from the keys with which another agent tool defines it."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from nursery_guard._policy.config.restrictions import ANY, Rule, read_rules, unknown_restrictions
from nursery_guard._policy.config.rights import access_from, delegates_from
from nursery_guard._policy.config.structure import ConfigFindings
from nursery_guard._policy.config.tables import AgentConfig
from nursery_guard._util.text import one_line

T = TypeVar("T")

_UNSET = ("", "null", "~")
_EFFORT = ("reasoningEffort", "reasoning_effort", "model_reasoning_effort")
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
class AgentDefinition:
    """An agent's keys, in which every value is text, a list or a dict, and its instructions."""

    _keys: Mapping[str, Any]
    _body: str
    _found: ConfigFindings
    _earlier_rules: Sequence[Rule] = ()
    """Those that hold unless the keys override them."""

    @property
    def is_disabled(self) -> bool:
        return self._says("disable", "true") or self._says("disabled", "true")

    @property
    def is_for_models(self) -> bool:
        """Copilot keeps some agents for people to start, and some of Gemini CLI's are servers."""
        return not (
            self._says("disable-model-invocation", "true")
            or self._says("infer", "false")
            or self._says("kind", "remote")
        )

    def name(self) -> str | None:
        return self._read(["name"], _name)

    def agent(self) -> AgentConfig:
        """The agent without its `delegates`, which depend on the other agents."""
        model, *other_models = self._read(["model"], _first_and_other_models) or [None]
        minutes = self._read(["timeout_mins"], _above_zero)
        return AgentConfig(
            description=self._read(["description"], _description) or "",
            access=self._access(),
            model=model,
            instructions=self._body.strip(),
            params=self._params(),
            fallback_models=(
                *filter(None, other_models),
                *(self._read(["fallback_models"], _models) or ()),
            ),
            max_turns=self._read(["maxTurns", "max_turns", "steps", "maxSteps"], _count),
            timeout=minutes and minutes * 60,
        )

    def delegates(self, within_access: Mapping[str, bool]) -> tuple[str, ...] | None:
        """Call this only if `agent` found no fault. The argument is as for `delegates_from`."""
        return delegates_from(self._rules(), self._listed_agents(), within_access)

    def _says(self, key: str, word: str) -> bool:
        return str(self._keys.get(key)).lower() == word

    def _rules(self) -> list[Rule]:
        return [*self._earlier_rules, *read_rules(self._keys)]

    def _listed_agents(self) -> list[str] | None:
        names = self._read(["delegates", "agents"], _names)
        return None if names is None or ANY in names else names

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
        self._listed_agents()  # for its faults
        try:
            access, warnings = access_from(self._rules(), unknown_restrictions(self._keys))
        except ValueError as error:
            self._found.faults.append(str(error))
            return frozenset()
        self._found.warnings += warnings
        return access

    def _params(self) -> dict[str, Any]:
        params: dict[str, Any] = {}
        # opencode's first version takes them at the top or in `options`, and its second in a body.
        for part in (self, self._part("options"), self._part("request")._part("body")):
            for key, field in _SAMPLING.items():
                number = part._read([key], _number)
                if number is not None:
                    params[field] = number
            effort = part._read(_EFFORT, _name)
            if effort is not None:
                params["reasoning_effort"] = effort
        return params

    def _part(self, key: str) -> "AgentDefinition":
        value = self._keys.get(key)
        return AgentDefinition(value if isinstance(value, dict) else {}, "", self._found)


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("must be one line of text")
    return value.strip()


def _names(value: object) -> list[str]:
    return list(map(_name, value if isinstance(value, list) else _name(value).split(",")))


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


def _first_and_other_models(value: object) -> Sequence[str | None]:
    return _models(value) if isinstance(value, list) else [_model(value)]


def _number(value: object) -> float:
    if not isinstance(value, str):
        raise ValueError("must be a number")
    with contextlib.suppress(ValueError):
        if math.isfinite(float(value)):
            return int(value) if value.lstrip("-").isdigit() else float(value)
    raise ValueError(f'must be a number, not "{one_line(value, 12)}"')


def _above_zero(value: object) -> float:
    number = _number(value)
    if number <= 0:
        raise ValueError("must be a number above 0")
    return number


def _count(value: object) -> int:
    number = _number(value)
    if number < 1 or number != int(number):
        raise ValueError("must be an integer of at least 1")
    return int(number)
