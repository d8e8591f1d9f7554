"""The tasks and monitors that models have started, by the ids that they were given."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import trio

from nursery_guard import Session, State, Subagent
from nursery_guard._util.ids import is_of_our_words, new_id, parent_id
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import describe, one_line
from nursery_guard.delegations._jobs import Job, Report, emit_name
from nursery_guard.notices import inbox_of
from nursery_guard.notices._outcome import outcome_of, text_of

MOST_KEPT = 500
"""Of tasks that have ended. A new task then takes the place of the oldest, to bound memory."""

_PREFIXED_ID = re.compile(r"(task|text)(-[a-z]+){3}")


def looks_like_an_id(text: str) -> bool:
    """Whether it has the form of a task's id, a long result's or a delegation's.

    A model's own names, such as find-auth-bug, have three words too, but not ours.
    """
    return _PREFIXED_ID.fullmatch(text) is not None or is_of_our_words(text)


class StartedTask(Job):
    """A subagent or a monitor, whose results are in memory only."""

    def __init__(self, id: str, run: Subagent[Any]) -> None:
        self.id = id
        self.agent = None if run.session.is_monitor else run.name
        self.overran: float | None = None
        """The timeout of the foreground call that stopped the latest run, if one did."""
        self._runs = [run]
        """The latest run, after any whose results had not been read when it was resumed."""
        self._began = trio.current_time()
        self._read = False

    @property
    def runs(self) -> Sequence[Subagent[Any]]:
        return self._runs

    @property
    def latest(self) -> Subagent[Any]:
        return self._runs[-1]

    @property
    def ended(self) -> bool:
        return all(run.state.ended for run in reversed(self._runs))

    def is_child_of(self, session: Session) -> bool:
        return parent_id(self.latest.id) == session.id

    def add_run(self, run: Subagent[Any]) -> None:
        if self.ended:
            self._began = trio.current_time()
        if self._read:
            self._runs.clear()
        self._runs.append(run)
        self._read, self.overran = False, None

    def drop_if_not_begun(self, run: Subagent[Any]) -> None:
        """Forget a resume that is being withdrawn, and leave the task as it was before."""
        if run.state is State.QUEUED and run is not self._runs[0]:
            self._runs.remove(run)

    def tags(self, description: str) -> dict[str, Any]:
        """What each of its notices has."""
        retrieval = f'task_wait(task_id="{self.id}")'
        return {"description": one_line(description, 150), "retrieval": retrieval}

    def age(self) -> float:
        return trio.current_time() - self._began

    def partial(self) -> str:
        return text_of((self.current_run() or self.latest).partial)

    def report(self) -> Report:
        *earlier, last = map(self._report_of, self._runs)
        if not earlier:
            return last
        parts = [" ".join(filter(None, ("An earlier run:", r.fault, r.text))) for r in earlier]
        return Report("\n\n".join([*parts, f"The last run: {last.text}"]), last.fault)

    def _report_of(self, run: Subagent[Any]) -> Report:
        outcome = outcome_of(run)
        if outcome.error is None:
            fault = None
        elif run.state is State.FAILED:  # even a refusal here is the subagent's, not the caller's
            fault = f"The subagent failed with {describe(outcome.error)}"
        elif run is self.latest and self.overran is not None:
            fault = (
                f"It was stopped, because a foreground task may take {self.overran:g} seconds "
                "at most, queueing included. Give it less to do, or use background=true."
            )
        else:
            fault = text_of(outcome.error).replace(f"({run.id})", f"({self.id})")
        return Report(outcome.text, fault)

    async def wait_until_saved(self) -> None:
        """There is nothing to save."""

    async def mark_read(self, reader: Session) -> None:
        if self.is_child_of(reader):
            self._read = True
            inbox_of(reader).dismiss(self.id)


class Registry:
    """Adding a task takes the same time, however many are running."""

    def __init__(self) -> None:
        self._tasks: dict[str, StartedTask] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()
        """The ids of those that may be forgotten, in the order of their ends."""

    def get(self, id: str) -> StartedTask | None:
        return self._tasks.get(id)

    def add(self, run: Subagent[Any]) -> StartedTask:
        if len(self._ended) >= MOST_KEPT:
            oldest, _ = self._ended.popitem(last=False)
            del self._tasks[oldest]
        id = _new_task_id()
        while id in self._tasks:
            id = _new_task_id()
        task = StartedTask(id, run)
        self._follow(task, run)
        emit_name(run, id)
        return task

    def add_resume(self, task: StartedTask, run: Subagent[Any]) -> None:
        task.add_run(run)
        self._follow(task, run)

    def _follow(self, task: StartedTask, run: Subagent[Any]) -> None:
        @protected
        def note_end() -> None:
            if task.ended and task.id in self._tasks:
                self._ended[task.id] = None

        self._tasks[task.id] = task
        self._ended.pop(task.id, None)
        run.on_end(note_end)


def _new_task_id() -> str:
    return f"task-{new_id()}"  # with a fourth word, so that it cannot be a delegation's id
