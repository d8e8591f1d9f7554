"""Other programs as subagents: any command, or Claude Code, Codex or opencode."""

from nursery_guard._util.exports import publish
from nursery_guard.commands._coding_agent import run_coding_agent
from nursery_guard.commands._command import CommandError, run_command

__all__ = ["CommandError", "run_coding_agent", "run_command"]

publish(__name__)
