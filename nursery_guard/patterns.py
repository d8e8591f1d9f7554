"""Map, race and retry: the common ways to run subagents, within the tree's limits.

When one of the three calls returns, raises or is cancelled, nothing that it started is alive.
"""

from nursery_guard._core.patterns.map import map_subagents, retry_subagent
from nursery_guard._core.patterns.race import NoWinnerError, race_subagents
from nursery_guard._core.patterns.retry import Retry
from nursery_guard._util.exports import publish

__all__ = ["NoWinnerError", "Retry", "map_subagents", "race_subagents", "retry_subagent"]

publish(__name__)
