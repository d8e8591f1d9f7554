"""The code behind `nursery_guard.aio`."""
