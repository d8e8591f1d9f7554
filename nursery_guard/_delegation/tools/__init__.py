"""The code behind `nursery_guard.tools`."""
