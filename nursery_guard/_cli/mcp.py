"""Serve the agents of a --config file to an MCP client, over stdio."""

import argparse

import trio

from nursery_guard._cli.common import UsageError
from nursery_guard._cli.hosting import add_hosting_options, open_host
from nursery_guard._extras import require


def configure(parser: argparse.ArgumentParser) -> None:
    add_hosting_options(parser, session="mcp")  # fixed, so that a restart finds the results again


def main(args: argparse.Namespace) -> int:
    if args.config is None:
        raise UsageError("--config is required: name the file that has the agents and limits")
    require("mcp", extra="mcp")
    trio.run(_serve, args)
    return 0


async def _serve(args: argparse.Namespace) -> None:
    async with open_host(args) as (root, toolset):
        from nursery_guard._mcp import serve_stdio  # slow, so any fault in the options comes first

        await serve_stdio(root, toolset)
