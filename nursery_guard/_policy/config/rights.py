"""From rules about single tools to an agent's rights: its access, and the agents it may start.

The last rule that matches a tool decides. An agent has a kind of access if a rule allows one of
its tools by name, or if no main tool of it is denied.

Nobody can be asked here, and access has no grain of paths or commands. So a kind that is allowed
only on such conditions is withheld: to give it would give more than the file does.
"""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from nursery_guard._policy.config.restrictions import ANY, Rule, is_pattern, tools_in
from nursery_guard._policy.config.tool_names import (
    MAIN_TOOLS,
    OTHER_TOOLS,
    TASK,
    is_from_a_server,
)
from nursery_guard._util.checks import ACCESS
from nursery_guard._util.text import one_line


class _Verdict(NamedTuple):
    allowed: bool = True
    by_name: bool = False
    with_conditions: bool = False


def access_from(
    rules: Sequence[Rule], unknown_keys: Iterable[str]
) -> tuple[frozenset[str], list[str]]:
    """The access that the rules give, and a warning for whatever kept it smaller."""
    grants = {kind: _grants(kind, rules) for kind in ACCESS}
    withheld = [kind for kind in ACCESS if any(each.with_conditions for each in grants[kind])]
    access = frozenset(kind for kind in ACCESS if grants[kind] and kind not in withheld)
    warnings = []
    if withheld:
        warnings.append(
            f"the agent gets no {' or '.join(withheld)} access, since "
            '"ask", hooks and rules for single paths or commands cannot be enforced here; '
            "to give it, allow those tools outright"
        )
    elif any(rule.effect == "ask" for rule in _about(TASK, rules)):
        warnings.append('the agent cannot start the agents for which the rule is "ask"')

    unknown = [rule for rule in rules if not tools_in(rule)]
    if allowed := [rule.tools for rule in unknown if rule.effect == "allow"]:
        warnings.append(f"these tools are not known here, and give no access: {_listing(allowed)}")
    denied = (rule.tools for rule in unknown if rule.effect != "allow")
    if not_understood := [*unknown_keys, *(tool for tool in denied if not is_from_a_server(tool))]:
        access &= {"read"}
        warnings.append(
            "the agent gets no more than read access, since these restrictions are not "
            f"understood here: {_listing(not_understood)}"
        )
    return access, warnings


def delegates_from(
    rules: Sequence[Rule], listed: Sequence[str] | None, within_access: Mapping[str, bool]
) -> tuple[str, ...] | None:
    """The agents that the rules let it start, or None if they say nothing of that.

    Args:
        rules: The agent's rules.
        listed: The only agents that it may start, if its file has such a list.
        within_access: For each known agent, whether its access is within this agent's. A rule for
            all agents names none of them, so it does not let a reader start a writer.
    """
    default, specific = "allow", list[Rule]()
    for rule in _about(TASK, rules):
        if rule.resources in (ANY, "**"):
            default, specific = rule.effect, []
        else:
            specific.append(rule)
    if default == "allow" and not specific and listed is None:
        return None

    def may_start(name: str) -> bool:
        for rule in reversed(specific):
            if fnmatchcase(name, rule.resources):
                return rule.effect == "allow"
        return default == "allow" and (listed is not None or within_access.get(name, False))

    named = (rule.resources for rule in specific if not is_pattern(rule.resources))
    candidates = [*named, *within_access] if listed is None else listed
    return tuple(filter(may_start, dict.fromkeys(filter(None, candidates))))


def _grants(kind: str, rules: Sequence[Rule]) -> list[_Verdict]:
    """The verdicts that speak for giving this kind of access."""
    main = [_verdict(tool, rules) for tool in MAIN_TOOLS[kind]]
    others = [_verdict(tool, rules) for tool in OTHER_TOOLS[kind]]
    named = [verdict for verdict in main + others if verdict.allowed and verdict.by_name]
    if all(verdict.allowed for verdict in main):
        return main + named
    return named


def _verdict(tool: str, rules: Sequence[Rule]) -> _Verdict:
    verdict = _Verdict()
    for rule in _about(tool, rules):
        by_name = rule.tools == tool
        if rule.resources in (ANY, "**"):
            verdict = _Verdict(rule.effect != "deny", by_name, rule.effect == "ask")
        elif verdict.allowed and rule.effect != "allow":
            verdict = verdict._replace(with_conditions=True)
        elif not verdict.allowed and rule.effect != "deny":
            verdict = _Verdict(True, by_name, with_conditions=True)
    return verdict


def _about(tool: str, rules: Sequence[Rule]) -> list[Rule]:
    return [rule for rule in rules if tool in tools_in(rule)]


def _listing(names: Iterable[str]) -> str:
    return one_line(", ".join(dict.fromkeys(names)), 200)
