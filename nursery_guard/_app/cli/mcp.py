"""Serve your agents to an MCP client, over stdio."""

import argparse
import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterator

import trio

from nursery_guard import RootSession
from nursery_guard._app.cli.client_entries import REPLY_WITHIN, client_entry
from nursery_guard._app.cli.common import UsageError
from nursery_guard._app.cli.hosting import add_hosting_options, open_host_from
from nursery_guard._policy.config import DEPTH_LEFT
from nursery_guard._programs.commands import depth_left_by_guardian, hurry_commands
from nursery_guard._util.extras import require
from nursery_guard._util.interrupts import protected


def configure(parser: argparse.ArgumentParser) -> None:
    # The session is fixed, so that a restart finds the results again.
    add_hosting_options(parser, required="config", session="mcp")
    parser.add_argument(
        "--reply-within",
        type=float,
        metavar="SECONDS",
        help="answer a call in this time, and let its task go on in the background",
    )
    parser.add_argument(
        "--print-config",
        choices=REPLY_WITHIN,
        help="print the entry that makes this client start the server with these options, and exit",
    )


def main(args: argparse.Namespace) -> int:
    if args.reply_within is not None and not 0 < args.reply_within < math.inf:
        raise UsageError("--reply-within must be a number of seconds above 0")
    with contextlib.suppress(OSError):
        if args.trace and os.path.samestat(os.stat(args.trace), os.fstat(1)):
            raise UsageError("--trace cannot be standard output, which carries the protocol")
    require("mcp", extra="mcp")
    if args.print_config is not None:
        trio.run(_print_entry, args)
        return 0
    _restore_depth_left()
    trio.run(_serve, args)
    return 0


def _restore_depth_left() -> None:
    """A client may drop the variable, and then an agent that serves itself would never stop."""
    levels = os.environ.get(DEPTH_LEFT, "").strip() or depth_left_by_guardian()
    if levels:
        os.environ[DEPTH_LEFT] = levels


async def _print_entry(args: argparse.Namespace) -> None:
    """Opening the host shows any fault now, and not later in the client's log."""
    no_trace = {"trace": None, "trace_content": False, "trace_append": False}
    async with open_host_from(argparse.Namespace(**vars(args) | no_trace)) as host:
        entry = client_entry(args.print_config, args, host.toolset.config)
    print(entry)


@protected
async def _serve(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as until_ended:  # a second Ctrl-C must not cut the cleanup short
        async with open_host_from(args) as host:
            # This is slow, so any fault in the options comes first.
            from nursery_guard._app.mcp import serve_stdio

            until_ended.enter_context(_deferring_ctrl_c(host.root.cancel))
            host.root.start_soon(_hurry_at_the_end, host.root)
            await serve_stdio(host.root, host.toolset, reply_within=args.reply_within)


@protected
async def _hurry_at_the_end(root: RootSession) -> None:
    """A client kills its server as little as half a second after it has told it to stop."""
    try:
        await trio.sleep_forever()
    finally:
        hurry_commands(root)


@contextlib.contextmanager
def _deferring_ctrl_c(stop: Callable[[], None]) -> Iterator[None]:
    """Make Ctrl-C call `stop`, and raise `KeyboardInterrupt` only when the block has ended.

    Raised in one of the SDK's tasks, it would come out inside their exception groups.
    """
    token = trio.lowlevel.current_trio_token()
    pressed = False

    def handle(*_: object) -> None:
        nonlocal pressed
        pressed = True
        token.run_sync_soon(stop)

    before = signal.getsignal(signal.SIGINT)
    if before is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        # The process is on its way out, and a second Ctrl-C could only add a traceback.
        signal.signal(signal.SIGINT, signal.SIG_IGN if pressed else before)
    if pressed:
        raise KeyboardInterrupt
