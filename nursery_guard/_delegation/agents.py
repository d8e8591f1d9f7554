"""The code behind `nursery_guard.agents`."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import attrs

from nursery_guard import Budget, NurseryGuardError, Session, SessionLocal, Subagent
from nursery_guard._delegation.notices.outcome import text_of
from nursery_guard._delegation.notices.parent_messages import refuse_messages_if_marked
from nursery_guard._util.checks import (
    ACCESS,
    check_access,
    check_callable,
    check_seconds,
    check_text,
    check_type,
)
from nursery_guard._util.exceptions import is_a
from nursery_guard._util.interrupts import await_user, call_user, protected
from nursery_guard._util.text import one_line
from nursery_guard._util.threads import check_tree_thread
from nursery_guard.approval import ask_to_start

AgentFn = Callable[[Session, str], Awaitable[str]]


class UnknownAgentError(NurseryGuardError):
    """No agent has that name. The message lists those that can be started."""


class AccessError(NurseryGuardError):
    """The caller's access or `delegates`, or this way of starting it, rules that agent out."""


def _names_or_none(names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"delegates must be None or a list of names, not {names!r}")
    names = tuple(names)
    for name in names:
        check_text("each of delegates", name)
    return names


@attrs.frozen
class Agent:
    """A named role that a model can hand work to.

    Example:
        ```python
        Agent("critic", "Finds faults in a draft.", loop.run, budget=lambda: Budget(usd=0.50))
        ```
    """

    name: str
    """What a model calls it."""
    description: str
    """What it is good for. A model chooses by this."""
    run: AgentFn
    """`async run(session, prompt) -> str`, which does the work."""
    access: frozenset[str] = attrs.field(default=frozenset(), converter=check_access, kw_only=True)
    """Any of "read", "write", "shell" and "network"."""
    delegates: tuple[str, ...] | None = attrs.field(
        default=None, converter=_names_or_none, kw_only=True
    )
    """The names of the agents that it may start, whatever their access.

    With an empty list it starts nothing. With None it may start those within its own access.
    """
    model: str | None = attrs.field(default=None, kw_only=True)
    """The model of its sessions, which chooses their `Capacity` pool."""
    timeout: float | None = attrs.field(default=None, kw_only=True)
    """The seconds that each run may take. If its starter gives a timeout too, the shorter holds."""
    budget: Callable[[], Budget | None] | None = attrs.field(default=None, kw_only=True)
    """Makes the budget for each new subagent and its subtree. A resume keeps that budget."""

    def __attrs_post_init__(self) -> None:
        check_text("name", self.name)
        check_type("description", self.description, str)
        check_callable("run", self.run)
        if self.model is not None:
            check_text("model", self.model)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        if self.budget is not None:
            check_callable("budget", self.budget)

    @property
    def read_only(self) -> bool:
        """Whether it has neither write nor shell access itself."""
        return self.access.isdisjoint({"write", "shell"})


def presets(run: AgentFn, *, model: str | None = None) -> list[Agent]:
    """Make the usual four roles, all with the same way to run and the same model.

    Returns:
        `researcher` (network), `explore` (read), `coder` (read, write and shell) and `scribe`
        (read and write).
    """
    roles = [
        ("researcher", "Looks things up outside the project, and cites its sources.", {"network"}),
        ("explore", "Searches and reads the project's files, and reports on them.", {"read"}),
        ("coder", "Changes code and runs commands, offline.", {"read", "write", "shell"}),
        ("scribe", "Writes and edits documents.", {"read", "write"}),
    ]
    return [Agent(name, about, run, access=access, model=model) for name, about, access in roles]


@attrs.frozen
class _Rights:
    """What a session has by being started as an agent."""

    access: frozenset[str]
    delegates: tuple[str, ...] | None
    listed: bool
    """Whether its parent's `delegates` named it, so that its parent's access does not bound it."""


# Each set of rights that a session has been given, with the number of the run from which it holds.
# One would not do: a resume as another agent can be queued behind a run that is still at work.
_rights_from_run = SessionLocal[tuple[tuple[int, _Rights], ...]]("rights", ())

# The parent, the agent's name and its rights, inside a call of `Agents.start`. Observers hear of
# the admission from within that call, before it has a session to give the rights to.
_starting: ContextVar[tuple[Session, str, _Rights] | None] = ContextVar("starting", default=None)


def access_of(session: Session) -> frozenset[str]:
    """Return what a session may touch.

    The root has every access. An agent has its own, from the moment that it is admitted, and
    keeps it when it is resumed. Any other session has its parent's. None has more than its
    parent, unless the parent's `delegates` names it.
    """
    if session.parent is None:
        return frozenset(ACCESS)
    rights = _own_rights(session)
    if rights is None:
        return access_of(session.parent)
    return rights.access if rights.listed else rights.access & access_of(session.parent)


def _delegates_of(session: Session) -> tuple[str, ...] | None:
    """A session that is no agent works for its parent, and so has its parent's list."""
    if session.parent is None:
        return None
    rights = _own_rights(session)
    return _delegates_of(session.parent) if rights is None else rights.delegates


