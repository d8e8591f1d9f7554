"""Subagents whose code runs elsewhere: in a thread, on asyncio, in a process or on Ray.

Each is an ordinary subagent. Its limits, permit, clocks and budget stay *at home*, in the trio
thread that holds the tree, and its code reaches them through a portal.
"""

from nursery_guard._places.crossing.outcomes import Cancelled
from nursery_guard._places.portals.blocking_portal import BlockingHandle, BlockingPortal
from nursery_guard._places.portals.local import in_thread, on_asyncio
from nursery_guard._places.portals.other_processes import in_process, on_ray
from nursery_guard._places.portals.portal import Handle, Portal
from nursery_guard._places.portals.portal_errors import (
    PlacementError,
    RemoteError,
    SubagentLostError,
    UnpicklableError,
)
from nursery_guard._util.exports import publish

__all__ = [
    "BlockingHandle",
    "BlockingPortal",
    "Cancelled",
    "Handle",
    "PlacementError",
    "Portal",
    "RemoteError",
    "SubagentLostError",
    "UnpicklableError",
    "in_process",
    "in_thread",
    "on_asyncio",
    "on_ray",
]

publish(__name__)
