"""Any program as a subagent: the prompt on its standard input, the result on its output."""

from nursery_guard._util.exports import publish
from nursery_guard.commands._command import CommandError, run_command

__all__ = ["CommandError", "run_command"]

publish(__name__)
