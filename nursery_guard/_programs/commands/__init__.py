"""The code behind `nursery_guard.commands`."""
