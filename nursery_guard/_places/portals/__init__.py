"""The code behind `nursery_guard.portals`."""
