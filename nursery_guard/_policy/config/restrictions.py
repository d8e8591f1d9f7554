"""From each way in which an agent's file restricts it, to one list of rules about tools."""

import difflib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from nursery_guard._policy.config.tool_names import (
    KNOWN_TOOLS,
    MAIN_TOOLS,
    OTHER_TOOLS,
    TASK,
    usual_name,
)

ANY = "*"

# Each rule is matched against every tool, or against every agent.
MAX_RULES = 1000
MAX_TASK_RULES = 100
MAX_RULE_LENGTH = 1000

_EFFECTS = {"allow": "allow", "true": "allow", "ask": "ask", "deny": "deny", "false": "deny"}
# As in `Read, Bash(git diff:*)`.
_LISTED_TOOL = re.compile(r"""([^\s,;()\[\]"']++)(?:\(([^)]*+)\)?)?""")
_RESTRICTING_WORD = re.compile(
    r"tool(s|sets?)?|permissions?|sandbox|access|restrict\w*|forbid\w*|blocked"
    r"|(dis)?allow(ed|list)?|den(y|ied|ylist)|excluded?"
)


class Rule(NamedTuple):
    tools: str
    """A tool's usual name, or a pattern."""
    effect: str
    """One of "allow", "ask" and "deny"."""
    resources: str = ANY
    """The paths, commands or agents that it is for."""


def read_rules(keys: Mapping[str, Any]) -> list[Rule]:
    """The rules of these keys, where later ones override earlier ones.

    Raises ValueError for a restriction that cannot be read, since skipping it would give more.
    """
    rules: list[Rule] = []
    for form, read in _FORMS.items():
        for key in (key for key in keys if _form_of(key) == form):
            try:
                rules.extend(read(keys[key]))
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
    if len(rules) > MAX_RULES or sum(TASK in tools_in(each) for each in rules) > MAX_TASK_RULES:
        raise ValueError(
            f"there are more than the limit of {MAX_RULES:,} rules about tools, "
            f"or {MAX_TASK_RULES} about starting agents"
        )
    return rules


def tools_in(rule: Rule) -> frozenset[str]:
    """The known tools that a rule is about. Raises ValueError if it is too long to be matched."""
    if len(rule.tools) + len(rule.resources) > MAX_RULE_LENGTH:
        raise ValueError(f"a rule is longer than the limit of {MAX_RULE_LENGTH:,} characters")
    return _tools_matching(rule.tools) if is_pattern(rule.tools) else KNOWN_TOOLS & {rule.tools}


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


@functools.lru_cache(2 * MAX_RULES)
def _tools_matching(pattern: str) -> frozenset[str]:
    return frozenset(tool for tool in KNOWN_TOOLS if fnmatchcase(tool, pattern))


