"""Other programs under our limits: their requests are metered, and their subagents are sessions."""

from nursery_guard._programs.guard.client import Client, GuardError
from nursery_guard._programs.guard.foreground import run_in_foreground
from nursery_guard._programs.guard.guarding import client_for, open_guard

__all__ = ["Client", "GuardError", "client_for", "open_guard", "run_in_foreground"]
