"""One `task` call that waits for its subagent, and each way in which that wait can end."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from nursery_guard import Session, Subagent
from nursery_guard._delegation.notices.inbox import with_outcome
from nursery_guard._delegation.notices.outcome import partial_of
from nursery_guard._delegation.tools import rendering
from nursery_guard._delegation.tools.registry import StartedTask
from nursery_guard._delegation.tools.tool import ToolError, ToolResult
from nursery_guard.notices import inbox_of

_GOES_ON = (
    "It is taking a while, so it goes on in the background. A notice will tell you of its end, "
    "or you can wait for it with task_wait."
)
_STILL_STOPPING = (
    "It was told to stop, because a foreground task may take {:g} seconds at most, and is still "
    "stopping. A notice will tell you of its end."
)
_CALL_CANCELLED = "Your call was cancelled, so the task was stopped. Give its task_id to go on."


@attrs.define
class ForegroundCall:
    session: Session
    description: str
    timeout: float | None
    """After these seconds the run is stopped."""
    reply_by: float
    """At this time it is left to go on in the background, if that comes first."""
    _overran: bool = False
    _announced: bool = False
    """Whether the caller's inbox has a notice of this run, or is going to."""

    async def run(self, start: Callable[[], Awaitable[StartedTask]]) -> ToolResult:
        """Cancelling this stops the run, leaves a notice of it, and sees it out."""
        deadline = math.inf if self.timeout is None else trio.current_time() + self.timeout
        task = None
        try:
            # Deadlines are inside the wait, so that they queue for the permit like any other end.
            async with self.session.waiting():
                with trio.move_on_at(deadline):
                    task = await start()
                if task is None:
                    raise self._never_began()
                run = task.latest
                await self._attend(task, run, deadline)
        except BaseException:
            if task is not None:  # it may have ended, with the caller in the queue for its permit
                self._announce_cancel(task, run)
            raise
        return await self._answer(task, run)

    async def _attend(self, task: StartedTask, run: Subagent[Any], deadline: float) -> None:
        """Wait until the run has ended, or else leave it to the inbox to announce."""
        try:
            await _wait_until(run, min(deadline, self.reply_by))
            if not run.state.ended and deadline <= self.reply_by:
                await self._stop_for_overrun(task, run)
            if run.state.ended:
                await task.wait_for_save(run)
        except BaseException:
            task.drop_if_not_begun(run)
            self._announce_cancel(task, run)  # now, since its cleanup may outlast the next call
            run.cancel()
            with trio.CancelScope(shield=True):
                await run.wait()
            raise
        if not run.state.ended and run in task.runs:
            task.announce(self.session, run, self.description)
            self._announced = True

    async def _stop_for_overrun(self, task: StartedTask, run: Subagent[Any]) -> None:
        self._overran = True
        task.drop_if_not_begun(run)
        if task.latest is run:
            task.overran = self.timeout
        run.cancel()
        await _wait_until(run, min(trio.current_time() + self.session.stop_grace, self.reply_by))

    async def _answer(self, task: StartedTask, run: Subagent[Any]) -> ToolResult:
        if self._overran and run not in task.runs:
            raise self._never_began()
        if not run.state.ended:
            advice = _STILL_STOPPING.format(self.timeout) if self._overran else _GOES_ON
            return rendering.progress(task, advice)
        if task.latest is not run:  # a parallel call has resumed it again, and will show the rest
            alone = StartedTask(task.id, run)
            alone.overran = self.timeout if self._overran else None
            return rendering.ending(alone, 0)
        result = rendering.ending(task, 0)
        await task.mark_read(self.session)
        return result

    def _announce_cancel(self, task: StartedTask, run: Subagent[Any]) -> None:
        """The caller was never given the id, so without this the work would be lost to it."""
        if self._announced or run not in task.runs:
            return
        self._announced = True
        notice = task.notice(self.description)
        if run.state.ended:
            notice = with_outcome(notice, run)
        else:
            notice = attrs.evolve(notice, status="stopped", error=_CALL_CANCELLED)
        if notice.status != "completed":
            partial = rendering.glimpse(partial_of(run))
            notice = attrs.evolve(notice, partial=partial or None)
        inbox_of(self.session)._add_end(notice, run, counted=False)

    def _never_began(self) -> ToolError:
        return ToolError(
            f"It could not begin within {self.timeout:g} seconds, so this prompt was dropped. "
            "Wait for your other work to end, or do this yourself."
        )


async def _wait_until(run: Subagent[Any], deadline: float) -> None:
    with trio.move_on_at(deadline):
        await run.wait()
