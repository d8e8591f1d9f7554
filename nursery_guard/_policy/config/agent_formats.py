"""The agents that a file defines: in Markdown, in Codex's TOML, or in opencode's JSON."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nursery_guard._policy.config.agent_definition import AgentDefinition
from nursery_guard._policy.config.load import MAX_BYTES, read_settings_text
from nursery_guard._policy.config.restrictions import Rule, read_rules
from nursery_guard._policy.config.structure import ConfigFindings, dotted
from nursery_guard._policy.config.syntax import MAX_NESTING, parse_json, parse_toml
from nursery_guard._util.text import one_line

MAX_AGENTS_IN_JSON = 200

_PROMPT_FILE = re.compile(r"\{file:([^{}]{1,500}+)\}")
# An entry with the name of one of opencode's own agents only adjusts that agent.
_BUILT_IN_PERMISSIONS = {
    "plan": {"edit": "deny", "bash": "deny"},
    "explore": {"edit": "deny", "bash": "deny", "task": "deny"},
}
_OPENCODE_CHORES = ("title", "summary", "compaction")


def is_agent_file(file: Path) -> bool:
    """Whether a file that is found in a folder may define agents."""
    is_opencodes = file.name.lower() in ("opencode.json", "opencode.jsonc")
    return is_opencodes or file.suffix.lower() in (".md", ".toml")


def definitions_in(
    file: Path, top: Path, found: ConfigFindings
) -> Iterator[tuple[str, AgentDefinition]]:
    """Each definition, with the name that it has unless it gives one. Raises ValueError."""
    text, suffix = read_settings_text(file), file.suffix.lower()
    path = Path(file.name) if file == top else file.relative_to(top)
    name = path.with_suffix("").as_posix().removesuffix(".agent") or file.stem
    if not text.strip():
        found.warnings.append("is empty, and is skipped")
    elif suffix.startswith(".json"):
        yield from _in_opencode_json(parse_json(text), file.parent, found)
    elif suffix == ".toml":
        yield from _in_codex_toml(parse_toml(text), name, found)
    else:
        # PyYAML is slow to import.
        from nursery_guard._policy.config.agent_yaml import read_front_matter, stray_restrictions

        keys, body = read_front_matter(text)
        if keys is not None:
            yield name, AgentDefinition(keys, body, found)
        elif file == top:
            keys = stray_restrictions(body)
            outcome = "none of its keys is read" if keys else "the agent has all access"
            found.warnings.append(f"does not begin with front matter, so {outcome}")
            yield name, AgentDefinition(keys, body, found)
        elif not (file.stem.isupper() or file.stem.lower() == "readme"):
            found.warnings.append("does not begin with front matter, and is skipped")


def _in_codex_toml(
    document: dict[str, Any], name: str, found: ConfigFindings
) -> Iterator[tuple[str, AgentDefinition]]:
    keys = _as_front_matter(document)
    body = keys.get("developer_instructions")
    if body is None and "description" not in keys:
        found.warnings.append("has no developer_instructions or description, and is skipped")
        return
    if not isinstance(body, str | None):
        raise ValueError("developer_instructions: must be text")

    def setting(table: str, key: str) -> object:
        return keys[table].get(key) if isinstance(keys.get(table), dict) else None

    is_sandboxed = keys.get("sandbox_mode") in ("read-only", "workspace-write")
    wants_network = (
        keys.get("web_search", "disabled") != "disabled"
        or setting("sandbox_workspace_write", "network_access") == "true"
        or setting("tools", "web_search") == "true"
    )
    is_denied = {
        "webfetch": (is_sandboxed or "web_search" in keys) and not wants_network,
        "bash": setting("features", "shell_tool") == "false",
        "task": "false" in (setting("features", "multi_agent"), setting("agents", "enabled")),
    }
    rules = [Rule(tool, "deny") for tool, denied in is_denied.items() if denied]
    if keys.get("approval_policy") == "untrusted":
        rules += read_rules({"permission": {"edit": "ask", "bash": "ask"}})
    # Codex has these tables for its own settings, and they are not lists of tools or agents.
    for table in ("tools", "agents", "sandbox_workspace_write"):
        if isinstance(keys.get(table), dict):
            del keys[table]
    yield name, AgentDefinition(keys, body or "", found, rules)


def _in_opencode_json(
    document: dict[str, Any], folder: Path, found: ConfigFindings
) -> Iterator[tuple[str, AgentDefinition]]:
    section = "agent" if "agent" in document else "agents"  # as its second version calls it
    entries = document.get(section, {})
    if not isinstance(entries, dict) or len(entries) > MAX_AGENTS_IN_JSON:
        raise ValueError(f"{section}: must be an object with at most {MAX_AGENTS_IN_JSON} agents")
    for_all = {key: document.get(key, {}) for key in ("tools", "permission", "permissions")}
    shared_rules = read_rules(_as_front_matter(for_all))
    for name, entry in entries.items():
        if name in _OPENCODE_CHORES:
            continue
        at = dotted((section, name))
        if not (isinstance(entry, dict) and name.strip() and name.isprintable()):
            raise ValueError(f"{at}: must be an object, under a name of one line")
        keys, in_entry = _as_front_matter(entry), ConfigFindings()
        prompt = _with_files(keys.get("prompt") or keys.get("system", ""), folder, in_entry)
        built_in = read_rules({"permission": _BUILT_IN_PERMISSIONS.get(name, {})})
        yield name, AgentDefinition(keys, prompt, in_entry, [*shared_rules, *built_in])
        found.take(in_entry, at)


def _with_files(prompt: object, folder: Path, found: ConfigFindings) -> str:
    """The prompt, with the text of each file that it names as `{file:PATH}`."""
    if not isinstance(prompt, str):
        found.faults.append("prompt: must be text")
        return ""
    parts, length = _PROMPT_FILE.split(prompt), 0
    for index in range(1, len(parts), 2):
        written = parts[index]
        try:
            parts[index] = _prompt_file(written, folder)
            length += len(parts[index])
            if length > MAX_BYTES:
                raise ValueError(f"makes it longer than the limit of {MAX_BYTES:,} characters")
        except ValueError as error:
            found.faults.append(f"prompt: {one_line(written, 60)}: {error}")
            return ""
    return "".join(parts)


def _prompt_file(written: str, folder: Path) -> str:
    # The config may have come with a cloned project, and its prompt goes to a provider.
    file = Path(os.path.realpath(folder / os.path.expanduser(written)))
    is_near = file.is_relative_to(os.path.realpath(folder))
    if not is_near or file.suffix.lower() not in (".md", ".txt"):
        raise ValueError("must be a .md or .txt file in or below this file's folder")
    return read_settings_text(file).strip()


def _as_front_matter(value: Any, depth: int = 0) -> Any:
    """The same data with only text, lists and dicts in it."""
    if depth > MAX_NESTING:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        return {key: _as_front_matter(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_front_matter(each, depth + 1) for each in value]
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str)
