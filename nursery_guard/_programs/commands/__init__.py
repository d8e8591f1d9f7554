"""The code behind `nursery_guard.commands`, and what other wings need of it."""

from nursery_guard._programs.commands.guardian import depth_left_by_guardian, hurry_commands
from nursery_guard._programs.commands.sign_in import sign_in_variables

__all__ = ["depth_left_by_guardian", "hurry_commands", "sign_in_variables"]
