"""What `run` and `mcp` share: a host that is opened from the options, and ended by signals."""

import argparse
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, TextIO

import trio

from nursery_guard._app.cli.common import (
    UsageError,
    add_agents_option,
    add_budget_option,
    add_config_options,
    config_from,
    journal_from,
    refuse_to_overwrite,
)
from nursery_guard._app.cli.watching import add_trace_options, open_observers
from nursery_guard._util.checks import url_fault, variable_fault
from nursery_guard._util.interrupts import protected_asynccontextmanager
from nursery_guard.events import Event
from nursery_guard.host import Host, open_host


def add_hosting_options(
    parser: argparse.ArgumentParser, *, required: Literal["config", "model"], session: str | None
) -> None:
    add_config_options(parser)
    add_budget_option(parser)
    add_agents_option(parser)
    parser.set_defaults(refuse=parser.error)  # argparse cannot require "one or both"
    parser.add_argument(
        "--model",
        required=required == "model",
        help="the model, also of each agent that names none",
    )
    add_trace_options(parser)
    parser.add_argument("--base-url", metavar="URL", help="an OpenAI-compatible server")
    parser.add_argument(
        "--api-key-env", metavar="NAME", help="the environment variable with that server's key"
    )
    parser.add_argument(
        "--workspace",
        default=".",
        metavar="DIR",
        help="the project: what models may read, and where commands run (default: here)",
    )
    parser.add_argument("--store", metavar="DIR", help="where delegations and plans are kept")
    parser.add_argument(
        "--session",
        default=session,
        metavar="ID",
        help=f"the same ID finds the same results again (default: {session or 'a new one'})",
    )


@protected_asynccontextmanager
async def open_host_from(
    args: argparse.Namespace, shown_on: TextIO | None = None
) -> AsyncIterator[Host]:
    """SIGTERM and SIGHUP cancel the root, which ends the block quietly."""
    config = config_from(args)
    _check_options(args)
    observers: list[Callable[[Event], object]] = []
    # This checks the rest. It comes first, so that a bad option leaves an old trace as it is.
    opening = open_host(
        config,
        model=args.model,
        base_url=args.base_url,
        api_key_env=args.api_key_env,
        workspace=args.workspace,
        store=args.store,
        id=args.session,
        observers=observers,
        **journal_from(args),
    )
    with ExitStack() as until_ended:  # a second signal must not cut the cleanup short
        async with open_observers(args, shown_on) as watching:
            observers.extend(watching)
            async with opening as opened:
                until_ended.enter_context(_on_termination(opened.root.cancel))
                yield opened


def _check_options(args: argparse.Namespace) -> None:
    if args.model is None and args.config is None and not args.agents:
        args.refuse("one of these is required: --config, --agents")
    for option in ("model", "session"):
        if getattr(args, option) == "":
            raise UsageError(f"--{option} must not be empty")
    fault = None if args.base_url is None else url_fault(args.base_url)
    if fault:
        raise UsageError(f"--base-url {fault}")
    fault = None if args.api_key_env is None else variable_fault(args.api_key_env)
    if fault:
        raise UsageError(f"--api-key-env {fault}")
    for path in args.agents:
        refuse_to_overwrite("--trace", args.trace, path)


@contextmanager
def _on_termination(fn: Callable[[], object]) -> Iterator[None]:
    """A signal receiver would need a nursery, which would wrap every error in a group."""
    token = trio.lowlevel.current_trio_token()
    before = {
        number: signal.signal(number, lambda *_: token.run_sync_soon(fn))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
