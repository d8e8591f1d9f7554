"""Give a prompt to a model that can read a folder and start subagents."""

import argparse
import sys

import trio

from nursery_guard import RootSession
from nursery_guard._cli.common import UsageError, print_result
from nursery_guard._cli.hosting import add_hosting_options, open_host
from nursery_guard._util.extras import require
from nursery_guard._util.files import decode
from nursery_guard.approval import apply_requested_limits, set_approver, terminal_approver
from nursery_guard.loop import LoopError, ModelLoop
from nursery_guard.tools import Toolset


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", metavar="PROMPT", help="what the model is to do, or - to read that from stdin"
    )
    add_hosting_options(parser, required="model", session=None)


def main(args: argparse.Namespace) -> int:
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise UsageError("the prompt is empty")
    require("openai", extra="openai")
    try:
        answer = trio.run(_run, args, prompt)
    except LoopError as error:
        if error.partial:
            print_result(f"{error.partial}\n")
        raise
    if answer is None:
        print("nursery-guard: terminated", file=sys.stderr)
        return 143
    print_result(answer.removesuffix("\n") + "\n")
    return 0


def _read_stdin() -> str:
    try:
        return decode(sys.stdin.buffer.read()) if sys.stdin else ""
    except ValueError as error:
        raise UsageError(f"standard input: {error}") from None


async def _run(args: argparse.Namespace, prompt: str) -> str | None:
    """The model's answer, or None if a signal ended the tree first."""
    root = answer = None
    try:
        async with open_host(args, sys.stderr) as (root, toolset, loop):
            answer = await _converse(root, toolset, loop(), args, prompt)
    finally:
        if root is not None:
            print(f"Session: {root.id}", file=sys.stderr)
    return answer


async def _converse(
    root: RootSession, toolset: Toolset, loop: ModelLoop, args: argparse.Namespace, prompt: str
) -> str:
    set_approver(root, terminal_approver, timeout=toolset.config.approval_timeout)
    # Only what was typed, so never what stdin gave.
    for change in apply_requested_limits(root, args.prompt):
        print(f"nursery-guard: {change}", file=sys.stderr)
    earlier = ""
    if args.session is not None:
        earlier = f"From earlier in this session:\n{await toolset.delegations.recap(root)}"
    return await loop.run(root, prompt, instructions=earlier)
