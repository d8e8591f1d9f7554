"""Named agents, and what each may touch."""

import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from nursery_guard import NurseryGuardError, Session, Subagent
from nursery_guard._util.checks import ACCESS, check_access, check_callable, check_text, check_type
from nursery_guard._util.text import one_line
from nursery_guard.approval import ask_to_start

__all__ = ["AccessError", "Agent", "Agents", "UnknownAgentError", "access_of", "presets"]

AgentFn = Callable[[Session, str], Awaitable[str]]


class UnknownAgentError(NurseryGuardError):
    """No agent has that name. The message lists those that can be started."""


class AccessError(NurseryGuardError):
    """That agent has more access than this caller, or this way of starting it, allows."""


@attrs.frozen
class Agent:
    """`run(session, prompt)` does the work. `access` is of read, write, shell and network."""

    name: str
    description: str
    run: AgentFn
    access: frozenset[str] = attrs.field(default=frozenset(), converter=check_access, kw_only=True)
    model: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_text("name", self.name)
        check_type("description", self.description, str)
        check_callable("run", self.run)
        if self.model is not None:
            check_text("model", self.model)

    @property
    def read_only(self) -> bool:
        """Whether it has neither write nor shell, and so may be delegated to."""
        return self.access.isdisjoint({"write", "shell"})


def presets(run: AgentFn, *, model: str | None = None) -> list[Agent]:
    """The usual four roles, all with the same way to run."""
    roles = [
        ("researcher", "Looks things up outside the project, and cites its sources.", {"network"}),
        ("explore", "Searches and reads the project's files, and reports on them.", {"read"}),
        ("coder", "Changes code and runs commands, offline.", {"read", "write", "shell"}),
        ("scribe", "Writes and edits documents.", {"read", "write"}),
    ]
    return [Agent(name, about, run, access=access, model=model) for name, about, access in roles]


_access: weakref.WeakKeyDictionary[Session, frozenset[str]] = weakref.WeakKeyDictionary()


def access_of(session: Session) -> frozenset[str]:
    """The access of the nearest agent at or above this session, or all if there is none."""
    if session in _access:
        return _access[session]
    return frozenset(ACCESS) if session.parent is None else access_of(session.parent)


class Agents(Mapping[str, Agent]):
    """The agents that a tree may start, by name. A later one replaces an earlier namesake."""

    def __init__(self, agents: Iterable[Agent] = ()) -> None:
        self._agents: dict[str, Agent] = {}
        self.add(*agents)

    def add(self, *agents: Agent) -> None:
        for agent in agents:
            check_type("each of agents", agent, Agent)
            self._agents[agent.name] = agent

    def __getitem__(self, name: str) -> Agent:
        return self._agents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)

    def available(self, parent: Session, *, read_only: bool = False) -> list[Agent]:
        """Those whose access is within the parent's own."""
        own = access_of(parent)
        within = [agent for agent in self.values() if agent.access <= own]
        return [agent for agent in within if agent.read_only or not read_only]

    def may_show(self, name: str, reader: Session) -> bool:
        """Whether the reader may see that agent's work, which can quote whatever it could read."""
        return "read" in access_of(reader) or (name in self and "read" not in self[name].access)

    async def start(
        self, parent: Session, name: str, prompt: str, *, read_only: bool = False, **options: Any
    ) -> Subagent[str]:
        """Start an agent in the background, through `ask_to_start`, which takes the options.

        If this is cancelled, nothing has started.
        """
        agent = self._choose(parent, name, read_only)

        async def run(session: Session, task: str) -> str:
            _access[session] = agent.access
            result = await agent.run(session, task)
            check_type(f"the result of agent {agent.name!r}", result, str)
            return result

        return await ask_to_start(parent, run, prompt, name=name, model=agent.model, **options)

    def _choose(self, parent: Session, name: str, read_only: bool) -> Agent:
        check_type("name", name, str)
        valid = self.available(parent, read_only=read_only)
        names = ", ".join(agent.name for agent in valid)
        advice = f"Choose from: {names}." if valid else "There is none to choose. Do it yourself."
        if (agent := self.get(name)) is None:
            raise UnknownAgentError(f"No agent is called {one_line(name, 60)!r}. {advice}")
        if beyond := ", ".join(sorted(agent.access - access_of(parent))):
            raise AccessError(f"Agent {name!r} has access that you lack ({beyond}). {advice}")
        if agent not in valid:
            raise AccessError(
                f"Agent {name!r} can change things, so it cannot be delegated to. "
                f"Run it with the task tool instead, or delegate to another. {advice}"
            )
        return agent
