"""The tools that start, await and stop work. A model reads their docstrings and annotations."""

import contextvars
import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Annotated

import attrs
import trio

from nursery_guard import Session, SessionLocal
from nursery_guard._delegation.agents import AgentFn, _delegates_of
from nursery_guard._delegation.delegations.jobs import Job, next_seed
from nursery_guard._delegation.delegations.recap import status_in_words
from nursery_guard._delegation.notices.parent_messages import send_as, too_late
from nursery_guard._delegation.tools import long_results, rendering
from nursery_guard._delegation.tools.foreground_call import ForegroundCall
from nursery_guard._delegation.tools.parameters import quoted
from nursery_guard._delegation.tools.registry import Registry, StartedTask, looks_like_an_id
from nursery_guard._delegation.tools.tool import ResumeLimitError, Tool, ToolError, ToolResult
from nursery_guard._util.ids import parent_id
from nursery_guard._util.interrupts import protected, protected_contextmanager
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import escape, one_line
from nursery_guard.agents import Agents
from nursery_guard.approval import ask_to_monitor
from nursery_guard.config import Config
from nursery_guard.delegations import Delegations
from nursery_guard.events import Described
from nursery_guard.notices import inbox_of
from nursery_guard.store import InvalidNameError, UnknownDelegationError

TaskId = Annotated[str, "The id of a task, a delegation or a monitor."]
Prompt = Annotated[str, "The whole job. The agent sees nothing else of this conversation."]

reply_by: contextvars.ContextVar[float] = contextvars.ContextVar("reply_by")
"""The time by which the call in hand must answer. `Toolset.call` sets it for each call."""

_LONGEST_DESCRIPTION = 200
_STARTED = "It has started. A notice will tell you of its end, so do not poll."
_STILL_RUNNING = "It is still running. Carry on with other work, wait again, or use task_stop."
_MESSAGE_CAME = "It is still running. Your wait was cut short, because a message has come for you."
_STILL_STOPPING = (
    "It was told to stop, and is still stopping. It keeps its slot until it has. "
    "Carry on with other work."
)
_SENT = "Sent. It gets the message at its next turn. If it ends first, a notice will tell you."


