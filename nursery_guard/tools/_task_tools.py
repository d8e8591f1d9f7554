"""The tools that start, await and stop work. A model reads their docstrings and annotations."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

import attrs
import trio

from nursery_guard import Session, Subagent
from nursery_guard._util.ids import is_below
from nursery_guard._util.text import escape, one_line
from nursery_guard.agents import AgentFn, Agents
from nursery_guard.approval import ask_to_monitor
from nursery_guard.config import Config
from nursery_guard.delegations import Delegations
from nursery_guard.notices import inbox_of
from nursery_guard.store import InvalidNameError, Status, UnknownDelegationError
from nursery_guard.tools import _rendering
from nursery_guard.tools._parameters import quoted
from nursery_guard.tools._registry import STILL_RUNNING, Kept, LongResult, Task
from nursery_guard.tools._tool import Tool, ToolError, ToolResult

TaskId = Annotated[str, "The id of a task, a delegation or a monitor."]
Prompt = Annotated[str, "The whole job. The agent sees nothing else of this conversation."]

_STARTED = "It has started. A notice will tell you of its end, so do not poll."
_UNKNOWN = (InvalidNameError, UnknownDelegationError)


@attrs.frozen
class WorkTools:
    agents: Agents
    delegations: Delegations
    watchers: Mapping[str, AgentFn]
    config: Config
    kept: Kept = attrs.Factory(Kept)

    def tools(self) -> list[Tool]:
        fns: list[Callable[..., Awaitable[str | ToolResult]]] = [
            self.task,
            self.task_wait,
            self.task_stop,
            self.delegate,
            self.delegation_read,
            self.delegation_list,
        ]
        if self.watchers:
            fns.append(self.monitor)
        return [Tool(fn, access=()) for fn in fns]

    # Starting

    async def task(
        self,
        session: Session,
        description: Annotated[str, "The job in a few words."],
        prompt: Prompt,
        subagent_type: str,
        task_id: Annotated[str, "To continue one of your earlier tasks: its id."] = "",
        background: Annotated[bool, "Return at once, and get a notice when it ends."] = False,
    ) -> ToolResult:
        """Run a subagent on a job, and get its result."""
        if background:
            id, task = await self._start(session, subagent_type, prompt, task_id)
            _watch(session, task.latest, id, description)
            return _rendering.running(id, _STARTED)

        seconds, started = self.config.task_timeout, None
        async with session.waiting():
            with _deadline(seconds) as deadline:
                id, task = started = await self._start(session, subagent_type, prompt, task_id)
                run = task.latest
                await task.wait_or_withdraw(run)
        if started is None or (deadline.cancelled_caught and run not in task.runs):
            raise ToolError(
                f"It could not begin within {seconds:g} seconds, so this prompt was dropped. "
                "Wait for your other work to end, or do this yourself."
            )
        if task.latest is not run:  # a parallel call has resumed it again
            task = Task([run])
        if deadline.cancelled_caught:
            task.overran = seconds
        return task.answer(id)

    async def _start(self, session: Session, agent: str, prompt: str, id: str) -> tuple[str, Task]:
        if not id:
            task = Task([await self.agents.start(session, agent, prompt)])
            return self.kept.add(task), task
        if not isinstance(earlier := self.kept.get(id), Task):
            raise ToolError(
                f"There is no task {quoted(id)} to continue. Leave task_id out to start a new one."
            )
        before = earlier.latest
        if before.session.is_monitor or not earlier.is_child_of(session):
            raise ToolError(f"{id} is not a subagent of your own. Leave task_id out to start one.")
        if before.name != agent:  # or what it has seen would pass to an agent with other access
            raise ToolError(f"To continue {id}, give its own subagent_type, {before.name!r}.")
        earlier.resumed(await self.agents.start(session, agent, prompt, resume=before))
        self.kept.pop(id, None)
        self.kept[id] = earlier  # as the newest
        return id, earlier

    async def delegate(self, session: Session, prompt: Prompt, agent: str) -> ToolResult:
        """Start a read-only agent in the background. Its result is saved, for delegation_read."""
        return _rendering.running(await self.delegations.delegate(session, agent, prompt), _STARTED)

    async def monitor(
        self,
        session: Session,
        description: Annotated[str, "What to watch for."],
        watcher: str,
        timeout: Annotated[float | None, "In seconds. 0 is none."] = None,
    ) -> ToolResult:
        """Start a watcher in the background. It is stopped when you finish."""
        if watcher not in self.watchers:
            names = ", ".join(self.watchers)
            raise ToolError(f"No watcher is called {quoted(watcher)}. Choose from: {names}.")
        timeout = _seconds(timeout, self.config.delegation_timeout) or None
        child = await ask_to_monitor(
            session, self.watchers[watcher], description, name=watcher, timeout=timeout
        )
        id = self.kept.add(Task([child]))
        _watch(session, child, id, description)
        return _rendering.running(id, _STARTED)

    # Waiting, reading and stopping

    async def task_wait(
        self,
        session: Session,
        task_id: TaskId,
        timeout: Annotated[float | None, "In seconds. After it, the task runs on."] = None,
    ) -> ToolResult:
        """Wait for background work to end, and get its result."""
        return await self._wait(session, task_id, 0, _seconds(timeout, self.config.task_timeout))

    async def delegation_read(
        self,
        session: Session,
        id: Annotated[str, "The id of a delegation, or of any result that was cut."],
        offset: Annotated[int, "The character to start at."] = 0,
    ) -> ToolResult:
        """Get a delegation's result, a page at a time. Waits if it is still running."""
        if isinstance(long := self.kept.get(id), LongResult) and long.owner_id == session.id:
            return ToolResult("".join(_rendering.page(id, long.text, offset)))
        return await self._wait(session, id, offset, self.config.task_timeout)

    async def _wait(self, session: Session, id: str, offset: int, most: float | None) -> ToolResult:
        id = id.removeprefix("ref:")
        if isinstance(task := self.kept.get(id), Task):
            if not (
                task.latest.session.is_monitor or self.agents.may_show(task.latest.name, session)
            ):
                raise ToolError(f"Task {id} may quote files, and you lack read access.")
            if not task.ended:
                async with session.waiting():  # outside the deadline, to queue for the permit again
                    with _deadline(most):
                        await task.wait()
            answer = task.answer(id, offset, to_parent=task.is_child_of(session))
            if task.ended:
                inbox_of(session).dismiss(id)
            return answer
        try:
            return await self._read_delegation(session, id, offset, most)
        except _UNKNOWN:
            raise _unknown(id) from None

    async def _read_delegation(
        self, session: Session, id: str, offset: int, most: float | None
    ) -> ToolResult:
        try:
            record, text = await self.delegations.read(session, id, timeout=most)
        except TimeoutError:
            return _rendering.running(id, STILL_RUNNING)
        if record.status is Status.COMPLETE:
            return _rendering.completed(id, text, offset, note=record.error)
        why = f"It ended with the status {record.status}. {record.error or ''}"
        why = why.replace(f"({record.session})", f"({id})")  # the id that the model knows
        return _rendering.failed(id, why, text, offset)

    async def task_stop(self, session: Session, task_id: TaskId) -> str:
        """Stop background work that you or your subagents started, and all that it started."""
        id = task_id.removeprefix("ref:")
        if isinstance(task := self.kept.get(id), Task):
            if not is_below(task.latest.id, session.id):
                raise ToolError(f"{id} is not yours to stop: you can stop only your descendants.")
            for run in tuple(task.runs):
                run.cancel()
            for run in tuple(task.runs):
                await run.wait()
        else:
            try:
                await self.delegations.stop(session, id)
            except _UNKNOWN:
                raise _unknown(id) from None
        return (await self._wait(session, id, 0, 0)).text  # a parallel call may have resumed it

    async def delegation_list(self, session: Session) -> str:
        """List the delegations, those from before a restart too, and which are unread."""
        listing = await self.delegations.list()
        lines = [
            f"{each.id} [{each.status}{', unread' if each.unread and each.status.ended else ''}] "
            f"{one_line(each.title, 60)}: {one_line(each.description, 200)}"
            for each in reversed(listing.delegations)
            if self.agents.may_show(each.agent, session)
        ]
        lines += [f"Damaged: {message}" for message in listing.damaged]
        return escape("\n".join(lines)) or "There are no delegations."


def _watch(session: Session, child: Subagent[str], id: str, description: str) -> None:
    retrieval = f'task_wait(task_id="{id}")'
    inbox_of(session).watch(child, id, description=one_line(description, 150), retrieval=retrieval)


def _deadline(seconds: float | None) -> trio.CancelScope:
    return trio.CancelScope() if seconds is None else trio.move_on_after(seconds)


def _seconds(given: float | None, default: float | None) -> float | None:
    if given is not None and given < 0:
        raise ToolError("timeout must be 0 or more seconds.")
    return default if given is None else given


def _unknown(id: str) -> ToolError:
    return ToolError(
        f"Nothing has the id {quoted(id)}. Use one that an earlier call gave you, "
        "or find it with delegation_list."
    )
