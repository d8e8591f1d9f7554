"""The MCP server. Importing this needs the `mcp` extra."""

from nursery_guard._app.mcp.server import serve
from nursery_guard._app.mcp.stdio import serve_stdio

__all__ = ["serve", "serve_stdio"]
