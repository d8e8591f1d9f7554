"""The code behind `nursery_guard.quota`."""
