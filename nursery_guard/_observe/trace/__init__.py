"""The code behind `nursery_guard.trace`."""