@protected
@attrs.frozen
class TaskTools:
    agents: Agents
    delegations: Delegations
    watchers: Mapping[str, AgentFn]
    config: Config
    registry: Registry

    def tools(self) -> list[Tool]:
        fns: list[Callable[..., Awaitable[str | ToolResult]]] = [
            self.task,
            self.task_wait,
            self.task_stop,
            self.delegate,
            self.delegation_read,
            self.delegation_list,
            self.task_send,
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
        id = _bare(task_id)
        is_resume = looks_like_an_id(id)
        if is_resume:
            start = functools.partial(self._resume, session, subagent_type, description, prompt, id)
        else:
            seed = next_seed(session, "task", subagent_type, description, prompt)
            start = functools.partial(
                self._start, session, subagent_type, description, prompt, seed
            )

        if background:
            result = _in_background(session, await start(), description)
        else:
            timeout = self.config.task_timeout
            call = ForegroundCall(session, description, timeout, reply_by.get())
            result = await call.run(start)

        if is_resume or not id:
            return result
        note = f"{quoted(id)} is not an id that you were given, so a new task was started."
        return attrs.evolve(result, text=f"{result.text}\n{note} Its id is {result.task_id}.")

    async def _start(
        self, session: Session, agent: str, description: str, prompt: str, seed: str
    ) -> StartedTask:
        run = await self.agents.start(session, agent, prompt)
        _describe(run.session, description)
        return await self.registry.add(session, run, prompt, seed)

    async def _resume(
        self, session: Session, agent: str, description: str, prompt: str, id: str
    ) -> StartedTask:
        task = self.registry.get(id)
        if task is None:
            raise ToolError(
                f"There is no task {quoted(id)} to continue. Leave task_id out to start a new one."
            )
        if task.agent is None or not task.is_child_of(session):
            raise ToolError(f"{id} is not a subagent of your own. Leave task_id out to start one.")
        if task.agent != agent:  # or what it has seen would pass to an agent with other access
            raise ToolError(f"To continue {id}, give its own subagent_type, {task.agent!r}.")
        with _counted_resume(session, self.config.max_resumes):
            run = await self.agents.start(session, agent, prompt, resume=task.latest)
        _describe(run.session, description)
        self.registry.add_resume(session, task, run)
        return task

    async def delegate(self, session: Session, prompt: Prompt, agent: str) -> ToolResult:
        """Start a read-only agent in the background. Its result is saved, for delegation_read."""
        return rendering.running(await self.delegations.delegate(session, agent, prompt), _STARTED)

    async def monitor(
        self,
        session: Session,
        description: Annotated[str, "What to watch for."],
        watcher: str,
        timeout: Annotated[float | None, "In seconds. 0 is none."] = None,
    ) -> ToolResult:
        """Start a watcher in the background. It is stopped when you finish."""
        if _delegates_of(session) == ():
            raise ToolError("You may start nothing. Do the work yourself.")
        if watcher not in self.watchers:
            names = ", ".join(self.watchers)
            raise ToolError(f"No watcher is called {quoted(watcher)}. Choose from: {names}.")
        timeout = _seconds(timeout, self.config.delegation_timeout) or None
        seed = next_seed(session, "monitor", watcher, description)
        child = await ask_to_monitor(
            session, self.watchers[watcher], description, name=watcher, timeout=timeout
        )
        task = await self.registry.add(session, child, description, seed)
        return _in_background(session, task, description)

    # Waiting, reading, steering and stopping

    async def task_wait(
        self,
        session: Session,
        task_id: TaskId,
        timeout: Annotated[
            float | None, "In seconds. After it you see the progress, and the task runs on."
        ] = None,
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
        text = long_results.find(session, _bare(id))
        if text is not None:
            return ToolResult("".join(rendering.page(_bare(id), text, offset)))
        return await self._wait(session, id, offset, self.config.task_timeout)

    async def _wait(self, session: Session, id: str, offset: int, most: float | None) -> ToolResult:
        job = await self._find(id)
        job.check_reader(self.agents, session)
        if job.ended:
            return await self._show(session, job, offset, _STILL_RUNNING)

        began = trio.current_time()
        deadline = min(reply_by.get(), math.inf if most is None else began + most)
        scope = trio.CancelScope(deadline=deadline)
        with inbox_of(session)._mailbox.interrupting(scope, job.id) as wait:
            await job.wait_within(session, scope)
        advice = _MESSAGE_CAME if wait.interrupted else _STILL_RUNNING
        result = await self._show(session, job, offset, advice)
        # A monitor may never end, so polling it must not be free.
        may_end = job.ended or job.agent is not None
        return attrs.evolve(result, waited=deadline > began and may_end and not wait.at_once)

    async def task_send(
        self,
        session: Session,
        task_id: TaskId,
        message: Annotated[str, "A correction or a new fact, in at most 10,000 characters."],
    ) -> ToolResult:
        """Send a message to a subagent of your own while it works. This does not wait for it."""
        job = await self._find(task_id)
        if isinstance(job, StartedTask) and job.agent is not None:
            instead = f'To resume it with the message, call task with task_id="{job.id}".'
        else:
            instead = "Only a task can be resumed, so start it afresh with the message."
        if not job.runs and not job.ended:
            raise ToolError(f"Not sent: {job.id} runs in another process.")
        if job.runs and parent_id(job.runs[0].id) != session.id:
            raise ToolError(f"Not sent: {job.id} is not a subagent of your own.")
        run = job.listening_run()
        if run is None:
            raise too_late(job.id, instead, stopping=job.current_run() is not None)
        send_as(run, message, task_id=job.id, instead=instead)
        return rendering.running(job.id, _SENT)

    async def task_stop(self, session: Session, task_id: TaskId) -> ToolResult:
        """Stop background work that you or your subagents started, and all that it started."""
        job = await self._find(task_id)
        job.cancel(session)
        if not job.ended:
            await _wait_while_it_stops(session, job)
        job.check_reader(self.agents, session)
        was_resumed = job.listening_run() is not None  # by a parallel call
        advice = _STILL_RUNNING if was_resumed else _STILL_STOPPING
        return attrs.evolve(await self._show(session, job, 0, advice), is_error=False)

    async def delegation_list(self, session: Session) -> str:
        """List the saved work, that from before a restart too, and which of it is unread."""
        listing = await self.delegations._list_for(session)
        lines = [
            f"{each.id} [{status_in_words(each)}"
            f"{', unread' if each.unread and each.status.ended else ''}] "
            f"{one_line(each.title, 60)}: {one_line(each.description, 200)}"
            for each in reversed(listing.delegations)
        ]
        lines += [f"Unreadable: {message}" for message in listing.damaged]
        return escape("\n".join(lines)) or "There are no delegations."

    async def _find(self, given: str) -> Job:
        id = _bare(given)
        try:
            return self.registry.get(id) or await self.delegations._find(id)
        except (InvalidNameError, UnknownDelegationError):
            raise ToolError(
                f"Nothing has the id {quoted(id)}. Use one that an earlier call gave you, "
                "or find it with delegation_list."
            ) from None

    async def _show(self, reader: Session, job: Job, offset: int, advice: str) -> ToolResult:
        """Show the result, or if there is none yet, the progress and the advice."""
        if not job.ended:
            return rendering.progress(job, advice)
        result = rendering.ending(job, offset)
        await job.mark_read(reader)
        return result


def _describe(child: Session, description: str) -> None:
    if child.observed:
        words = one_line(Keys().hide(description), _LONGEST_DESCRIPTION)
        child.emit(Described(session_id=child.id, run=child.run, description=words))


def _in_background(session: Session, task: StartedTask, description: str) -> ToolResult:
    task.announce(session, task.latest, description)
    return rendering.running(task.id, _STARTED)


async def _wait_while_it_stops(session: Session, job: Job) -> None:
    """Unlike other waits this keeps the permit, which a child that will not stop might hold on to.

    That is safe, because a run that is stopping never queues for one.
    """
    with session.throttled("task_stop"), trio.move_on_at(reply_by.get()):
        with trio.move_on_after(session.stop_grace):
            for run in tuple(job.runs):
                ended = trio.Event()
                run.on_end(ended.set)
                await ended.wait()
        while job.current_run() is None and not job.ended:
            await job.wait_until_saved()


@attrs.define
class _ResumeCount:
    epoch: int
    resumes: int = 0


_resume_count = SessionLocal[_ResumeCount]("resumes")


@protected_contextmanager
def _counted_resume(session: Session, most: int | None) -> Iterator[None]:
    """Count a resume that the block admits, or refuse it.

    Resumes pass no other limit, so without this one a model could go on for ever.
    It counts from the start of the block, so that parallel calls cannot share the last place.
    """
    root = session.root
    epoch = root.statistics().epoch
    count = _resume_count.get(root, None)
    if count is None or count.epoch != epoch:
        count = _ResumeCount(epoch)
        _resume_count.set(root, count)
    if most is not None and count.resumes >= most:
        raise ResumeLimitError(count.resumes, most)
    count.resumes += 1
    try:
        yield
    except BaseException:
        count.resumes -= 1
        raise


def _bare(id: str) -> str:
    """An id as a plan cites it is accepted too."""
    return id.strip().removeprefix("ref:")


def _seconds(given: float | None, default: float | None) -> float | None:
    if given is not None and given < 0:
        raise ToolError("timeout must be 0 or more seconds.")
    return default if given is None else given
