"""Tools with which a model lists, reads and searches one folder, and nothing outside it."""

from nursery_guard._util.exports import publish
from nursery_guard.workspace._tools import workspace_tools

__all__ = ["workspace_tools"]

publish(__name__)
