"""The MCP server. Importing this needs the `mcp` extra."""

from nursery_guard._mcp.server import serve
from nursery_guard._mcp.stdio import serve_stdio

__all__ = ["serve", "serve_stdio"]
