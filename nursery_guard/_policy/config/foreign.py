"""Other agent tools' JSON settings, translated into our own tables."""

import math
from typing import Annotated, Any

from nursery_guard import Limits
from nursery_guard._policy.config import values as v
from nursery_guard._policy.config.structure import EMPTY, ConfigFindings, Key, dotted, suggestion
from nursery_guard._policy.config.syntax import MAX_KEYS, parse_json
from nursery_guard._util.checks import MAX_DEPTH

RAISE_BREADTH = "to use them all, raise the breadth, as with --breadth"

_SECTION = "background_task"
_BELOW_THE_ROOT = ("maxDepth", "subagent_depth")
"""These count the root as 0, and we count it as 1."""

_Permits = Annotated[int, v.number("an integer of at least 0 (0 is unlimited)", whole=True)]
_Milliseconds = Annotated[float, v.number("at least 60000 milliseconds", 60_000)]
_Levels = Annotated[int, v.number("an integer of at least 0", whole=True)]
_Number = Annotated[float, v.number("a number", -math.inf, math.inf)]

# Their key: what it must be, and our setting.
_KEYS: dict[Key, tuple[Any, Key]] = {
    (_SECTION, "maxBackgroundAgents"): (v.Count, ("capacity", "total")),
    (_SECTION, "defaultConcurrency"): (v.Count, ("capacity", "default")),
    (_SECTION, "providerConcurrency"): (dict[v.ProviderName, _Permits], ("capacity", "providers")),
    (_SECTION, "modelConcurrency"): (dict[v.Name, _Permits], ("capacity", "models")),
    (_SECTION, "maxDepth"): (v.Count, ("limits", "depth")),
    (_SECTION, "maxDescendants"): (v.Count, ("limits", "live")),
    (_SECTION, "staleTimeoutMs"): (_Milliseconds, ("clocks", "stale_after")),
    (_SECTION, "messageStalenessTimeoutMs"): (_Milliseconds, ("clocks", "first_heartbeat")),
    (_SECTION, "syncPollTimeoutMs"): (_Milliseconds, ("clocks", "task_timeout")),
    ("experimental", "subagent_max_depth"): (_Number, ("limits", "depth")),
    ("experimental", "subagent_depth"): (_Levels, ("limits", "depth")),
    ("subagent_depth",): (_Levels, ("limits", "depth")),
    ("maxSubagents",): (v.Count, ("limits", "live")),
    ("maxMonitors",): (v.Count, ("limits", "monitors")),
}

# Their key: its value when absent, and the top-level key that brings that default into force.
_IMPLIED: dict[Key, tuple[int, str]] = {
    (_SECTION, "staleTimeoutMs"): (180_000, _SECTION),
    (_SECTION, "messageStalenessTimeoutMs"): (1_800_000, _SECTION),
    (_SECTION, "syncPollTimeoutMs"): (1_800_000, _SECTION),
    ("maxSubagents",): (4, "maxMonitors"),
    ("maxMonitors",): (3, "maxSubagents"),
}


def translate(text: str, found: ConfigFindings) -> dict[str, Any]:
    """The document that our own file would hold for the same settings."""
    document = parse_json(text)
    _check_section(document.get(_SECTION, {}), found)
    if document.get("agent"):
        found.warnings.append("agent: is read only if the file is also given as --agents")
    ours: dict[str, Any] = {}
    for key, (kind, (table, name)) in _KEYS.items():
        holder = document.get(key[0]) if len(key) > 1 else document
        if isinstance(holder, dict) and key[-1] in holder:
            value, source = found.structure(holder[key[-1]], kind, key), dotted(key)
        elif key in _IMPLIED and _IMPLIED[key][1] in document:
            value, source = _IMPLIED[key][0], f"default for {dotted(key)}"
        else:
            continue
        if value is None:
            continue
        if kind is _Milliseconds:
            value /= 1000
        elif name == "depth":
            value = _depth(key, value, found)
        elif isinstance(value, dict):
            value = {pool: permits or "unlimited" for pool, permits in value.items()}
        settings = ours.setdefault(table, {})
        if name not in settings or value < settings[name]:
            settings[name], found.sources[table, name] = value, source
    if not document:
        found.warnings.append(EMPTY)
    elif not ours:
        found.warnings.append("no key here is one that we read, so the defaults apply")
    _check_breadth(ours, found)
    return ours


def _check_breadth(ours: dict[str, Any], found: ConfigFindings) -> None:
    """Other tools have no limit like our breadth, so their users do not expect it to bind."""
    capacity, breadth = ours.get("capacity", {}), Limits().breadth
    pools = [
        (math.inf if permits == "unlimited" else permits, ("capacity", name))
        for name in ("providers", "models")
        for permits in capacity.get(name, {}).values()
    ]
    if "default" in capacity:
        pools.append((capacity["default"], ("capacity", "default")))
    bounds = [max(pools)] if pools else []
    for table, name in (("capacity", "total"), ("limits", "live")):
        if name in ours.get(table, {}):
            bounds.append((ours[table][name], (table, name)))
    if not bounds or breadth is None:
        return
    at_once, setting = min(bounds)
    if at_once > breadth:
        allowed = "any number of" if at_once == math.inf else at_once
        found.warnings.append(
            f"{found.sources[setting]}: allows {allowed} subagents at once, but by default "
            f"one agent may have only {breadth}; {RAISE_BREADTH}"
        )


def _check_section(section: object, found: ConfigFindings) -> None:
    if not isinstance(section, dict):
        found.faults.append(f"{_SECTION}: must be an object, not {v.kind_of(section)}")
        return
    tables = [value for value in section.values() if isinstance(value, dict)]
    if len(section) + sum(map(len, tables)) > MAX_KEYS:
        raise ValueError(f"{_SECTION}: has more than the limit of {MAX_KEYS:,} keys")
    known = [key[1] for key in _KEYS if key[0] == _SECTION]
    found.warnings.extend(
        f"{dotted((_SECTION, name))}: unknown key, ignored{suggestion(name, known)}"
        for name in section
        if name not in known
    )


def _depth(key: Key, value: float, found: ConfigFindings) -> int:
    levels = value + 1 if key[-1] in _BELOW_THE_ROOT else value
    if levels >= MAX_DEPTH + 1:
        found.warnings.append(f"{dotted(key)}: cut to {MAX_DEPTH} levels, counting the root")
    return int(max(1, min(levels, MAX_DEPTH)))
