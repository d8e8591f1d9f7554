"""The code behind `nursery_guard.notices`."""
