"""The code behind `nursery_guard.host`."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar, overload

import attrs

from nursery_guard import RootSession, Session
from nursery_guard._delegation.agents import AgentFn
from nursery_guard._delegation.notices import takes_no_messages
from nursery_guard._metering import new_meter, set_meter
from nursery_guard._models.loop import Transport
from nursery_guard._policy.config import is_read_only, key_variables
from nursery_guard._util.checks import check_text, check_type
from nursery_guard._util.extras import check_in_trio
from nursery_guard._util.ids import new_root_id
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard.agents import Agent, presets
from nursery_guard.commands import run_coding_agent, run_command
from nursery_guard.config import AgentConfig, Config, ConfigError
from nursery_guard.events import Event
from nursery_guard.loop import Completion, ModelLoop
from nursery_guard.store import Store, project_name
from nursery_guard.tools import Tool, Toolset
from nursery_guard.workspace import workspace_tools

T = TypeVar("T")

_Path = str | os.PathLike[str]
_GENERAL = "Works on one part of a task, and reports on it."


@protected
class Host:
    """An open tree with its agents and tools. Get one from `open_host`."""

    def __init__(
        self, root: RootSession, toolset: Toolset, loop: ModelLoop | None, *, recap: bool
    ) -> None:
        self._root = root
        self._toolset = toolset
        self._loop = loop
        self._recap = recap

    @property
    def root(self) -> RootSession:
        """The tree's root session. Use it to read usage, set an approver or cancel the tree."""
        return self._root

    @property
    def toolset(self) -> Toolset:
        """The tree's tools. Its `agents.add` takes more agents, written in Python."""
        return self._toolset

    async def run(self, prompt: str) -> str:
        """Return the text of `complete`'s answer."""
        return (await self.complete(prompt)).text

    @overload
    async def complete(self, prompt: str, *, output: None = None) -> Completion[str]: ...

    @overload
    async def complete(self, prompt: str, *, output: type[T]) -> Completion[T]: ...

    async def complete(self, prompt: str, *, output: type[Any] | None = None) -> Completion[Any]:
        """Give a prompt to the root's model. A later call continues the same conversation.

        A cancel closes the request and stops the foreground tasks. Background work runs on
        until the host is closed.

        Args:
            prompt: What the model is to do.
            output: A dataclass, TypedDict or pydantic model, as for `ModelLoop.complete`.

        Returns:
            The model's answer with its transcript and its cost, once the background work that it
            started has ended.

        Raises:
            ValueError: The host was opened without a `model`.
            LoopError: The provider failed for good, or the model was stopped. Its `partial`
                has what the model had said.
            MeterError: The model has no price, under a cap in dollars.
        """
        if self._loop is None:
            raise ValueError("this host has no model of its own: give one to open_host")
        earlier = ""
        if self._recap:
            recap = await self._toolset.delegations.recap(self._root)
            earlier = f"From earlier in this session:\n{recap}"
        return await self._loop.complete(self._root, prompt, output=output, instructions=earlier)


