"""The code behind `nursery_guard.config`."""
