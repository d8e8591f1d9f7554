"""Subagents whose code runs elsewhere: in a thread, on asyncio, in a process or on Ray.

Each is an ordinary subagent. Its limits, permit, clocks and budget stay *at home*, in the trio
thread that holds the tree, and its code reaches them through a portal.
"""

from nursery_guard._crossing.outcomes import Cancelled
from nursery_guard._util.exports import publish
from nursery_guard.portals._blocking import BlockingHandle, BlockingPortal
from nursery_guard.portals._errors import (
    PlacementError,
    RemoteError,
    SubagentLostError,
    UnpicklableError,
)
from nursery_guard.portals._local import in_thread, on_asyncio
from nursery_guard.portals._other_processes import in_process, on_ray
from nursery_guard.portals._portal import Handle, Portal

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
