"""Other programs as subagents: any command, or Claude Code, Codex or opencode."""

from nursery_guard._programs.commands.coding_agent import run_coding_agent
from nursery_guard._programs.commands.command import CommandError, run_command
from nursery_guard._util.exports import publish

__all__ = ["CommandError", "run_coding_agent", "run_command"]

publish(__name__)
