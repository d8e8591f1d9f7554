"""The code behind `nursery_guard.store`."""
