"""The code behind `nursery_guard.approval`."""