def is_restriction(key: str) -> bool:
    """Whether a key is a restriction that we read, or is named like one."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
    return (
        _form_of(key) in _FORMS
        or "readonly" in "".join(words)
        or ("mcp" not in words and any(map(_RESTRICTING_WORD.fullmatch, words)))
        or bool(difflib.get_close_matches(_form_of(key)[:40], _FORMS, n=1, cutoff=0.85))
    )


def unknown_restrictions(keys: Mapping[str, Any]) -> Iterator[str]:
    """The keys that seem to restrict the agent, in a way that we do not read."""
    for key, value in keys.items():
        if _form_of(key) in _FORMS:
            continue
        word = _form_of(value) if isinstance(value, str) else None
        names_a_tool = usual_name(key) in KNOWN_TOOLS or key.lower() in MAIN_TOOLS
        is_denial = names_a_tool and word in ("deny", "ask", "false", "no", "off")
        if is_denial or is_restriction(key) or (key, word) == ("mode", "readonly"):
            yield key
        elif isinstance(value, dict) and "mcp" not in key.lower():
            yield from (f"{key}.{inner}" for inner in value if is_known_restriction(inner))


def is_known_restriction(key: str) -> bool:
    """Whether a key would restrict the agent if it stood in the right place."""
    return _form_of(key) in _FORMS and key != "hooks"  # which most often restrict nothing


def _form_of(key: str) -> str:
    return re.sub("[-_ ]", "", key.lower())


def _tools(value: object) -> Iterator[Rule]:
    """Most programs list all that an agent may use. opencode switches single tools on or off."""
    if isinstance(value, dict):
        for tool, effect in value.items():
            yield Rule(usual_name(tool), _effect(effect))
    else:
        yield Rule(ANY, "deny")
        yield from _listed(value, "allow")


def _disallowed_tools(value: object) -> Iterator[Rule]:
    return _listed(value, "deny")


def _listed(value: object, effect: str) -> Iterator[Rule]:
    for item in value if isinstance(value, list) else [value]:
        # Text with a colon in it is opencode's table, with a slip that kept it from being YAML.
        if not isinstance(item, str) or re.search(r":\s*+(?:true|false)\b", item):
            raise ValueError("must be a list such as Read, Grep or a table such as bash: false")
        if isinstance(value, list) and "/" in item and not re.search("[(,]", item):
            yield Rule(usual_name(item), effect)  # a server's name may hold spaces
            continue
        for written, resources in _LISTED_TOOL.findall(item):
            tool = usual_name(written)
            agents = re.findall(r"[^\s,][^,]*+", resources) if tool == TASK else []
            for each in agents or [resources or ANY]:
                yield Rule(tool, effect, each.strip())


def _permission(value: object) -> Iterator[Rule]:
    """opencode has an effect for all tools, a table by tool and resource, or a list of rules."""
    if isinstance(value, list):
        for rule in value:
            parts = rule if isinstance(rule, dict) else {}
            action, resources = parts.get("action"), parts.get("resource", ANY)
            if not (isinstance(action, str) and isinstance(resources, str)):
                raise ValueError("each rule must have an action, a resource and an effect")
            yield from _for_action(action, _effect(parts.get("effect")), resources)
    elif isinstance(value, dict):
        for action, effects in value.items():
            by_resource = effects if isinstance(effects, dict) else {ANY: effects}
            for resources, effect in by_resource.items():
                yield from _for_action(action, _effect(effect), resources)
    elif value:
        yield Rule(ANY, _effect(value))


def _for_action(action: str, effect: str, resources: str) -> Iterator[Rule]:
    """opencode's `edit` covers every tool that writes, and its shell has had two names."""
    action = usual_name(action)
    kind = {"edit": "write", "bash": "shell", "shell": "shell"}.get(action)
    for tool in (*MAIN_TOOLS[kind], *OTHER_TOOLS[kind]) if kind else [action]:
        yield Rule(tool, effect, resources)


def _effect(value: object) -> str:
    if not isinstance(value, str) or value.lower() not in _EFFECTS:
        raise ValueError(
            'each value must be allow, ask, deny, true or false; a key such as "*" needs quotes'
        )
    return _EFFECTS[value.lower()]


def _hooks(value: object) -> Iterator[Rule]:
    """A hook that Claude Code runs before a tool may refuse some of its uses."""
    if not isinstance(value, dict):
        value = {"PreToolUse": [{}]} if "PreToolUse" in str(value) else {}
    hooks: object = value.get("PreToolUse") or []
    for hook in hooks if isinstance(hooks, list) else [hooks]:
        matcher = str(hook.get("matcher", "")) if isinstance(hook, dict) else ""
        for tool in re.findall(r"[\w*]+", matcher.replace(".*", ANY)) or [ANY]:
            yield Rule(usual_name(tool), "deny", "what the hook refuses")


def _modes(denials: Mapping[str, str]) -> Callable[[object], Iterator[Rule]]:
    """The reader of a key whose value is one of these modes, each with the actions it denies."""
    by_lower = {mode.lower(): actions for mode, actions in denials.items()} | {"": ""}

    def read(value: object) -> Iterator[Rule]:
        if not isinstance(value, str) or value.lower() not in by_lower:
            raise ValueError(f"must be one of {', '.join(denials)}")
        return _permission(dict.fromkeys(by_lower[value.lower()].split(), "deny"))

    return read


_CLAUDE_MODES = ("default", "manual", "acceptEdits", "auto", "dontAsk", "bypassPermissions")

# In the order in which they override each other. Case, spaces, "-" and "_" do not count in a key.
_FORMS: dict[str, Callable[[object], Iterator[Rule]]] = {
    "tools": _tools,
    "allowedtools": _tools,
    "permission": _permission,
    "permissions": _permission,
    "disallowedtools": _disallowed_tools,
    "permissionmode": _modes(dict.fromkeys(_CLAUDE_MODES, "") | {"plan": "edit bash"}),
    "readonly": _modes({"true": "edit bash", "false": "", "yes": "edit bash", "no": ""}),
    "sandboxmode": _modes(
        {"read-only": "edit bash", "workspace-write": "", "danger-full-access": ""}
    ),
    "hooks": _hooks,
}
