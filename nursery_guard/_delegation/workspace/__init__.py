"""The code behind `nursery_guard.workspace`."""
