"""What `run` and `mcp` share: a tree with its agents, tools and store, built from the options."""

import argparse
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import trio

from nursery_guard import RootSession
from nursery_guard._cli.common import UsageError, add_config_options, config_from
from nursery_guard.agents import Agent, Run, presets
from nursery_guard.commands import run_command
from nursery_guard.config import AgentConfig, Config
from nursery_guard.events import Event
from nursery_guard.store import Store, project_name
from nursery_guard.tools import Toolset
from nursery_guard.workspace import workspace_tools


def add_hosting_options(parser: argparse.ArgumentParser, *, session: str | None) -> None:
    add_config_options(parser)
    parser.add_argument("--model", help="the model, also of each agent that names none")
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
    args: argparse.Namespace, observers: Iterable[Callable[[Event], object]] = ()
) -> AsyncIterator[tuple[RootSession, Toolset]]:
    """SIGTERM and SIGHUP cancel the root, which ends the block quietly."""
    config, tools = config_from(args), workspace_tools(args.workspace)
    for option in ("model", "base_url", "session"):
        if getattr(args, option) == "":
            raise UsageError(f"--{option.replace('_', '-')} must not be empty")
    _check_agents(config, args.model)
    if config.agents and all(agent.command for agent in config.agents.values()) and not args.model:
        tools = []  # only a model loop would use them

    roots: list[RootSession] = []
    with _on_termination(lambda: [root.cancel() for root in roots]):
        async with config.open_session(id=args.session, observers=observers) as root:
            roots.append(root)
            store = Store(args.store, project=project_name(args.workspace), session=root.id)
            toolset = Toolset(root, config=config, store=store, tools=tools)
            for name, agent in config.agents.items():
                run = _way_to_run(toolset, agent, args)
                model = agent.model if agent.command else agent.model or args.model
                toolset.agents.add(
                    Agent(name, agent.description, run, access=agent.access, model=model)
                )
            if not config.agents:  # the other presets need tools that the workspace does not have
                roles = presets(_way_to_run(toolset, AgentConfig(), args), model=args.model)
                toolset.agents.add(*(role for role in roles if role.access == {"read"}))
            yield root, toolset


def _check_agents(config: Config, model: str | None) -> None:
    if model is not None:
        return
    if not config.agents:
        raise UsageError("there are no agents: add [agents.NAME] to the config, or give --model")
    for name, agent in config.agents.items():
        if not (agent.command or agent.model):
            raise UsageError(f"agent {name!r} has no command or model: add one, or give --model")


def _way_to_run(toolset: Toolset, agent: AgentConfig, args: argparse.Namespace) -> Run:
    if not agent.command:
        from nursery_guard.loop import ModelLoop  # which needs an extra

        loop = ModelLoop(toolset, model=agent.model or args.model, base_url=args.base_url)
        return partial(loop.run, instructions=agent.instructions)
    run = partial(run_command, command=agent.command, cwd=args.workspace)
    lead = f"{agent.instructions}\n\n" if agent.instructions else ""
    return lambda session, prompt: run(session, lead + prompt)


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
