"""What `run` and `mcp` share: a tree with its agents, tools and store, built from the options."""

import argparse
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cache, partial
from typing import Literal, TextIO

import trio

from nursery_guard import RootSession, Session
from nursery_guard._cli.common import UsageError, add_config_options, config_from
from nursery_guard._cli.watching import add_trace_options, open_observers
from nursery_guard._util.checks import url_fault
from nursery_guard._util.ids import new_root_id
from nursery_guard.agents import Agent, presets
from nursery_guard.commands import run_command
from nursery_guard.config import AgentConfig, Config
from nursery_guard.config._config import key_variables
from nursery_guard.loop import ModelLoop
from nursery_guard.store import Store, project_name
from nursery_guard.tools import Toolset
from nursery_guard.workspace import workspace_tools

GetLoop = Callable[[], ModelLoop]
"""The tree's one loop is made on first use, since command agents do without its extra."""


def add_hosting_options(
    parser: argparse.ArgumentParser, *, required: Literal["config", "model"], session: str | None
) -> None:
    add_config_options(parser, required=required == "config")
    parser.add_argument(
        "--model",
        required=required == "model",
        help="the model, also of each agent that names none",
    )
    add_trace_options(parser)
    parser.add_argument("--base-url", metavar="URL", help="an OpenAI-compatible server")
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


@asynccontextmanager
async def open_host(
    args: argparse.Namespace, shown_on: TextIO | None = None
) -> AsyncIterator[tuple[RootSession, Toolset, GetLoop]]:
    """SIGTERM and SIGHUP cancel the root, which ends the block quietly."""
    config, tools = config_from(args), workspace_tools(args.workspace)
    for option in ("model", "session"):
        if getattr(args, option) == "":
            raise UsageError(f"--{option} must not be empty")
    if args.base_url is not None and (fault := url_fault(args.base_url)):
        raise UsageError(f"--base-url {fault}")
    _check_agents(config, args.model)
    if config.agents and all(agent.command for agent in config.agents.values()) and not args.model:
        tools = []  # only a model loop would use them

    session = args.session or new_root_id()
    store = Store(args.store, project=project_name(args.workspace), session=session)
    with ExitStack() as until_ended:  # a second signal must not cut the cleanup short
        async with (
            open_observers(args, shown_on) as observers,
            config.open_session(id=session, observers=observers) as root,
        ):
            until_ended.enter_context(_on_termination(root.cancel))
            toolset = Toolset(root, config=config, store=store, tools=tools)
            loop = cache(lambda: ModelLoop(toolset, model=args.model, base_url=args.base_url))
            toolset.agents.add(*_agents(toolset, loop, args))
            yield root, toolset, loop


def _check_agents(config: Config, model: str | None) -> None:
    if model is not None:
        return
    if not config.agents:
        raise UsageError("there are no agents: add [agents.NAME] to the config, or give --model")
    for name, agent in config.agents.items():
        if not (agent.command or agent.model):
            raise UsageError(f"agent {name!r} has no command or model: add one, or give --model")


def _agents(toolset: Toolset, loop: GetLoop, args: argparse.Namespace) -> Iterator[Agent]:
    if not toolset.config.agents:  # the other presets need tools that the workspace does not have
        yield from (
            role for role in presets(loop().run, model=args.model) if role.access == {"read"}
        )
    for name, agent in toolset.config.agents.items():
        if agent.command:
            run, model = partial(_run_command, toolset.config, agent, args.workspace), agent.model
        else:
            run = partial(loop().run, instructions=agent.instructions)
            model = agent.model or args.model
        yield Agent(name, agent.description, run, access=agent.access, model=model)


async def _run_command(
    config: Config, agent: AgentConfig, folder: str, session: Session, prompt: str
) -> str:
    assert agent.command is not None
    text = f"{agent.instructions}\n\n{prompt}" if agent.instructions else prompt
    keys = key_variables(config)
    return await run_command(session, text, agent.command, cwd=folder, api_key_envs=keys)


@contextmanager
def _on_termination(fn: Callable[[], object]) -> Iterator[None]:
    """A signal receiver would need a nursery, which would wrap every error in a group."""
    token = trio.lowlevel.current_trio_token()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {
        number: signal.signal(number, lambda *_: token.run_sync_soon(fn))
        for number in numbers
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
