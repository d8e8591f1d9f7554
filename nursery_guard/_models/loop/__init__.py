"""The code behind `nursery_guard.loop`."""
