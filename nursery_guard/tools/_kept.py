"""What a model can name by an id, other than delegations: tasks, monitors and long results."""

from typing import Any

import attrs

from nursery_guard import Subagent, SubagentCancelledError, SubagentTimeoutError
from nursery_guard._ids import new_id
from nursery_guard._text import describe
from nursery_guard.tools import _answers
from nursery_guard.tools._tool import ToolResult

MOST_KEPT = 500
"""Beyond this many, the oldest that has ended is forgotten, so that memory stays bounded."""


@attrs.define(eq=False)
class Task:
    """A subagent or a monitor."""

    runs: list[Subagent[Any]]
    """The latest run, after any that were still alive when it was resumed."""
    overran: float | None = None
    """The timeout of the foreground call that stopped the latest run, if one did."""

    @property
    def latest(self) -> Subagent[Any]:
        return self.runs[-1]

    @property
    def ended(self) -> bool:
        return all(run.state.ended for run in self.runs)

    def resumed(self, run: Subagent[Any]) -> None:
        self.runs = [*(each for each in self.runs if not each.state.ended), run]
        self.overran = None

    def answer(self, id: str, offset: int = 0) -> ToolResult:
        if not self.latest.state.ended:
            return _answers.running(id, STILL_RUNNING)
        try:
            result = self.latest.result_nowait()
        except Exception as error:
            partial = "" if self.latest.partial is None else str(self.latest.partial)
            return _answers.failed(id, self._why(error), partial, offset)
        return _answers.completed(id, "" if result is None else str(result), offset)

    def _why(self, error: Exception) -> str:
        if self.latest.state == "failed":  # even a refusal here is the subagent's, not the caller's
            return f"The subagent failed with {describe(error)}"
        assert isinstance(error, SubagentCancelledError | SubagentTimeoutError)
        if self.overran is None:
            return error.message
        return (
            f"It was stopped, because a foreground task may take {self.overran:g} seconds at most. "
            "Give it less to do, or run it with background=true."
        )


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
        while (id := new_id()) in self:
            pass
        self[id] = item
        return id
