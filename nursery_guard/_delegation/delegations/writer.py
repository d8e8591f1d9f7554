"""The task that keeps the file of one delegation or task true, from its start to its end.

It is a helper of the parent, and not part of the child, because a child that is cancelled while
queued never runs, and one that is stopping does not know why.
"""

from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import attrs
import trio

from nursery_guard import State, Subagent
from nursery_guard._delegation.delegations.jobs import Report, after_earlier_runs
from nursery_guard._delegation.notices.outcome import (
    STATUSES,
    OutcomeText,
    outcome_of,
    partial_of,
    text_of,
)
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import await_user, protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.logs import log_failure, logger
from nursery_guard._util.text import one_line
from nursery_guard.notices import Notice
from nursery_guard.store import Delegation, Status, Store, UnknownDelegationError

Summariser = Callable[[str], Awaitable[tuple[str, str]]]
"""`async (result) -> (title, summary)`, for a delegation's record and notice."""

SAVE_EVERY = 1
"""The fewest seconds between two saves of partial work."""
SUMMARISE_WITHIN = 30

_ENDS = {
    State.COMPLETED: Status.COMPLETE,
    State.FAILED: Status.ERROR,
    State.CANCELLED: Status.CANCELLED,
    State.TIMED_OUT: Status.TIMEOUT,
}


def headings(text: str) -> dict[str, Any]:
    """A title and a description, from the text's first line and what follows it."""
    first, _, rest = Keys().hide(text).lstrip()[:2000].partition("\n")
    title = one_line(first.lstrip("# "), 30) or "Untitled"
    summary = rest if first.startswith("#") and rest.strip() else f"{first} {rest}"
    return {"title": title, "description": one_line(summary, 150)}


async def mark_read(store: Store, id: str) -> bool:
    """Return whether the disk took the mark. The reader has its result either way."""
    try:
        await run_blocking(store.mark_read, id)
    except UnknownDelegationError:  # a person has deleted the file, which is how to forget it
        return False
    except OSError as error:
        logger.error("delegation %s could not be marked as read: %s", id, error)
        return False
    return True


@protected
@attrs.define(eq=False)
class DelegationWriter:
    store: Store
    child: Subagent[str]
    record: Delegation
    body: str = ""
    created: bool = False
    disk_error: str | None = None
    """Why the last save failed, if it did."""
    began: float = attrs.Factory(trio.current_time)
    changed: trio.Event = attrs.Factory(trio.Event)
    """There is something new to save."""
    urgent: trio.Event = attrs.Factory(trio.Event)
    """It is to be saved without the usual pause."""
    registered: trio.Event = attrs.Factory(trio.Event)
    announced: trio.Event = attrs.Factory(trio.Event)

    def change(self, **fields: Any) -> None:
        self.record = attrs.evolve(self.record, **fields)

    def hurry(self) -> None:
        """Save now. A child that begins to stop may be in a process that is about to be killed."""
        self.changed.set()
        self.urgent.set()

    async def register(self, ids: Iterator[str], in_memory: dict[str, "DelegationWriter"]) -> None:
        """Find an id that neither memory nor the disk has, and write the first file."""
        id = next(ids)
        while True:
            self.change(id=id)
            if in_memory.setdefault(id, self) is self:
                if not isinstance(await self._save(), FileExistsError):
                    break
                del in_memory[id]
            # A reopened store may have many of them, and a look is cheaper than a write.
            id = await run_blocking(next, (id for id in ids if id not in self.store))
        self.registered.set()

    async def follow(self) -> None:
        """Save partial work as it is reported, and then the end."""
        self.child.on_end(self.hurry)
        while True:
            await self.changed.wait()
            if self.child.state.ended:
                break
            self.changed, self.urgent = trio.Event(), trio.Event()
            await self._save_progress()
            with trio.move_on_after(SAVE_EVERY if self.body else 0):
                await self.urgent.wait()
        outcome = outcome_of(self.child, self.record.id, earlier_partial=self.body)
        await self._save_outcome(outcome, outcome.text)

    async def _save_progress(self) -> None:
        body = partial_of(self.child, otherwise=self.body)
        if body == self.body and self.child.state is State.STOPPING:
            return  # this would only hold up the save of the end
        self.body = body
        self.change(status=Status.RUNNING, partial=True)
        await self._save()

    async def save_resume(self, run: Subagent[str]) -> None:
        """Save the end of a later run. Until then the file has kept the earlier result.

        That result stays, unless it has been read and this run has a whole one in its place.
        """
        self.child = run
        outcome = outcome_of(run, self.record.id)
        body = outcome.text
        if self.record.unread or outcome.error or outcome.warning:
            body = after_earlier_runs([Report(self.body, self.record.error)], body)
        self.change(unread=True)
        await self._save_outcome(outcome, body)

    async def _save_outcome(self, outcome: OutcomeText, body: str) -> None:
        self.body = body
        fault = outcome.error or outcome.warning
        self.change(
            status=_ENDS[self.child.state],
            completed=datetime.now(UTC),
            partial=fault is not None,
            error=fault and one_line(fault, 300),
        )
        if outcome.error is None:
            self.change(**headings(outcome.text))
        await self._save()

    async def summarise(self, summariser: Summariser) -> None:
        """The result is already saved, so nothing that goes wrong here can lose it."""
        try:
            with trio.fail_after(SUMMARISE_WITHIN):
                title, summary = await await_user(summariser, self.body)
            check_type("a summariser's title", title, str)
            check_type("a summariser's summary", summary, str)
        except Exception as error:
            log_failure(error, "the summariser failed on %s", self.record.id)
            return
        title, summary = Keys().hide(text_of(title)), Keys().hide(text_of(summary))
        if title.strip():
            self.change(title=one_line(title, 30), description=one_line(summary, 150))
            await self._save()

    async def _save(self) -> Exception | None:
        try:
            await run_blocking(self._write, self.record, self.body)
        except Exception as error:  # not only OSError: a thread may fail to start, too
            self.disk_error = f"It could not be saved, and is held in memory only: {error}"
            if not isinstance(error, FileExistsError):
                logger.error("delegation %s could not be saved: %s", self.record.id, error)
            return error
        self.created, self.disk_error = True, None
        return None

    def _write(self, record: Delegation, body: str) -> None:
        if not self.created:
            self.store.create(record, body)
            return
        if record.unread and self.child.session.run > 1:
            self.store._mark_unread(record.id)
        self.store.save(record, body)

    async def mark_read(self) -> None:
        self.change(unread=False)
        if not self.disk_error:
            await mark_read(self.store, self.record.id)

    def shown(self) -> Delegation:
        """The record, with any failure of the disk among its errors."""
        return attrs.evolve(self.record, error=self.with_disk_error(self.record.error))

    def with_disk_error(self, words: str | None) -> str | None:
        return " ".join(filter(None, (words, self.disk_error))) or None

    def notice(self) -> Notice:
        record = self.shown()
        return Notice(
            task_id=record.id,
            status=STATUSES[self.child.state],
            title=record.title,
            summary=record.description,
            error=record.error,
            artifact=None if self.disk_error else str(self.store.path / f"{record.id}.md"),
            retrieval=f'delegation_read(id="{record.id}")',
        )
