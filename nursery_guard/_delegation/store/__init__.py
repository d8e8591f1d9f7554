"""The code behind `nursery_guard.store`, and what other wings need of it."""

from nursery_guard._delegation.store.delegation_file import timestamp
from nursery_guard._delegation.store.names import cited_id

__all__ = ["cited_id", "timestamp"]
