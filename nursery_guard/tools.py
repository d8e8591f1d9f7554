"""What a model sees: the tools, their schemas, and the dispatcher that runs its calls."""

from nursery_guard._delegation.tools.tool import Tool, ToolError, ToolResult
from nursery_guard._delegation.tools.toolset import Toolset
from nursery_guard._util.exports import publish

__all__ = ["Tool", "ToolError", "ToolResult", "Toolset"]

publish(__name__)
