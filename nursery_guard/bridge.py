"""Call asyncio code from trio, and trio code from there.

The asyncio code runs in another thread, where a `Session` is not safe to use: go through `to_trio`.
For a subagent that runs wholly on asyncio, `nursery_guard.portals.on_asyncio` is simpler.
"""

from nursery_guard._places.bridge import open_bridge, to_asyncio, to_trio
from nursery_guard._util.exports import publish

__all__ = ["open_bridge", "to_asyncio", "to_trio"]

publish(__name__)
