"""What a model can name by an id, other than delegations: tasks, monitors and long results."""

from typing import Any

import attrs

from nursery_guard import Subagent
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

    def resumed(self, run: Subagent[Any]) -> None:
        earlier = [each for each in self.runs if not (self.shown and each.state.ended)]
        self.runs, self.shown, self.overran = [*earlier, run], False, None

    def answer(self, id: str, offset: int = 0) -> ToolResult:
        if not self.latest.state.ended:
            return _answers.running(id, STILL_RUNNING)
        self.shown = True
        *earlier, (why, text) = (self._outcome(run, id) for run in self.runs if run.state.ended)
        if earlier:
            before = (f"An earlier run: {' '.join(filter(None, each))}" for each in earlier)
            text = "\n\n".join([*before, f"The last run: {text}"])
        if why is None:
            return _answers.completed(id, text, offset)
        return _answers.failed(id, why, text, offset)

    def _outcome(self, run: Subagent[Any], id: str) -> tuple[str | None, str]:
        """Why it did not complete, if it did not, and its result or partial work."""
        try:
            value, why = run.result_nowait(), None
        except Exception as error:
            value = run.partial
            if run.state == "failed":  # even a refusal here is the subagent's, not the caller's
                why = f"The subagent failed with {describe(error)}"
            elif run is self.latest and self.overran is not None:
                why = (
                    f"It was stopped, because a foreground task may take {self.overran:g} seconds "
                    "at most. Give it less to do, or run it with background=true."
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
        while (id := new_id()) in self:
            pass
        self[id] = item
        return id
