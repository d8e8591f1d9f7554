"""The code behind `nursery_guard.plan`, and what other wings need of it."""

from nursery_guard._delegation.plan.findings import capped
from nursery_guard._delegation.plan.parse import MAX_LENGTH

__all__ = ["MAX_LENGTH", "capped"]
