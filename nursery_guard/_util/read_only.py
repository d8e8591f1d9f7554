"""The arguments that would let a read-only coding agent write after all."""

import re
from collections.abc import Iterator, Sequence

_ANY_VALUE = ".*"
_CLAUDE_TOOL_THAT_READS = "(Read|Grep|Glob|WebFetch|WebSearch|Agent|Task)"
_CODEX_WRITING_SANDBOX = "workspace-write|danger-full-access"
_CODEX_SETTING = (
    r"""\s*(?!(sandbox_mode\s*=\s*["']?read-only|approval_policy\s*=\s*["']?never)["']?\s*$)"""
    r"(sandbox|approval|(default_)?permissions|mcp_servers|features\.(apps|plugins))[^=\s]*\s*=.*"
)

# For each program: an option, and the pattern of its values that undo the restriction.
_UNDOING = {
    "claude": {
        "--tools": rf"(?!({_CLAUDE_TOOL_THAT_READS}|[,\s])*$).*",
        "--permission-mode": "acceptEdits|bypassPermissions",
        "--dangerously-skip-permissions": _ANY_VALUE,
        "--mcp-config": _ANY_VALUE,
        "--chrome": _ANY_VALUE,
        "--cloud": _ANY_VALUE,
        "--environment": _ANY_VALUE,
        "--worktree": _ANY_VALUE,
    },
    "codex": {
        "--sandbox": _CODEX_WRITING_SANDBOX,
        "-s": _CODEX_WRITING_SANDBOX,
        "--config": _CODEX_SETTING,
        "-c": _CODEX_SETTING,
        "--enable": "apps|plugins",
        "--dangerously-bypass-approvals-and-sandbox": _ANY_VALUE,
        "--yolo": _ANY_VALUE,
        "--full-auto": _ANY_VALUE,
        "--approve-for-me": _ANY_VALUE,
        "--add-dir": _ANY_VALUE,
        "--cloud": _ANY_VALUE,
        "--remote": _ANY_VALUE,
        "--worktree": _ANY_VALUE,
    },
    "opencode": {"--agent": _ANY_VALUE, "--attach": _ANY_VALUE, "--command": _ANY_VALUE},
}


def undoing_argument(cli: str, args: Sequence[str]) -> str | None:
    """The first option that would undo the read-only flags. Its value may be a secret."""
    for option, value in options_in(args):
        pattern = _UNDOING[cli].get(option)
        if pattern and re.fullmatch(pattern, value, re.DOTALL):
            return option
    return None


def options_in(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each option with its value, whether written `-s x`, `-sx`, `--long x` or `--long=x`.

    An option that is followed by several plain words comes once with each.
    """
    option = ""
    for word in args:
        if word.startswith("--"):
            option, _, value = word.partition("=")
        elif word.startswith("-"):
            option, value = word[:2], word[2:].removeprefix("=")
        else:
            value = word
        yield option, value
