"""Serve the agents of a --config file to an MCP client, over stdio."""

import argparse
import contextlib
import os

import trio

from nursery_guard._cli.common import UsageError
from nursery_guard._cli.hosting import add_hosting_options, open_host
from nursery_guard._util.extras import require


def configure(parser: argparse.ArgumentParser) -> None:
    # The session is fixed, so that a restart finds the results again.
    add_hosting_options(parser, required="config", session="mcp")


def main(args: argparse.Namespace) -> int:
    with contextlib.suppress(OSError):
        if args.trace and os.path.samestat(os.stat(args.trace), os.fstat(1)):
            raise UsageError("--trace cannot be standard output, which carries the protocol")
    require("mcp", extra="mcp")
    trio.run(_serve, args)
    return 0


async def _serve(args: argparse.Namespace) -> None:
    async with open_host(args) as host:
        from nursery_guard._mcp import serve_stdio  # slow, so any fault in the options comes first

        await serve_stdio(host.root, host.toolset)
