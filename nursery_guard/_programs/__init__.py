"""Running other programs as subagents: any command, or a coding agent."""
