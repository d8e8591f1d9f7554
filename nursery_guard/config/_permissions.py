"""From Claude Code's and opencode's rules about single tools to our four kinds of access.

Every form becomes a list of rules, in which the last rule that matches a tool decides. An agent
has a kind of access if a rule allows one of its tools by name, or if no main tool of it is denied.

Nobody can be asked here, and access has no grain of paths or commands. So a kind that is allowed
only on such conditions is withheld: to give it would give more than the file does.
"""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from nursery_guard._util.checks import ACCESS

_MAIN_TOOLS = {
    "read": ("read",),
    "write": ("edit", "write"),
    "shell": ("bash", "shell"),
    "network": ("webfetch",),
}
_OTHER_TOOLS = {
    "read": ("grep", "glob", "list", "ls", "notebookread"),
    "write": ("multiedit", "notebookedit", "patch", "apply_patch"),
    "shell": ("powershell",),
    "network": ("websearch",),
}
_EFFECTS = {"allow": "allow", "true": "allow", "ask": "ask", "deny": "deny", "false": "deny"}
# As in `Read, Bash(git diff:*)`.
_LISTED_TOOL = re.compile(r"""([^\s,;()\[\]"']++)(?:\(([^)]*+)\)?)?""")


class _Rule(NamedTuple):
    tools: str
    """A name in lower case, or a pattern."""
    effect: str
    resources: str = "*"
    """The paths or commands that it is for."""


class _Verdict(NamedTuple):
    allowed: bool = True
    by_name: bool = False
    with_conditions: bool = False


def read_access(keys: Mapping[str, Any]) -> tuple[frozenset[str], list[str]]:
    """The access that front matter gives, and the kinds that are withheld for their conditions.

    Raises ValueError for a restriction that cannot be read, since skipping it would give more.
    """
    rules: list[_Rule] = []
    for key, read in _FORMS.items():
        if key in keys:
            try:
                rules.extend(read(keys[key]))
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
    access, withheld = set(), []
    for kind in ACCESS:
        grants = _grants(kind, rules)
        if any(verdict.with_conditions for verdict in grants):
            withheld.append(kind)
        elif grants:
            access.add(kind)
    return frozenset(access), withheld


def _grants(kind: str, rules: list[_Rule]) -> list[_Verdict]:
    """The verdicts that speak for giving this kind of access."""
    main = [_verdict(tool, rules) for tool in _MAIN_TOOLS[kind]]
    others = [_verdict(tool, rules) for tool in _OTHER_TOOLS[kind]]
    named = [verdict for verdict in main + others if verdict.allowed and verdict.by_name]
    if all(verdict.allowed for verdict in main):
        return main + named
    return named


def _verdict(tool: str, rules: list[_Rule]) -> _Verdict:
    verdict = _Verdict()
    for rule in rules:
        by_name = rule.tools == tool
        is_pattern = "*" in rule.tools or "?" in rule.tools
        if not (by_name or (is_pattern and fnmatchcase(tool, rule.tools))):
            continue
        if rule.resources in ("*", "**"):
            verdict = _Verdict(rule.effect != "deny", by_name, rule.effect == "ask")
        elif verdict.allowed and rule.effect != "allow":
            verdict = verdict._replace(with_conditions=True)
        elif not verdict.allowed and rule.effect != "deny":
            verdict = _Verdict(True, by_name, with_conditions=True)
    return verdict


def _tools(value: object) -> Iterator[_Rule]:
    """Claude Code lists all that an agent may use. opencode switches single tools on or off."""
    if isinstance(value, dict):
        for tool, effect in value.items():
            yield _Rule(tool.lower(), _effect(effect))
    else:
        yield _Rule("*", "deny")
        yield from _listed(value, "allow")


def _disallowed_tools(value: object) -> Iterator[_Rule]:
    return _listed(value, "deny")


def _listed(value: object, effect: str) -> Iterator[_Rule]:
    for item in value if isinstance(value, list) else [value]:
        # Text with a colon in it is opencode's table, with a slip that kept it from being YAML.
        if not isinstance(item, str) or re.search(r":\s*+(?:true|false)\b", item):
            raise ValueError("must be a list such as Read, Grep or a table such as bash: false")
        for tool, resources in _LISTED_TOOL.findall(item.lower()):
            yield _Rule("*" if tool == "all" else tool, effect, resources or "*")


def _permission(value: object) -> Iterator[_Rule]:
    """opencode has an effect for all tools, a table by tool and resource, or a list of rules."""
    if isinstance(value, list):
        for rule in value:
            parts = rule if isinstance(rule, dict) else {}
            action, resources = parts.get("action"), parts.get("resource", "*")
            if not (isinstance(action, str) and isinstance(resources, str)):
                raise ValueError("each rule must have an action, a resource and an effect")
            yield from _for_action(action, _effect(parts.get("effect")), resources)
    elif isinstance(value, dict):
        for action, effects in value.items():
            by_resource = effects if isinstance(effects, dict) else {"*": effects}
            for resources, effect in by_resource.items():
                yield from _for_action(action, _effect(effect), resources)
    elif value:
        yield _Rule("*", _effect(value))


def _for_action(action: str, effect: str, resources: str) -> Iterator[_Rule]:
    """opencode's `edit` covers every tool that writes, and its shell has had two names."""
    action = action.lower()
    kind = {"edit": "write", "bash": "shell", "shell": "shell"}.get(action)
    for tool in (*_MAIN_TOOLS[kind], *_OTHER_TOOLS[kind]) if kind else [action]:
        yield _Rule(tool, effect, resources)


def _permission_mode(value: object) -> Iterator[_Rule]:
    if value == "plan":  # in which Claude Code changes nothing
        yield from _permission({"edit": "deny", "bash": "deny"})


def _effect(value: object) -> str:
    if not isinstance(value, str) or value.lower() not in _EFFECTS:
        raise ValueError(
            'each value must be allow, ask, deny, true or false; a key such as "*" needs quotes'
        )
    return _EFFECTS[value.lower()]


# In the order in which they override each other.
_FORMS = {
    "tools": _tools,
    "permission": _permission,
    "permissions": _permission,
    "disallowedTools": _disallowed_tools,
    "permissionMode": _permission_mode,
}
