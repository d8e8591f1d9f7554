"""The tasks and monitors that models have started, by the ids that they were given."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import trio

from nursery_guard import Session, State, Subagent
from nursery_guard._delegation.delegations.jobs import (
    Job,
    Report,
    after_earlier_runs,
    emit_name,
    give_seed,
)
from nursery_guard._delegation.delegations.writer import DelegationWriter
from nursery_guard._delegation.notices.inbox import with_outcome
from nursery_guard._delegation.notices.outcome import outcome_of, partial_of
from nursery_guard._util.ids import TASK, ids_from, is_of_our_words, parent_id
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import one_line
from nursery_guard.delegations import Delegations
from nursery_guard.notices import Notice, inbox_of

MOST_KEPT = 500
"""Of tasks that have ended. A new task then takes the place of the oldest, to bound memory."""

_PREFIXED_ID = re.compile(r"(task|text)(-[a-z]+){3}")


def looks_like_an_id(text: str) -> bool:
    """Whether it has the form of a task's id, a long result's or a delegation's.

    A model's own names, such as find-auth-bug, have three words too, but not ours.
    """
    return _PREFIXED_ID.fullmatch(text) is not None or is_of_our_words(text)


class StartedTask(Job):
    """A subagent or a monitor. Its results are in memory, and with a `writer` on disk too."""

    def __init__(self, id: str, run: Subagent[Any], writer: DelegationWriter | None = None) -> None:
        self.id = id
        self.writer = writer
        self.unsaved: dict[Subagent[Any], list[Callable[[], None]]] = {}
        """The runs whose ends are yet to be saved, oldest first, and what to call after each."""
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
        return not self.unsaved and all(run.state.ended for run in reversed(self._runs))

    def when_saved(self, run: Subagent[Any], callback: Callable[[], None]) -> None:
        """Call it once the run has ended, and any file has its result."""
        if run in self.unsaved:
            self.unsaved[run].append(callback)
        else:
            run.on_end(callback)

    async def wait_for_save(self, run: Subagent[Any]) -> None:
        if run in self.unsaved:
            saved = trio.Event()
            self.unsaved[run].append(saved.set)
            await saved.wait()

    def note_saved(self, run: Subagent[Any]) -> None:
        for callback in self.unsaved.pop(run):
            callback()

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

    def notice(self, description: str) -> Notice:
        """What each of its notices has."""
        retrieval = f'task_wait(task_id="{self.id}")'
        return Notice(task_id=self.id, description=one_line(description, 150), retrieval=retrieval)

    def announce(self, parent: Session, run: Subagent[Any], description: str) -> None:
        """Have the parent's inbox tell of the run's end, once its result is saved."""
        inbox, counted = inbox_of(parent), self.agent is not None
        if counted:
            inbox.expect()

        @protected
        def tell() -> None:
            notice = with_outcome(self.notice(description), run)
            notice = attrs.evolve(notice, error=self._with_disk_error(notice.error))
            inbox._add_end(notice, run, counted=counted)

        self.when_saved(run, tell)

    def _with_disk_error(self, words: str | None) -> str | None:
        return words if self.writer is None else self.writer.with_disk_error(words)

    def age(self) -> float:
        return trio.current_time() - self._began

    def partial(self) -> str:
        return partial_of(self.current_run() or self.latest)

    def report(self) -> Report:
        *earlier, last = map(self._report_of, self._runs)
        note = self._with_disk_error(last.note)
        return Report(after_earlier_runs(earlier, last.text), last.fault, note)

    def _report_of(self, run: Subagent[Any]) -> Report:
        outcome = outcome_of(run, self.id)
        if outcome.error is None:
            fault = None
        elif run.state is State.FAILED:  # even a refusal here is the subagent's, not the caller's
            fault = f"The subagent failed with {outcome.error}"
        elif run is self.latest and self.overran is not None:
            fault = (
                f"It was stopped, because a foreground task may take {self.overran:g} seconds "
                "at most, queueing included. Give it less to do, or use background=true."
            )
        else:
            fault = outcome.message
        return Report(outcome.text, fault, outcome.warning)

    async def wait_until_saved(self) -> None:
        if self.unsaved:
            await self.wait_for_save(next(iter(self.unsaved)))

    async def mark_read(self, reader: Session) -> None:
        if self.is_child_of(reader):
            self._read = True
            inbox_of(reader).dismiss(self.id)
            if self.writer is not None and self.writer.record.unread:
                with trio.CancelScope(shield=True):  # or the reader would lose result and notice
                    await self.writer.mark_read()


@protected
class Registry:
    """Adding a task takes the same time, however many are running.

    Args:
        delegations: The service whose writers save each subagent's result, or None to save none.
    """

    def __init__(self, delegations: Delegations | None) -> None:
        self._delegations = delegations
        self._tasks: dict[str, StartedTask] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()
        """The ids of those that may be forgotten, in the order of their ends."""

    def get(self, id: str) -> StartedTask | None:
        return self._tasks.get(id)

    async def add(self, parent: Session, run: Subagent[Any], prompt: str, seed: str) -> StartedTask:
        """Give a new run its id. A cancel waits for that, since the run has already begun."""
        give_seed(run, seed)
        if len(self._ended) >= MOST_KEPT:
            oldest, _ = self._ended.popitem(last=False)
            del self._tasks[oldest]
        ids = (id for id in ids_from(seed, TASK) if id not in self._tasks)
        if self._delegations is None or run.session.is_monitor:
            task = StartedTask(next(ids), run)
            emit_name(run, task.id)
        else:
            task = StartedTask("", run, writer := self._delegations._open_writer(run, prompt))
            task.unsaved[run] = []
            parent.start_soon(_save, self._delegations, task, run, ids)
            try:
                with trio.CancelScope(shield=True):
                    await writer.registered.wait()
            except KeyboardInterrupt:  # nobody will be given its id
                run.cancel()
                raise
            task.id = writer.record.id
        self._follow(task, run)
        return task

    def add_resume(self, parent: Session, task: StartedTask, run: Subagent[Any]) -> None:
        task.add_run(run)
        if task.writer is not None:
            task.unsaved[run] = []
            parent.start_soon(_save_resume, task, run)
        self._follow(task, run)

    def _follow(self, task: StartedTask, run: Subagent[Any]) -> None:
        @protected
        def note_end() -> None:
            if task.ended and task.id in self._tasks:
                self._ended[task.id] = None

        self._tasks[task.id] = task
        self._ended.pop(task.id, None)
        task.when_saved(run, note_end)


@protected
async def _save(
    delegations: Delegations, task: StartedTask, run: Subagent[Any], ids: Iterator[str]
) -> None:
    assert task.writer is not None
    try:
        await delegations._write(task.writer, ids)
    finally:
        task.note_saved(run)


@protected
async def _save_resume(task: StartedTask, run: Subagent[Any]) -> None:
    assert task.writer is not None
    ended = trio.Event()
    run.on_end(ended.set)
    try:
        with trio.CancelScope(shield=True):  # an abort must not lose the partial work
            await ended.wait()
            while run in task.runs and (first := next(iter(task.unsaved))) is not run:
                await task.wait_for_save(first)
            if run in task.runs:  # or else it was withdrawn before it began
                await task.writer.save_resume(run)
    finally:
        task.note_saved(run)
