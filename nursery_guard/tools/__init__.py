"""What a model sees: the tools, their schemas, and the dispatcher that runs its calls."""

from nursery_guard._util.exports import publish
from nursery_guard.tools._tool import Tool, ToolError, ToolResult
from nursery_guard.tools._toolset import Toolset

__all__ = ["Tool", "ToolError", "ToolResult", "Toolset"]

publish(__name__)
