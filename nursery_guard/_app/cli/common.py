"""What the subcommands share."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

import attrs

from nursery_guard._policy.config import (
    RAISE_BREADTH,
    Key,
    Tables,
    dotted,
    read_agents,
    within_depth_left,
    without_secrets,
)
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import printable, safe_text
from nursery_guard.config import AgentConfig, Config, load_config
from nursery_guard.store import Store, find_stores

if TYPE_CHECKING:
    from rich.text import Text

_GATES = ("breadth", "tree", "depth")


class UsageError(Exception):
    """A fault that one line explains."""


def show(lines: Iterable["Text"], file: TextIO | None = None) -> None:
    from rich.console import Console  # `guard` must start quickly, and shows nothing
    from rich.text import Text

    text = Text("\n").join(lines)
    hidden = without_secrets(text.plain)
    Console(soft_wrap=True, file=file).print(text if hidden == text.plain else Text(hidden))


def print_result(text: str) -> None:
    """A model's text: exact in a pipe, and with nothing that a terminal would act on.

    Only the environment's secrets are hidden. A URL with a password may be a model's own example.
    """
    if sys.stdout.isatty():
        print(safe_text(text).removesuffix("\n"))
    else:
        sys.stdout.buffer.write(Keys().hide(text).encode("utf-8", "surrogatepass"))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"nursery-guard: warning: {without_secrets(warning)}", file=sys.stderr)


def refuse_to_overwrite(option: str, output: str | None, source: str | None) -> None:
    with contextlib.suppress(OSError):  # then one of them does not exist
        if output and source and os.path.samefile(output, source):
            raise UsageError(f"{option} would overwrite {source}, which this command reads")


def stores_in(folder: str | None) -> list[Store]:
    """Those that `--store` names, at any level."""
    if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
        raise UsageError(f"--store: {printable(folder)} is not a folder")
    return find_stores(folder)


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `config_from` reads."""
    parser.add_argument("--config", metavar="FILE", help="a TOML, JSON or JSONC config file")
    for gate in _GATES:
        text = f"the {gate} limit (overrides the config file)"
        parser.add_argument(f"--{gate}", type=int, metavar="N", help=text)


def add_budget_option(parser: argparse.ArgumentParser) -> None:
    text = "the most dollars to spend (overrides the config file)"
    parser.add_argument("--budget", type=float, metavar="USD", help=text)


def add_journal_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--journal", metavar="FILE", help="keep each reply there, and replay those that it holds"
    )
    parser.add_argument(
        "--offline", action="store_true", help="send nothing, and take every reply from --journal"
    )


def journal_from(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for a meter or a host. A command without these options gives none."""
    journal, offline = getattr(args, "journal", None), getattr(args, "offline", False)
    if offline and journal is None:
        raise UsageError("--offline needs --journal")
    if journal and args.trace and os.path.realpath(args.trace) == os.path.realpath(journal):
        raise UsageError("--trace and --journal name the same file")
    return {"journal": journal, "offline": offline}


def add_agents_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--agents",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder of agents, such as .claude/agents or opencode.json (repeatable)",
    )


def agents_from(
    args: argparse.Namespace, settings: Config | Tables
) -> tuple[Mapping[str, AgentConfig], dict[Key, str]]:
    """The config's agents with those of `--agents` on top, and the file of each of those."""
    agents = dict(settings.agents)
    sources: dict[Key, str] = {}
    models = {*settings.models, *settings.prices, getattr(args, "model", None) or ""}
    for path in getattr(args, "agents", ()):
        more, found = read_agents(path, models, agents)
        warn(found.warnings)
        warn(
            f"{source}: replaces {dotted(key)}, which was given before"
            for key, source in found.sources.items()
            if key[1] in agents
        )
        agents |= more
        sources |= found.sources
    warn(
        f"{dotted(('agents', name))}: may start {dotted((other,))}, but no agent has that name"
        for name, agent in agents.items()
        for other in agent.delegates or ()
        if other not in agents
    )
    return agents, sources


def limit_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The limits that the command line sets."""
    return {gate: getattr(args, gate) for gate in _GATES if getattr(args, gate) is not None}


def config_from(args: argparse.Namespace) -> Config:
    """The file's settings, or the defaults, with the flags on top. Prints the file's warnings.

    Neither can give a command agent more depth than its own tree has left.
    """
    config = Config() if args.config is None else load_config(args.config)
    warn(line for line in config.warnings if not (args.breadth and line.endswith(RAISE_BREADTH)))
    agents, _ = agents_from(args, config)
    try:
        limits = attrs.evolve(config.limits, **limit_flags(args))
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    budget, usd = config._budget, getattr(args, "budget", None)
    if usd is not None:
        if not 0 <= usd < math.inf:
            raise UsageError("--budget must be a number of dollars, such as 20")
        budget = attrs.evolve(budget, usd=usd)
    return attrs.evolve(config, limits=within_depth_left(limits), agents=agents, _budget=budget)
