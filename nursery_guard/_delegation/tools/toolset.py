"""Which tools a session is offered, in which shape, and the dispatcher."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
import trio

from nursery_guard import RootSession, Session
from nursery_guard._delegation.agents import AgentFn, _delegates_of
from nursery_guard._delegation.tools import long_results, rendering
from nursery_guard._delegation.tools.parameters import quoted, schema_of
from nursery_guard._delegation.tools.plans import PlanTools
from nursery_guard._delegation.tools.registry import Registry
from nursery_guard._delegation.tools.task_tools import TaskTools, reply_by
from nursery_guard._delegation.tools.tool import Tool, ToolResult, dispatch
from nursery_guard._policy.config import key_variables
from nursery_guard._util.checks import check_callable, check_seconds, check_text, check_type
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable, one_line
from nursery_guard._util.threads import check_tree_thread
from nursery_guard.agents import Agent, Agents, access_of
from nursery_guard.config import Config
from nursery_guard.delegations import Delegations, Summariser
from nursery_guard.store import Store

Shape = Literal["openai", "anthropic", "mcp"]
_SCHEMA_KEYS = {"openai": "parameters", "anthropic": "input_schema", "mcp": "inputSchema"}
_CHOICES = {"task": "subagent_type", "delegate": "agent", "monitor": "watcher"}
"""The tools that start something, each with the argument that says what."""
_READ_ONLY = ("task_wait", "delegation_read", "delegation_list", "plan_read")
_PAGED = ("task", "task_wait", "task_stop", "delegation_read")


@protected
class Toolset:
    """All that the models of one tree need in order to delegate: schemas, and a dispatcher.

    Work is shown as `<task id="…" state="running|completed|error">`, around `<task_result>` or
    `<task_error>`. The same calls give the same ids and text in every run. Timing decides only when
    a notice of background work arrives, what unfinished work shows, and which branch meets a shared
    limit.

    - `task_timeout` stops a foreground task, and counts its time in a queue or with an approver. A
      wait that names no timeout lasts as long. A monitor's default is `delegation_timeout`.
    - After `max_resumes`, resumes are refused until `RootSession.reset_started`.
    - `task_stop` answers once the slot is free, or else after the tree's `stop_grace`.
    - The last 500 tasks that ended are remembered, and 20 million characters of each session's
      other cut results. An older task can be read from the store, but not resumed.
    - A `task_id` that does not look like an id starts a new task, and the result says so.
    - If a task is resumed before its result was read, the next answer has both results. Its file
      keeps the earlier result until the new run ends, and after that too if the result was unread
      or the new one is not whole.

    Args:
        root: The tree. Limits come from here, so open it from the same config.
        agents: Those that models may start. The config's `[agents]` are not read here.
        config: Gives `task_timeout`, `delegation_timeout` and `max_resumes`, and a `ModelLoop`'s
            settings.
        store: Where delegations and the plan are kept, as for `Delegations`. If it is given, each
            task's result is kept there too.
        summariser: As for `Delegations`.
        tools: Tools of your own, beside the library's.
        watchers: What the `monitor` tool can start, by name. Each is
            `async (session, description) -> str`, and a model reads its docstring.
        only: The names of the tools to keep, for example for a small model.

    Raises:
        ValueError: Two tools have one name, or `only` has a name that no tool has.

    Example:
        ```python
        toolset = Toolset(root, presets(run))
        reply = await ask_the_model(messages, tools=toolset.schemas(root))
        for call in reply.tool_calls:
            result = await toolset.call(root, call.name, call.arguments)
        ```
    """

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
        """The settings that it was given."""
        self.agents = agents if isinstance(agents, Agents) else Agents(agents)
        """The agents that models may start. More can be added at any time."""
        self.delegations = Delegations(
            root, self.agents, store, timeout=config.delegation_timeout, summariser=summariser
        )
        """The service behind `delegate`, `delegation_read` and `delegation_list`."""
        self._root = root
        Keys(key_variables(config))  # from here on, every `Keys` hides these too
        registry = Registry(None if store is None else self.delegations)
        task_tools = TaskTools(self.agents, self.delegations, self._watchers, config, registry)
        self._ours = (*task_tools.tools(), *PlanTools(self.delegations.store).tools())
        self._tools: dict[str, Tool] = {}
        for tool in (*self._ours, *tools):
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
        """Describe the tools that this session can use, as an API takes them.

        A session is not offered a tool that it lacks the access for, nor any that starts
        something if it is on the last level or its `delegates` is empty.

        Args:
            session: Whose tools.
            shape: "openai", "anthropic" or "mcp". The last has MCP's annotations too.
        """
        if shape not in _SCHEMA_KEYS:
            raise ValueError(f"shape must be one of {', '.join(_SCHEMA_KEYS)}, not {shape!r}")
        entries = [self._entry(session, tool, shape) for tool in self._offered(session)]
        if shape == "openai":
            return [{"type": "function", "function": entry} for entry in entries]
        return entries

    def _entry(self, session: Session, tool: Tool, shape: Shape) -> dict[str, Any]:
        lines, schema = [tool.description], schema_of(tool._parameters)
        if tool in self._ours and tool.name in _CHOICES:
            choices = self._choices(session, tool.name)
            schema["properties"][_CHOICES[tool.name]]["enum"] = list(choices)
            lines += [f"- {name}: {about}" for name, about in choices.items() if about]
        if tool.name == "task" and session.depth > 1:
            lines.append(_place(session))
        entry = {"name": tool.name, "description": "\n".join(lines), _SCHEMA_KEYS[shape]: schema}
        if shape == "mcp":
            entry["annotations"] = self._hints(session, tool)
        return entry

    def _hints(self, session: Session, tool: Tool) -> dict[str, bool]:
        """What a tool does to the world, as MCP's annotations. A client asks the person by them."""
        if tool not in self._ours:
            read_only = idempotent = tool.access.isdisjoint({"write", "shell"})
            destructive, open_world = (
                not read_only,
                not tool.access.isdisjoint({"network", "shell"}),
            )
        elif tool.name in _CHOICES or tool.name == "task_send":
            # Setting an agent to work is never read-only: it spends money, on a model elsewhere.
            read_only, idempotent, open_world = False, False, True
            writers = any(map(self.agents._can_change_things, self.agents.available(session)))
            destructive = writers and tool.name in ("task", "task_send")
        else:
            read_only = tool.name in _READ_ONLY
            destructive, idempotent, open_world = not read_only, True, False
        return {
            "readOnlyHint": read_only,
            "destructiveHint": destructive,
            "idempotentHint": idempotent,
            "openWorldHint": open_world,
        }

    def instructions(self, session: Session) -> str:
        """Write a few sentences for the system prompt: the session's level, and its limits."""
        words, limits = [_place(session)], session.limits
        if session.depth > 1:
            words.append("Only your last message reaches the agent that started you.")
        if any(tool.name in ("task", "delegate") for tool in self._offered(session)):
            words.append("You can hand work to subagents.")
            if limits.breadth is not None:
                words.append(f"You may have {limits.breadth} running at once.")
            if limits.tree is not None:
                # Not how many are left, which depends on what other branches have done by now.
                words.append(f"The whole tree may start {limits.tree}, so do small jobs yourself.")
        return " ".join(words)

    async def call(
        self,
        session: Session,
        name: str,
        arguments: str | Mapping[str, Any] | None = None,
        *,
        reply_within: float | None = None,
    ) -> ToolResult:
        """Run a model's call of a tool.

        Cancelling this stops a foreground task and sees it out. The session's inbox then has a
        notice with the task's id and its partial work. Background work runs on.

        Args:
            session: The session whose model made the call.
            name: The tool's name.
            arguments: As JSON, or parsed.
            reply_within: Seconds, for a caller that gives up on slow calls. A foreground task that
                is still running by then goes on in the background, free of `task_timeout`, and the
                result has its id. Waits end by then too. This cuts short neither a question to
                the person nor a tool of your own.

        Returns:
            What to tell the model, with secrets hidden. A refusal, a bad argument, an unknown
            tool or id, and an exception in a tool all come back as text that says what to do,
            with `is_error` set.

        Raises:
            RuntimeError: The caller is not in the tree's thread.
        """
        check_type("session", session, Session)
        check_type("name", name, str)
        if reply_within is not None:
            check_seconds("reply_within", reply_within)
        check_tree_thread(self._root, "a toolset")
        await trio.lowlevel.checkpoint()
        # A tool that is not offered for lack of depth is still run, to get the refusal's advice.
        tool = self._tools.get(name)
        if tool is None or not tool.access <= access_of(session):
            fault = "There is no tool" if tool is None else "You lack the access for the tool"
            offered = ", ".join(each.name for each in self._offered(session)) or "none"
            words = f"{fault} {quoted(name)}. Your tools are: {offered}."
            return self._fit_to_show(session, name, ToolResult(words, is_error=True))
        seconds = math.inf if reply_within is None else reply_within
        token = reply_by.set(trio.current_time() + seconds)
        try:
            result = await dispatch(tool, session, arguments)
        finally:
            reply_by.reset(token)
        return self._fit_to_show(session, name, result)

    def _fit_to_show(self, session: Session, name: str, result: ToolResult) -> ToolResult:
        text = Keys().hide(result.text)  # before a page can cut a key in two
        if name not in _PAGED and not rendering.fits_a_page(text):
            text = "".join(rendering.page(long_results.keep(session, text), text, 0))
        return attrs.evolve(result, text=encodable(text))

    def _park(self, session: Session, text: str) -> str | None:
        """Keep a result that is leaving the session's context, and return an id to read it by.

        Without the tool `delegation_read` nothing could read it, and this returns None.
        """
        if "delegation_read" not in self._tools:
            return None
        return long_results.keep(session, text)

    def _offered(self, session: Session) -> list[Tool]:
        starters = {tool.name for tool in self._ours} & _CHOICES.keys() & self._tools.keys()
        useless = {name for name in starters if not self._choices(session, name)}
        if useless == starters and not session.children:
            useless |= {"task_wait", "task_stop", "task_send"}
        access = access_of(session)
        allowed = [tool for tool in self._tools.values() if tool.access <= access]
        return [tool for tool in allowed if tool.name not in useless]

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
    if session.is_monitor or _delegates_of(session) == ():
        return 0
    return max(0, session.limits.depth - session.depth)


def _place(session: Session) -> str:
    place = f"You are at level {session.depth} of {session.limits.depth} in a tree of agents"
    if left := _levels_left(session):
        return f"{place}, with {left} more level{'s' * (left > 1)} left below you."
    return f"{place}, and cannot start subagents. Do the work yourself."