def _own_rights(session: Session) -> _Rights | None:
    starting = _starting.get()
    if starting is not None:
        parent, name, rights = starting
        if session.parent is parent and session.name == name:
            return rights
    for first_run, rights in reversed(_rights_from_run.get(session)):
        if first_run <= session.run:
            return rights
    return None


def _give_rights(session: Session, rights: _Rights) -> None:
    history = _rights_from_run.get(session)
    if not history or history[-1][1] != rights:
        _rights_from_run.set(session, (*history, (session.run, rights)))


class Agents(Mapping[str, Agent]):
    """The agents that a tree may start, by name. A later agent replaces an earlier namesake."""

    def __init__(self, agents: Iterable[Agent] = ()) -> None:
        self._agents: dict[str, Agent] = {}
        self.add(*agents)

    def add(self, *agents: Agent) -> None:
        """Add agents, for example ones that run on a loop which needed the toolset first."""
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
        """List the agents that `start` would accept.

        They are those that the parent's `delegates` names, or if it has no such list, those whose
        access is within its own. An agent's access here includes that of its own `delegates`.
        """
        listed, own = _delegates_of(parent), access_of(parent)
        if listed is None:
            allowed = [agent for agent in self.values() if self._reach(agent) <= own]
        else:
            allowed = [agent for agent in self.values() if agent.name in listed]
        return [agent for agent in allowed if not (read_only and self._can_change_things(agent))]

    def may_show(self, name: str, reader: Session) -> bool:
        """Whether the reader may see that agent's work, which can quote whatever it could read.

        It may always see the work of an agent that its `delegates` names.
        """
        if "read" in access_of(reader) or name in (_delegates_of(reader) or ()):
            return True
        return name in self and "read" not in self._reach(self[name])

    def _reach(self, agent: Agent) -> frozenset[str]:
        """All the access that starting this agent can put to use, at any level below it."""
        reached, names = [agent], {agent.name}
        for each in reached:
            for name in each.delegates or ():
                if name in self and name not in names:
                    names.add(name)
                    reached.append(self[name])
        return agent.access.union(*(each.access for each in reached))

    def _can_change_things(self, agent: Agent) -> bool:
        return not self._reach(agent).isdisjoint({"write", "shell"})

    @protected
    async def start(
        self, parent: Session, name: str, prompt: str, *, read_only: bool = False, **options: Any
    ) -> Subagent[str]:
        """Start an agent in the background. If this is cancelled, nothing has started.

        Args:
            parent: The session whose subagent it will be.
            name: Which agent.
            prompt: Its job. The first line may give a reason to pass a limit.
            read_only: Refuse an agent that has write or shell access, or can start one that has.
            **options: For `nursery_guard.approval.ask_to_start`, such as `timeout` or `resume`.

        Raises:
            UnknownAgentError: No agent has that name.
            AccessError: The agent is not among those that are `available` to the parent.
            SpawnRefusedError: A limit says no.
        """
        check_type("parent", parent, Session)
        check_tree_thread(parent, "a session")
        agent = self._choose(parent, name, read_only)

        @protected  # or Ctrl-C could lose a result on its way out
        async def run(session: Session, task: str) -> str:
            _starting.set(None)  # this task has a copy of its starter's context
            result = await await_user(agent.run, session, task)
            if not is_a(result, str):
                kind = type(result).__name__
                raise TypeError(f"the result of agent {agent.name!r} must be a str, not a {kind}")
            return text_of(result)

        options = _with_own_limits(agent, options)
        rights = _Rights(agent.access, agent.delegates, listed=_delegates_of(parent) is not None)
        token = _starting.set((parent, name, rights))
        try:
            child = await ask_to_start(parent, run, prompt, name=name, model=agent.model, **options)
        finally:
            _starting.reset(token)
        # No task has run since the admission, so none has seen the child without these.
        _give_rights(child.session, rights)
        refuse_messages_if_marked(child, agent.run)
        return child

    def _choose(self, parent: Session, name: str, read_only: bool) -> Agent:
        check_type("name", name, str)
        valid = self.available(parent, read_only=read_only)
        names = ", ".join(agent.name for agent in valid)
        advice = f"Choose from: {names}." if valid else "There is none to choose. Do it yourself."
        if name not in self:
            raise UnknownAgentError(f"No agent is called {one_line(name, 60)!r}. {advice}")
        agent = self[name]
        listed = _delegates_of(parent)
        if listed is not None and name not in listed:
            raise AccessError(f"Agent {name!r} is not one that you may start. {advice}")
        beyond = ", ".join(sorted(self._reach(agent) - access_of(parent)))
        if listed is None and beyond:
            raise AccessError(f"Agent {name!r} has access that you lack ({beyond}). {advice}")
        if read_only and self._can_change_things(agent):
            raise AccessError(
                f"Agent {name!r} can change things, so it cannot be delegated to. "
                f"Run it with the task tool instead, or delegate to another. {advice}"
            )
        return agent


def _with_own_limits(agent: Agent, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a start, with the agent's own timeout and budget among them."""
    options = dict(given)
    if agent.timeout is not None:
        timeout = options.get("timeout")
        options["timeout"] = agent.timeout if timeout is None else min(timeout, agent.timeout)
    is_new = options.get("resume") is None
    if agent.budget is not None and is_new and options.get("budget") is None:
        options["budget"] = call_user(agent.budget)
    return options
