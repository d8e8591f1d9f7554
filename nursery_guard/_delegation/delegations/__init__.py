"""The code behind `nursery_guard.delegations`."""
