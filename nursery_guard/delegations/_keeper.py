"""The task that keeps one delegation's file true, from its start to its end.

It is a helper of the parent, and not part of the child, because a child that is cancelled while
queued never runs, and one that is stopping does not know why.
"""

import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import attrs
import trio

from nursery_guard import State, Subagent
from nursery_guard._util.checks import check_type
from nursery_guard._util.ids import new_id
from nursery_guard._util.text import describe, one_line
from nursery_guard.notices import Notice
from nursery_guard.notices._inbox import STATUSES
from nursery_guard.store import Delegation, Status, Store

Summariser = Callable[[str], Awaitable[tuple[str, str]]]

SAVE_EVERY = 1
"""The fewest seconds between two saves of partial work."""
SUMMARISE_WITHIN = 30

logger = logging.getLogger("nursery_guard")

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


@attrs.define(eq=False)
class Keeper:
    store: Store
    child: Subagent[str]
    record: Delegation
    body: str = ""
    created: bool = False
    disk_error: str | None = None
    """Why the last save failed, if it did."""
    changed: trio.Event = attrs.Factory(trio.Event)
    ended: trio.Event = attrs.Factory(trio.Event)
    registered: trio.Event = attrs.Factory(trio.Event)
    announced: trio.Event = attrs.Factory(trio.Event)

    def change(self, **fields: Any) -> None:
        self.record = attrs.evolve(self.record, **fields)

    async def register(self, kept: dict[str, "Keeper"]) -> None:
        """Find an id that neither memory nor the disk has, and write the first file."""
        while not self.registered.is_set():
            self.change(id=new_id())
            if kept.setdefault(self.record.id, self) is self:
                if isinstance(await self._save(), FileExistsError):
                    del kept[self.record.id]
                else:
                    self.registered.set()

    async def follow(self) -> None:
        """Save partial work as it is reported, and then the end."""
        self.child.on_end(self.ended.set)
        self.child.on_end(lambda: self.changed.set())
        while True:
            await self.changed.wait()
            self.changed = trio.Event()
            if self.ended.is_set():
                break
            self._take_partial(Status.RUNNING)
            await self._save()
            with trio.move_on_after(SAVE_EVERY if self.body else 0):
                await self.ended.wait()

        status = _ENDS[self.child.state]
        try:
            self.body = self.child.result_nowait()
            self.change(status=status, partial=False, **headings(self.body))
        except Exception as error:
            self._take_partial(status)
            self.change(error=one_line(describe(error), 300))
        self.change(completed=datetime.now(UTC))
        await self._save()

    def _take_partial(self, status: Status) -> None:
        if self.child.partial is not None:
            try:
                self.body = str(self.child.partial)
            except Exception:
                logger.exception("the partial work of %s could not be made text", self.record.id)
        self.change(status=status, partial=True)

    async def summarise(self, summariser: Summariser) -> None:
        """The result is already saved, so nothing that goes wrong here can lose it."""
        try:
            with trio.fail_after(SUMMARISE_WITHIN):
                title, summary = await summariser(self.body)
            check_type("a summariser's title", title, str)
            check_type("a summariser's summary", summary, str)
        except Exception:
            logger.exception("the summariser failed on %s", self.record.id)
            return
        if title.strip():
            self.change(title=one_line(title, 30), description=one_line(summary, 150))
            await self._save()

    async def _save(self) -> OSError | None:
        write = self.store.save if self.created else self.store.create
        try:
            await trio.to_thread.run_sync(write, self.record, self.body)
        except OSError as error:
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
