"""The code behind `nursery_guard.plan`."""
