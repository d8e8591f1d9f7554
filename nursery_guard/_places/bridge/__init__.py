"""The code behind `nursery_guard.bridge`."""
