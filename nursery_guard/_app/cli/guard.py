"""Run a program under a budget, and keep a coding agent's own subagents to our limits."""

import argparse
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import attrs
import trio

from nursery_guard import RootSession
from nursery_guard._app.cli.common import (
    UsageError,
    add_budget_option,
    add_config_options,
    add_journal_options,
    config_from,
    journal_from,
    warn,
)
from nursery_guard._app.cli.watching import add_trace_options, open_observers
from nursery_guard._metering import open_meter
from nursery_guard._programs.guard import (
    Client,
    client_for,
    open_guard,
    run_in_foreground,
)
from nursery_guard._util.amounts import counted, short_dollars
from nursery_guard._util.text import one_line, printable
from nursery_guard.config import Config
from nursery_guard.events import Admitted, Event, Refused, Requested

LIVE = 4
"""The `live` limit, unless a flag or the config gives a number."""
_LIMITS = ("depth", "tree", "breadth", "live", "monitors")
_VERSION_TIME = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- PROGRAM [ARGUMENT ...]"
    add_budget_option(parser)
    parser.add_argument(
        "--live", type=int, metavar="N", help=f"the most subagents at once (default: {LIVE})"
    )
    parser.add_argument(
        "--monitors", type=int, metavar="N", help="the most monitors at once (default: 3)"
    )
    add_config_options(parser)
    add_trace_options(parser)
    add_journal_options(parser)
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="the command, as you type it"
    )


def main(args: argparse.Namespace) -> int:
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command:
        raise UsageError("name a program to run, as in: nursery-guard guard -- claude")
    if shutil.which(command[0]) is None:
        print(f"nursery-guard: {printable(command[0])}: no such program", file=sys.stderr)
        return 127
    status = trio.run(_guard, args, _config(args), command)
    if status < 0:  # a shell stops a script only if Ctrl-C has really ended the command
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _config(args: argparse.Namespace) -> Config:
    config = config_from(args)
    flags = {gate: getattr(args, gate) for gate in ("live", "monitors")}
    flags = {gate: limit for gate, limit in flags.items() if limit is not None}
    try:
        limits = attrs.evolve(config.limits, **{"live": config.limits.live or LIVE, **flags})
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    capacity = config._capacity
    if capacity is Config()._capacity:  # nobody asked for it, and it would slow the program down
        capacity = attrs.evolve(capacity, default=None)
    return attrs.evolve(config, limits=limits, _capacity=capacity)


async def _guard(args: argparse.Namespace, config: Config, command: list[str]) -> int:
    kind, tally = client_for(command[0]), _Tally()
    journal = journal_from(args)
    warnings: list[str] = []
    flagged = [gate for gate in _LIMITS if getattr(args, gate) is not None]
    if kind is Client and flagged:
        warn([f"the subagents of {printable(command[0])} cannot be seen, so no limit counts them"])
    async with (
        open_observers(args, None) as observers,
        config.open_session(observers=[*observers, tally]) as root,
        open_meter(root, config, **journal),
        open_guard(
            root, kind, command, os.environ, has_person=True, flagged_limits=flagged
        ) as client,
    ):
        # Beside the program, since a client can take a second to say its version.
        root.start_soon(_check_version, kind, command[0], warnings)
        status = await run_in_foreground(client.command, client.environment)
    with suppress(OSError):  # the terminal may be gone, and the status still matters
        warn(warnings)
        print(f"nursery-guard: {tally.summary(root, client)}", file=sys.stderr, flush=True)
    return status


async def _check_version(kind: type[Client], program: str, warnings: list[str]) -> None:
    if kind.tested_version is None:
        return
    said = ""
    with trio.move_on_after(_VERSION_TIME), suppress(OSError):
        done = await trio.run_process(
            [program, "--version"],
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            start_new_session=True,  # away from the terminal, which is the program's
        )
        said = done.stdout.decode(errors="replace")
    if kind.tested_version not in said.split():
        tested = f"{Path(program).name} {kind.tested_version}"
        warnings.append(f'the guard is tested with {tested}, and this is "{one_line(said, 60)}"')


@attrs.define
class _Tally:
    """An observer, for the closing line."""

    subagents: int = 0
    refusals: int = 0
    has_met_budget: bool = False
    requests: int = 0
    unpriced: int = 0
    replayed: int = 0
    replayed_usd: float = 0

    def __call__(self, event: Event) -> None:
        self.subagents += isinstance(event, Admitted) and event.run == 1 and not event.is_monitor
        self.refusals += isinstance(event, Refused)
        self.has_met_budget |= isinstance(event, Refused) and event.gate == "budget"
        if isinstance(event, Requested):
            self.requests += 1
            self.unpriced += event.unpriced
            self.replayed += event.replayed
            self.replayed_usd += event.usd * event.replayed

    def summary(self, root: RootSession, client: Client) -> str:
        parts = []
        if type(client) is not Client:
            parts.append(counted(self.subagents, "subagent"))
        if parts or self.refusals:
            parts.append(counted(self.refusals, "refusal"))
        if not self.requests:
            why = "came through the relay, so none was metered"
            if self.has_met_budget:
                why = "fitted the budget"
            return ", ".join([*parts, f"no request {why}"])
        spent = root.statistics().subtree
        parts += [counted(self.requests, "request"), counted(spent.tokens, "token")]
        if spent.usd or not self.unpriced:
            cap = None if root.budget is None else root.budget.usd
            of = "" if cap is None else f" of {short_dollars(cap)}"
            parts.append(short_dollars(spent.usd) + of)
        if spent.usd and client.has_subscription:
            parts[-1] += " at list prices, which a subscription does not bill"
        if self.replayed:
            paid = f" and {short_dollars(max(0, spent.usd - self.replayed_usd))} paid"
            parts.append(f"{counted(self.replayed, 'request')} replayed{paid * bool(spent.usd)}")
        if self.unpriced:
            parts.append(f"cost unknown for {counted(self.unpriced, 'request')}")
        return ", ".join(parts)
