"""Give a prompt to a model that can read a folder and start subagents."""

import argparse
import sys

import trio

from nursery_guard._app.cli.common import UsageError, add_journal_options, limit_flags, print_result
from nursery_guard._app.cli.hosting import add_hosting_options, open_host_from
from nursery_guard._util.files import read_stream
from nursery_guard.approval import apply_requested_limits, set_approver, terminal_approver
from nursery_guard.host import Host
from nursery_guard.loop import LoopError
from nursery_guard.meter import MeterError

MAX_PROMPT = 20_000_000
"""Bytes of standard input, which is more than any context window holds."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", metavar="PROMPT", help="what the model is to do, or - to read that from stdin"
    )
    add_hosting_options(parser, required="model", session=None)
    add_journal_options(parser)


def main(args: argparse.Namespace) -> int:
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise UsageError("the prompt is empty")
    try:
        answer = trio.run(_run, args, prompt)
    except (LoopError, MeterError) as error:
        if partial := getattr(error, "partial", ""):
            print_result(f"{partial}\n")
        raise
    if answer is None:
        print("nursery-guard: terminated", file=sys.stderr)
        return 143
    print_result(answer.removesuffix("\n") + "\n")
    return 0


def _read_stdin() -> str:
    try:
        return read_stream(sys.stdin.buffer, MAX_PROMPT, "the prompt") if sys.stdin else ""
    except ValueError as error:
        raise UsageError(f"standard input: {error}") from None


async def _run(args: argparse.Namespace, prompt: str) -> str | None:
    """The model's answer, or None if a signal ended the tree first."""
    host = answer = None
    try:
        async with open_host_from(args, sys.stderr) as host:
            _let_the_person_raise_limits(host, args)
            answer = await host.run(prompt)
    finally:
        if host is not None:
            print(f"Session: {host.root.id}", file=sys.stderr)
    return answer


def _let_the_person_raise_limits(host: Host, args: argparse.Namespace) -> None:
    set_approver(host.root, terminal_approver, timeout=host.toolset.config.approval_timeout)
    typed = args.prompt  # never what stdin gave
    for change in apply_requested_limits(host.root, typed, fixed=limit_flags(args)):
        print(f"nursery-guard: {change}", file=sys.stderr)
