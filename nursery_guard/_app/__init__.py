"""Whole programs made of the other wings: the host, the command line and the MCP server."""
