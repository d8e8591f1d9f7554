"""The code behind `nursery_guard.portals`, and what other wings need of it."""

from nursery_guard._places.portals.blocking_portal import as_async, as_blocking
from nursery_guard._places.portals.home_calls import Placed
from nursery_guard._places.portals.nested_trees import PortalEnclosure, current_portal

__all__ = ["Placed", "PortalEnclosure", "as_async", "as_blocking", "current_portal"]
