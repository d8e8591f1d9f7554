"""Map, race and retry: the common ways to run subagents, within the tree's limits.

When one of the three calls returns, raises or is cancelled, nothing that it started is alive.
"""

from nursery_guard._util.exports import publish
from nursery_guard.patterns._map import map_subagents, retry_subagent
from nursery_guard.patterns._race import NoWinnerError, race_subagents
from nursery_guard.patterns._retry import Retry

__all__ = ["NoWinnerError", "Retry", "map_subagents", "race_subagents", "retry_subagent"]

publish(__name__)
