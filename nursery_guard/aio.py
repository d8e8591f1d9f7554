"""Trees of subagents for asyncio programs, notebooks included.

The trees of a process all live in one trio thread, so they can share a `Capacity`, a `Budget` or
a quota. That thread runs only while something here is open. The subagents run on your own loop.
"""

from nursery_guard._app.sweeps.from_asyncio import sweep
from nursery_guard._places.aio import enter, open_session, run
from nursery_guard._util.exports import publish

__all__ = ["enter", "open_session", "run", "sweep"]

publish(__name__)