def open_host(
    config: Config = Config(),  # noqa: B008 (it is frozen)
    *,
    model: str | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    workspace: _Path | None = None,
    tools: Iterable[Tool] = (),
    store: _Path | None = None,
    id: str | None = None,
    observers: Iterable[Callable[[Event], object]] = (),
    transport: Transport | None = None,
    journal: _Path | None = None,
    offline: bool = False,
) -> AbstractAsyncContextManager[Host]:
    """Open a tree with the config's limits, budget, quota and agents, as `nursery-guard run` does.

    If the config has no agents, there is one for each role of `presets` that the tools are
    enough for, such as `explore` with a workspace. If there is no such role, there is `general`.

    The tree is metered by the config, as under `meter.open_meter`, and so are SDK clients in it.
    Hosts from one config share its quota. A host inside a metered session is under that meter too.

    Leaving the block ends the tree as `open_session` does. No signal handler is set and nothing
    is printed, so a host works in any thread that runs trio.

    Args:
        config: The settings.
        model: The root's model, and that of each agent that names none.
        base_url: An OpenAI-compatible server. Without it, the provider's `base_url` applies.
        api_key_env: The environment variable with the key for `base_url`, or else for the server
            of `model`. `OPENAI_API_KEY` goes only to OpenAI or to `OPENAI_BASE_URL`, unless it is
            named here.
        workspace: A folder that models with `read` access may list, read and search, and in
            which commands run. With None, models read no files and commands run here.
        tools: More tools to offer.
        store: The folder for delegations and plans. None is the user's data folder.
        id: The root's id. The same id finds the same delegations and plan again, and the
            root's model is told of them. None makes a new id.
        observers: Each is called with every event of the tree. They are read on entering.
        transport: Stands in for the network, as a `nursery_guard.testing.ScriptedModel` does.
        journal: A file that keeps each finished reply and replays it, as for `meter.open_meter`.
        offline: Whether to send nothing, and take every reply from the journal.

    Returns:
        An async context manager that gives the `Host`.

    Raises:
        ConfigError: An agent has nothing to run on.
        InvalidNameError: The id cannot name a folder.
        OSError: The workspace is not a folder.
        JournalError: On entering, if the journal cannot be used.
        QuotaError: On entering, if the quota's store cannot be used.
        RuntimeError: On entering, if the caller is not running under trio.

    Example:
        ```python
        async with open_host(model="openai/gpt-6-luna", workspace=".") as host:
            print(await host.run("Which modules have no tests?"))
        ```
    """
    check_type("config", config, Config)
    if model is not None:
        check_text("model", model)
    _check_agents(config, model)
    file_tools = (
        [] if workspace is None else workspace_tools(workspace, allow=config.workspace_allow)
    )
    uses_models = model is not None or not all(map(_is_program, config.agents.values()))
    all_tools = [*file_tools, *tools] if uses_models else list(tools)
    keys = [*key_variables(config), *filter(None, [api_key_env])]
    root_id = new_root_id() if id is None else id
    project = None if workspace is None else project_name(workspace)
    root_store = Store(store, project=project, session=root_id)

    @protected_asynccontextmanager
    async def opened() -> AsyncIterator[Host]:
        check_in_trio("open_host", "nursery_guard.aio.enter(open_host(...))")
        async with (
            new_meter(None, config, None, journal, offline) as meter,
            config.open_session(id=root_id, observers=observers) as root,
        ):
            set_meter(root, meter)
            toolset = Toolset(root, config=config, store=root_store, tools=all_tools)
            new_loop = partial(
                ModelLoop, toolset, model, base_url, api_key_env=api_key_env, transport=transport
            )
            maker = _AgentMaker(config, model, workspace, keys, new_loop)
            toolset.agents.add(*(maker.configured() if config.agents else maker.usual(all_tools)))
            yield Host(root, toolset, new_loop() if model else None, recap=id is not None)

    return opened()


def _is_program(agent: AgentConfig) -> bool:
    return bool(agent.command or agent.cli)


def _check_agents(config: Config, model: str | None) -> None:
    if model is not None:
        return
    advice = "or give a model for all (--model)"
    if not config.agents:
        raise ConfigError([f"there are no agents: add [agents.NAME] to the config, {advice}"])
    faults = [
        f"agent {name!r} has no command, cli or model: add one, {advice}"
        for name, agent in config.agents.items()
        if not (_is_program(agent) or agent.model)
    ]
    if faults:
        raise ConfigError(faults)


@attrs.frozen
class _AgentMaker:
    _config: Config
    _model: str | None
    _workspace: _Path | None
    _key_variables: list[str]
    _new_loop: Callable[..., ModelLoop]

    def usual(self, tools: list[Tool]) -> list[Agent]:
        access = frozenset[str]().union(*(tool.access for tool in tools))
        run = self._new_loop().run
        roles = [role for role in presets(run, model=self._model) if role.access <= access]
        return roles or [Agent("general", _GENERAL, run, access=access, model=self._model)]

    def configured(self) -> Iterator[Agent]:
        for name, agent in self._config.agents.items():
            yield Agent(
                name,
                agent.description,
                self._function_of(agent),
                access=agent.access,
                delegates=agent.delegates,
                model=agent.model if _is_program(agent) else agent.model or self._model,
                timeout=agent.timeout,
                budget=agent.budget,
            )

    def _function_of(self, agent: AgentConfig) -> AgentFn:
        if agent.cli:
            return partial(
                run_coding_agent,
                cli=agent.cli,
                args=agent.args,
                instructions=agent.instructions,
                command=agent.command,
                cwd=self._workspace,
                env=agent.env,
                read_only=is_read_only(agent),
                prices=self._config.prices,
                api_key_envs=self._key_variables,
            )
        if agent.command:
            return partial(self._run_command, agent)
        loop = self._new_loop(
            params=agent.params, fallback_models=agent.fallback_models, max_turns=agent.max_turns
        )
        return partial(loop.run, instructions=agent.instructions)

    @takes_no_messages
    async def _run_command(self, agent: AgentConfig, session: Session, prompt: str) -> str:
        assert agent.command is not None
        text = f"{agent.instructions}\n\n{prompt}" if agent.instructions else prompt
        return await run_command(
            session,
            text,
            agent.command,
            cwd=self._workspace,
            env=agent.env,
            api_key_envs=self._key_variables,
        )
