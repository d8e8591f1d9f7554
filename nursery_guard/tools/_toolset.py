"""Which tools a session is offered, in which shape, and the dispatcher."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import trio

from nursery_guard import NurseryGuardError, RootSession, Session
from nursery_guard._util.checks import check_callable, check_text, check_type
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import describe, encodable, one_line
from nursery_guard.agents import Agent, AgentFn, Agents, access_of
from nursery_guard.config import Config
from nursery_guard.config._config import key_variables
from nursery_guard.delegations import Delegations, Summariser
from nursery_guard.store import Store
from nursery_guard.tools import _rendering
from nursery_guard.tools._parameters import arguments_for, quoted, schema_of
from nursery_guard.tools._plans import PlanTools
from nursery_guard.tools._registry import LongResult
from nursery_guard.tools._task_tools import WorkTools
from nursery_guard.tools._tool import Tool, ToolError, ToolResult

logger = logging.getLogger("nursery_guard")

Shape = Literal["openai", "anthropic", "mcp"]
_SCHEMA_KEYS = {"openai": "parameters", "anthropic": "input_schema", "mcp": "inputSchema"}
_CHOICES = {"task": "subagent_type", "delegate": "agent", "monitor": "watcher"}
"""The tools that start something, each with the argument that says what."""
_PAGED = ("task", "task_wait", "task_stop", "delegation_read")


class Toolset:
    """The tools of one tree: ours and the host's `tools`, or those of them named in `only`."""

    def __init__(
        self,
        root: RootSession,
        agents: Iterable[Agent] = (),
        *,
        config: Config = Config(),  # noqa: B008 (it is frozen)
        store: Store | None = None,
        summariser: Summariser | None = None,
        tools: Iterable[Tool] = (),
        watchers: Mapping[str, AgentFn] | None = None,
        only: Iterable[str] | None = None,
    ) -> None:
        check_type("config", config, Config)
        self._watchers = dict(watchers or {})
        for name, watcher in self._watchers.items():
            check_text("each name in watchers", name)
            check_callable("each of watchers", watcher)
        self.config = config
        self._keys = Keys(key_variables(config))
        self.agents = agents if isinstance(agents, Agents) else Agents(agents)
        self.delegations = Delegations(
            root, self.agents, store, timeout=config.delegation_timeout, summariser=summariser
        )
        work = WorkTools(self.agents, self.delegations, self._watchers, config)
        self._kept = work.kept
        self._tools: dict[str, Tool] = {}
        for tool in (*work.tools(), *PlanTools(self.delegations.store).tools(), *tools):
            check_type("each of tools", tool, Tool)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"there is already a tool called {tool.name!r}")
        if only is not None:
            if isinstance(only, str):
                raise TypeError(f"only must be a list of names, such as [{only!r}]")
            try:
                self._tools = {name: self._tools[name] for name in only}
            except KeyError as name:
                raise ValueError(f"only must be of {', '.join(self._tools)}, not {name}") from None

    def schemas(self, session: Session, shape: Shape = "openai") -> list[dict[str, Any]]:
        """The tools to offer this session, as that API takes them."""
        if shape not in _SCHEMA_KEYS:
            raise ValueError(f"shape must be one of {', '.join(_SCHEMA_KEYS)}, not {shape!r}")
        schemas = []
        for tool in self._offered(session):
            description, schema = tool.description, schema_of(tool._parameters)
            if tool.name in _CHOICES:
                choices = self._choices(session, tool.name)
                schema["properties"][_CHOICES[tool.name]]["enum"] = list(choices)
                menu = [f"- {name}: {about}" for name, about in choices.items() if about]
                description = "\n".join([description, *menu])
            if tool.name == "task" and session.depth > 1:
                description += f"\n{_place(session)}"
            entry = {"name": tool.name, "description": description, _SCHEMA_KEYS[shape]: schema}
            schemas.append({"type": "function", "function": entry} if shape == "openai" else entry)
        return schemas

    def instructions(self, session: Session) -> str:
        """For the system prompt: the session's place in the tree, and what is left as of now."""
        words, limits, stats = [_place(session)], session.limits, session.statistics()
        if session.depth > 1:
            words.append("Only your last message reaches the agent that started you.")
        if any(tool.name in ("task", "delegate") for tool in self._offered(session)):
            words.append("You can hand work to subagents.")
            if limits.breadth is not None:
                words.append(f"You may have {limits.breadth} running at once.")
            if limits.tree is not None:
                left = max(0, limits.tree - stats.started)
                words.append(f"The whole tree may start {left} more, so do small jobs yourself.")
        return " ".join(words)

    async def call(
        self, session: Session, name: str, arguments: str | Mapping[str, Any] | None = None
    ) -> ToolResult:
        """Run a model's call, with its arguments as JSON or parsed. Any fault is in the result.

        Cancelling this cancels a foreground task and sees it out. Background work runs on.
        """
        check_type("session", session, Session)
        check_type("name", name, str)
        await trio.lowlevel.checkpoint()
        try:
            result = await self._run(session, name, arguments)
        except NurseryGuardError as error:
            result = ToolResult(error.message, is_error=True)
        except Exception as error:
            logger.exception("the tool %s failed", name)
            result = ToolResult(f"{name} failed: {one_line(describe(error), 1000)}", is_error=True)
        text = self._keys.hide(result.text)  # before a page can cut one in two
        if len(text) > _rendering.PAGE and name not in _PAGED:
            text = "".join(_rendering.page(self._kept.add(LongResult(session.id, text)), text, 0))
        return ToolResult(encodable(text), result.is_error)

    async def _run(self, session: Session, name: str, given: object) -> ToolResult:
        # One that is not offered for lack of depth is still run, to get the refusal's advice.
        tool = self._tools.get(name)
        if tool is None or not tool.access <= access_of(session):
            fault = "There is no tool" if tool is None else "You lack the access for the tool"
            offered = ", ".join(each.name for each in self._offered(session)) or "none"
            raise ToolError(f"{fault} {quoted(name)}. Your tools are: {offered}.")
        try:
            arguments = arguments_for(tool._parameters, given)
        except ValueError as error:
            takes = ", ".join(tool._parameters) or "no arguments"
            raise ToolError(
                f"Bad arguments: {error}. Nothing was done. Call again; {name} takes {takes}."
            ) from None
        result = await tool.fn(session, **arguments)
        if isinstance(result, ToolResult):
            return result
        check_type("a tool's result", result, str)
        return ToolResult(result)

    def _offered(self, session: Session) -> list[Tool]:
        starters = {
            name for name in _CHOICES if name in self._tools and self._choices(session, name)
        }
        useless = set(_CHOICES) - starters
        if not (starters or session.children):
            useless |= {"task_wait", "task_stop"}
        access = access_of(session)
        return [t for t in self._tools.values() if t.access <= access and t.name not in useless]

    def _choices(self, session: Session, tool: str) -> dict[str, str]:
        """What this session could start with that tool, by name, each with its description."""
        if not _levels_left(session):
            return {}
        if tool == "monitor":
            return {name: _about(fn) for name, fn in self._watchers.items()}
        agents = self.agents.available(session, read_only=tool == "delegate")
        return {agent.name: agent.description for agent in agents}


def _about(watcher: AgentFn) -> str:
    """Any other callable's docstring is its class's."""
    return one_line(watcher.__doc__ or "", 300) if inspect.isroutine(watcher) else ""


def _levels_left(session: Session) -> int:
    return 0 if session.is_monitor else max(0, session.limits.depth - session.depth)


def _place(session: Session) -> str:
    place = f"You are at level {session.depth} of {session.limits.depth} in a tree of agents"
    if left := _levels_left(session):
        return f"{place}, with {left} more level{'s' * (left > 1)} left below you."
    return f"{place}, and cannot start subagents. Do the work yourself."
