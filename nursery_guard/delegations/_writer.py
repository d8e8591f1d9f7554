"""The task that keeps one delegation's file true, from its start to its end.

It is a helper of the parent, and not part of the child, because a child that is cancelled while
queued never runs, and one that is stopping does not know why.
"""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import attrs
import trio

from nursery_guard import State, Subagent
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.checks import check_type
from nursery_guard._util.ids import new_id
from nursery_guard._util.interrupts import await_user, protected
from nursery_guard._util.logs import log_failure, logger
from nursery_guard._util.text import describe, one_line
from nursery_guard.notices import Notice
from nursery_guard.notices._outcome import STATUSES, outcome_of, text_of
from nursery_guard.store import Delegation, Status, Store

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
    first, _, rest = text.lstrip()[:2000].partition("\n")
    title = one_line(first.lstrip("# "), 30) or "Untitled"
    summary = rest if first.startswith("#") and rest.strip() else f"{first} {rest}"
    return {"title": title, "description": one_line(summary, 150)}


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

    async def register(self, in_memory: dict[str, "DelegationWriter"]) -> None:
        """Find an id that neither memory nor the disk has, and write the first file."""
        while not self.registered.is_set():
            self.change(id=new_id())
            if in_memory.setdefault(self.record.id, self) is self:
                if isinstance(await self._save(), FileExistsError):
                    del in_memory[self.record.id]
                else:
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
        await self._save_end()

    async def _save_progress(self) -> None:
        body = text_of(self.child.partial, otherwise=self.body)
        if body == self.body and self.child.state is State.STOPPING:
            return  # this would only hold up the save of the end
        self.body = body
        self.change(status=Status.RUNNING, partial=True)
        await self._save()

    async def _save_end(self) -> None:
        outcome = outcome_of(self.child, earlier_partial=self.body)
        self.body = outcome.text
        self.change(status=_ENDS[self.child.state], completed=datetime.now(UTC))
        if outcome.error is None:
            self.change(partial=False, **headings(self.body))
        else:
            self.change(partial=True, error=one_line(describe(outcome.error), 300))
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
        title, summary = text_of(title), text_of(summary)
        if title.strip():
            self.change(title=one_line(title, 30), description=one_line(summary, 150))
            await self._save()

    async def _save(self) -> Exception | None:
        write = self.store.save if self.created else self.store.create
        try:
            await run_blocking(write, self.record, self.body)
        except Exception as error:  # not only OSError: a thread may fail to start, too
            self.disk_error = f"It could not be saved, and is held in memory only: {error}"
            if not isinstance(error, FileExistsError):
                logger.error("delegation %s could not be saved: %s", self.record.id, error)
            return error
        self.created, self.disk_error = True, None
        return None

    def shown(self) -> Delegation:
        """The record, with any failure of the disk among its errors."""
        error = " ".join(filter(None, (self.record.error, self.disk_error)))
        return attrs.evolve(self.record, error=error or None)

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
