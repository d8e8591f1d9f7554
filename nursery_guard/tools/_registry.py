"""What a model can name by an id, other than delegations: tasks, monitors and long results."""

from typing import Any

import attrs
import trio

from nursery_guard import Session, State, Subagent
from nursery_guard._util.ids import new_id, parent_id
from nursery_guard._util.text import describe
from nursery_guard.tools import _rendering
from nursery_guard.tools._tool import ToolResult

MOST_KEPT = 500
"""Beyond this many, the oldest that has ended is forgotten, so that memory stays bounded."""


@attrs.define(eq=False)
class Task:
    """A subagent or a monitor."""

    runs: list[Subagent[Any]]
    """The latest run, after any whose results had not been shown when it was resumed."""
    shown: bool = False
    overran: float | None = None
    """The timeout of the foreground call that stopped the latest run, if one did."""

    @property
    def latest(self) -> Subagent[Any]:
        return self.runs[-1]

    @property
    def ended(self) -> bool:
        return all(run.state.ended for run in self.runs)

    def is_child_of(self, session: Session) -> bool:
        return parent_id(self.latest.id) == session.id

    async def wait(self) -> None:
        """Until every run has ended. Cancelling this leaves them running."""
        while not self.ended:
            await next(run for run in self.runs if not run.state.ended).wait()

    async def wait_or_withdraw(self, run: Subagent[Any]) -> None:
        """Cancelling this cancels the run and sees it out. A resume that never began is dropped."""
        try:
            await run.wait()
        finally:
            if not run.state.ended:
                if run.state is State.QUEUED and run is not self.runs[0]:
                    self.runs.remove(run)
                run.cancel()
                with trio.CancelScope(shield=True):
                    await run.wait()

    def resumed(self, run: Subagent[Any]) -> None:
        earlier = [each for each in self.runs if not (self.shown and each.state.ended)]
        self.runs, self.shown, self.overran = [*earlier, run], False, None

    def answer(self, id: str, offset: int = 0, *, to_parent: bool = True) -> ToolResult:
        if not self.ended:
            return _rendering.running(id, STILL_RUNNING)
        *earlier, (why, text) = (self._outcome(run, id) for run in self.runs)
        if earlier:
            before = (f"An earlier run: {' '.join(filter(None, each))}" for each in earlier)
            text = "\n\n".join([*before, f"The last run: {text}"])
        if why is None:
            answer = _rendering.completed(id, text, offset)
        else:
            answer = _rendering.failed(id, why, text, offset)
        self.shown |= to_parent
        return answer

    def _outcome(self, run: Subagent[Any], id: str) -> tuple[str | None, str]:
        """Why it did not complete, if it did not, and its result or partial work."""
        try:
            value, why = run.result_nowait(), None
        except Exception as error:
            value = run.partial
            if run.state is State.FAILED:  # even a refusal here is the subagent's, not the caller's
                why = f"The subagent failed with {describe(error)}"
            elif run is self.latest and self.overran is not None:
                why = (
                    f"It was stopped, because a foreground task may take {self.overran:g} seconds "
                    "at most, queueing included. Give it less to do, or use background=true."
                )
            else:
                why = str(error).replace(f"({run.id})", f"({id})")  # the id that the model knows
        return why, "" if value is None else str(value)


STILL_RUNNING = "It is still running. Carry on with other work, wait again, or use task_stop."


@attrs.frozen
class LongResult:
    """Of a host's tool. Only its caller reads on, since others may lack the access."""

    owner_id: str
    text: str
    ended: bool = True


class Kept(dict[str, Task | LongResult]):
    def add(self, item: Task | LongResult) -> str:
        if len(self) >= MOST_KEPT:
            self.pop(next((id for id, old in self.items() if old.ended), ""), None)
        # A fourth word, so that none can be a delegation's id.
        while (id := f"{'task' if isinstance(item, Task) else 'text'}-{new_id()}") in self:
            pass
        self[id] = item
        return id
