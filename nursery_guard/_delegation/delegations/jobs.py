"""The one way to wait for, stop and read a job: a task, a monitor or a delegation.

A model knows each by an id. They differ only in where their result is kept.
"""

import abc
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from nursery_guard import Session, SessionLocal, State, Subagent, events
from nursery_guard._util.ids import digest, is_below
from nursery_guard.agents import AccessError, Agents


@attrs.frozen
class Report:
    """What work that has ended has to show, before it is put into tags."""

    text: str
    """The result, or the partial work if there is a `fault`."""
    fault: str | None = None
    """Why it did not complete, in words for a model."""
    note: str | None = None
    """What else the reader of a result must know, as that it was cut short or is not saved."""


def after_earlier_runs(earlier: Sequence[Report], text: str) -> str:
    """The last run's text, after the reports of runs that it would otherwise hide."""
    parts = [" ".join(filter(None, ("An earlier run:", r.fault, r.note, r.text))) for r in earlier]
    return "\n\n".join([*parts, f"The last run: {text}"]) if parts else text


class Job(abc.ABC):
    id: str
    agent: str | None
    """None for a monitor."""

    @property
    @abc.abstractmethod
    def runs(self) -> Sequence[Subagent[Any]]:
        """Those that this process has, in the order in which they take their turns."""

    @property
    @abc.abstractmethod
    def ended(self) -> bool:
        """Whether `report` is ready."""

    @abc.abstractmethod
    def age(self) -> float:
        """In seconds."""

    @abc.abstractmethod
    def partial(self) -> str:
        """The latest work so far."""

    @abc.abstractmethod
    def report(self) -> Report: ...

    @abc.abstractmethod
    async def wait_until_saved(self) -> None:
        """What is left to wait for once the runs have ended."""

    @abc.abstractmethod
    async def mark_read(self, reader: Session) -> None:
        """Note that the reader has the report, and so needs no notice."""

    def current_run(self) -> Subagent[Any] | None:
        return next((run for run in self.runs if not run.state.ended), None)

    def listening_run(self) -> Subagent[Any] | None:
        """The first run that could still read a message."""
        live = (run for run in self.runs if not run.state.ended)
        return next((run for run in live if run.state is not State.STOPPING), None)

    def check_reader(self, agents: Agents, reader: Session) -> None:
        if self.agent is not None and not agents.may_show(self.agent, reader):
            raise AccessError(f"The work of {self.id} may quote files, and you lack read access.")

    async def wait(self) -> None:
        """Wait for the end. Cancelling this leaves the work running."""
        while not self.ended:
            run = self.current_run()
            if run is None:
                await self.wait_until_saved()
            else:
                await run.wait()  # which knows whether this wait could ever end

    async def wait_within(self, waiter: Session, scope: trio.CancelScope) -> None:
        """Wait for the end, or until the scope is cancelled.

        The scope is inside the wait, so that a timeout queues for the permit like any other end.
        """
        async with waiter.waiting():
            with scope:
                await self.wait()

    def cancel(self, caller: Session) -> None:
        """Tell every run to stop. Work that has ended is left as it is."""
        if self.ended:
            return
        if not self.runs:
            raise AccessError(f"{self.id} runs in another process. Stop it there.")
        if not is_below(self.runs[0].id, caller.id):
            raise AccessError(
                f"{self.id} is not yours to stop: you can stop only your descendants."
            )
        run = self.current_run()
        if run is not None:
            run.cancel()  # which cancels the resumes behind it too


_seed = SessionLocal[str]("the seed of its id")
_starts = SessionLocal[Counter[str]]("starts, by their digest", factory=lambda session: Counter())


def next_seed(parent: Session, *call: str) -> str:
    """The seed of the id for what this call is about to start.

    It comes from the call's words, from how often the parent has made that same call, and from
    the parent's own seed. So neither the root's id nor the timing of other calls affects it.
    """
    key, starts = digest(*call), _starts.get(parent)
    starts[key] += 1
    return digest(_seed_of(parent), key, starts[key])


def give_seed(child: Subagent[Any], seed: str) -> None:
    """Call this before the child can run, since its own children's ids follow from it."""
    _seed.set(child.session, seed)


def _seed_of(session: Session) -> str:
    if session.parent is None:
        return ""
    # One that Python started has only its number among its parent's children.
    number = session.id.rpartition(".")[2]
    return _seed.get(session, None) or digest(_seed_of(session.parent), number)


def emit_name(child: Subagent[Any], id: str) -> None:
    """Tell the observers what a model will call this child."""
    session = child.session
    if session.observed:
        session.emit(events.Named(session_id=session.id, run=session.run, task_id=id))
