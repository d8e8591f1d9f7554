"""Tools with which a model lists, reads and searches one folder, and nothing outside it."""

from nursery_guard._delegation.workspace.file_tools import workspace_tools
from nursery_guard._util.exports import publish

__all__ = ["workspace_tools"]

publish(__name__)
