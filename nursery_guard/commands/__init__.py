"""Any program as a subagent: the prompt on its standard input, the result on its output."""

from nursery_guard.commands._run import CommandError, run_command

__all__ = ["CommandError", "run_command"]
