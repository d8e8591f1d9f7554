"""The entry that makes a client start `nursery-guard mcp`, in each client's own format."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from nursery_guard._policy.config import DEPTH_LEFT, key_variables
from nursery_guard._programs.commands import sign_in_variables
from nursery_guard._util.keys import OPENAI_KEY
from nursery_guard.config import Config

REPLY_WITHIN = {"claude": 180, "codex": 240, "opencode": 50}
"""Seconds, each below the time for which that client waits for a call."""

_NAME = "nursery-guard"
_NOT_FOR_THE_SERVER = {"command", "main", "print_config", "refuse"}
_PATHS = {"config", "agents", "workspace", "store", "trace"}
_MARGIN = 60
"""Seconds by which Codex's timeout exceeds `--reply-within`."""
_USED_BY_AGENTS = re.compile(
    r"(ANTHROPIC|CLAUDE_CODE|DISABLE|OPENAI|OPENCODE)_\w+|\w+_API_KEY|CLAUDE_CONFIG_DIR|CODEX_HOME"
    r"|XDG_(CONFIG|DATA)_HOME|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)",
    re.ASCII,
)


def client_entry(client: str, args: argparse.Namespace, config: Config) -> str:
    """The text for that client's settings. It holds the names of variables, never their values."""
    reply_within = args.reply_within or REPLY_WITHIN[client]
    options = vars(args) | {"reply_within": reply_within}
    # -P keeps a module in the client's working folder from standing in for one of ours.
    words = ["-P", "-m", "nursery_guard", "mcp", *_flags(options)]
    if client == "codex":
        return _codex_entry(words, reply_within + _MARGIN, _variables(config, args))
    # These two pass their whole environment on.
    if client == "claude":
        entry = {"mcpServers": {_NAME: {"type": "stdio", "command": sys.executable, "args": words}}}
    else:
        entry = {"mcp": {_NAME: {"type": "local", "command": [sys.executable, *words]}}}
    return json.dumps(entry, indent=2, ensure_ascii=False)


def _flags(options: dict[str, object]) -> Iterator[str]:
    for name, given in options.items():
        if name in _NOT_FOR_THE_SERVER or given is None or given is False:
            continue
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                yield flag
            elif name in _PATHS:  # the client chooses the server's working folder
                yield from (flag, os.path.abspath(os.path.expanduser(str(value))))
            else:
                yield from (flag, f"{value:.15g}" if isinstance(value, float) else str(value))


def _variables(config: Config, args: argparse.Namespace) -> list[str]:
    """The depth, the config's keys, and those that are set here and that an agent may need."""
    names = [DEPTH_LEFT, *key_variables(config), OPENAI_KEY]
    if args.api_key_env:
        names.append(args.api_key_env)
    for agent in config.agents.values():
        names += agent.env
        if agent.cli:
            signs_in_with = sign_in_variables(agent.cli, agent.args, Path(args.workspace))
            names += [name for name in signs_in_with if name in os.environ]
    names += sorted(filter(_USED_BY_AGENTS.fullmatch, os.environ))
    return list(dict.fromkeys(names))


def _codex_entry(words: list[str], timeout: float, variables: list[str]) -> str:
    def toml(value: object) -> str:
        """JSON's strings and lists are TOML too, if they have no escaped surrogate pair."""
        return json.dumps(value, ensure_ascii=False)

    return f"""\
[mcp_servers.{_NAME}]
command = {toml(sys.executable)}
args = {toml(words)}
env_vars = {toml(variables)}
required = true  # or Codex begins its first turn without these tools
startup_timeout_sec = 30
tool_timeout_sec = {timeout:g}
# `codex exec` cannot ask, so it calls only the read-only tools unless you add this:
# default_tools_approval_mode = "approve\""""
