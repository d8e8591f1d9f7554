"""The code behind `nursery_guard.patterns`."""
