"""What makes each coding agent read-only, whatever its own settings allow.

`_util/read_only.py` has the arguments that would undo it.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import attrs

from nursery_guard._programs.client_settings import (
    OPENCODE_CONTENT,
    codex_project_settings,
    codex_settings,
    merged,
    opencode_content,
    table_at,
)
from nursery_guard._util.read_only import options_in

_OPENCODE_AGENT = "nursery-guard-read-only"


@attrs.frozen
class Restriction:
    """Arguments to put before the user's, and variables to set."""

    args: list[str] = attrs.Factory(list)
    variables: dict[str, str] = attrs.Factory(dict)
    failure_notice: str | None = None
    """What the program writes to standard error if it goes on without the restriction."""


def read_only_restriction(
    cli: str, args: Sequence[str], folder: Path, *, network: bool
) -> Restriction:
    if cli == "claude":
        return _of_claude(args, network)
    if cli == "codex":
        return _of_codex(args, folder)
    return _of_opencode(network)


def _of_claude(args: Sequence[str], network: bool) -> Restriction:
    tools = "Read,Grep,Glob,WebFetch,WebSearch" if network else "Read,Grep,Glob"
    # The user's own list has only tools that read, and may be shorter than ours.
    flags = [] if _has(args, "--tools") else ["--tools", tools]
    return Restriction([*flags, "--strict-mcp-config"])


def _of_codex(args: Sequence[str], folder: Path) -> Restriction:
    # Codex refuses a flag that is given twice.
    flags = [] if _has(args, "--sandbox", "-s") else ["--sandbox", "read-only"]
    flags += [] if _has(args, "--ignore-rules") else ["--ignore-rules"]
    flags += ["-c", 'approval_policy="never"']

    # MCP servers run outside the sandbox, and no flag turns them all off.
    flags += ["-c", "features.apps=false", "-c", "features.plugins=false"]
    settings = merged([codex_settings(args), codex_project_settings(args, folder)])
    servers = table_at(settings, "mcp_servers")
    entries = []
    for name in servers:
        # An entry must be whole by itself, since Codex skips the file of an untrusted project.
        transport = "url" if "url" in table_at(servers, name) else "command"
        entries.append(f'{json.dumps(name, ensure_ascii=False)}={{enabled=false,{transport}="-"}}')
    if entries:
        flags += ["-c", f"mcp_servers={{{','.join(entries)}}}"]
    return Restriction(flags)


def _of_opencode(network: bool) -> Restriction:
    # The last rule that matches wins. A plain "allow" would lift opencode's own guard on .env.
    read = {"*": "allow", "*.env": "deny", "*.env.*": "deny", "*.env.example": "allow"}
    permission = {"*": "deny", "read": read, "grep": "allow", "glob": "allow"}
    if network:
        permission |= {"webfetch": "allow", "websearch": "allow"}
    content = opencode_content(os.environ)
    agent = {"mode": "primary", "permission": permission}
    content["agent"] = table_at(content, "agent") | {_OPENCODE_AGENT: agent}
    return Restriction(
        ["--agent", _OPENCODE_AGENT],
        {OPENCODE_CONTENT: json.dumps(content)},
        f'agent "{_OPENCODE_AGENT}" not found',  # as under a sandbox that drops the variable
    )


def _has(args: Sequence[str], *options: str) -> bool:
    return any(option in options for option, _ in options_in(args))
