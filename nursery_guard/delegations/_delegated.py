"""A delegation as a `Job`: through its keeper while it has one, or else through its file."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import attrs
import trio

from nursery_guard import Session, Subagent
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.ids import parent_id
from nursery_guard._util.logs import logger
from nursery_guard.delegations._jobs import Job, Report
from nursery_guard.delegations._keeper import Keeper
from nursery_guard.notices import inbox_of
from nursery_guard.notices._outcome import text_of
from nursery_guard.store import Delegation, Status, Store

POLL_EVERY = 1
"""Seconds between looks at a file that another process is writing."""


class Delegated(Job):
    """One reader's view of a delegation."""

    def __init__(
        self, store: Store, record: Delegation, body: str, keeper: Keeper | None = None
    ) -> None:
        self.id, self.agent = record.id, record.agent
        self.record, self.body = record, body
        """As they were when it was found, and after `wait` as they are at its end."""
        self._store, self._keeper = store, keeper
        self._ended = record.status.ended if keeper is None else keeper.announced.is_set()

    @property
    def runs(self) -> Sequence[Subagent[Any]]:
        return () if self._keeper is None else (self._keeper.child,)

    @property
    def ended(self) -> bool:
        return self._ended

    def age(self) -> float:
        if self._keeper is None:
            return max(0, (datetime.now(UTC) - self.record.started).total_seconds())
        return trio.current_time() - self._keeper.began

    def partial(self) -> str:
        return self.body if self._keeper is None else text_of(self._keeper.child.partial)

    def report(self) -> Report:
        record = self.record
        if record.status is Status.COMPLETE:
            return Report(self.body, note=record.error)
        fault = f"It ended with the status {record.status}. {record.error or ''}"
        return Report(self.body, fault.replace(f"({record.session})", f"({self.id})"))

    async def wait_until_saved(self) -> None:
        if self._keeper is not None:
            await self._keeper.announced.wait()
            self.record, self.body = self._keeper.shown(), self._keeper.body
        while not self.record.status.ended:  # another process has it, and cannot call us
            await trio.sleep(POLL_EVERY)
            self.record, self.body = await run_blocking(self._store.read, self.id)
        self._ended = True

    async def mark_read(self, reader: Session) -> None:
        if reader.parent is None or parent_id(self.record.session) == reader.id:
            await self._mark_read()
        inbox_of(reader).dismiss(self.id)

    async def _mark_read(self) -> None:
        if self._keeper is not None and self._keeper.disk_error:
            self._keeper.change(unread=False)
        else:
            try:
                await run_blocking(self._store.mark_read, self.id)
            except OSError as error:
                logger.error("delegation %s could not be marked as read: %s", self.id, error)
                return
        self.record = attrs.evolve(self.record, unread=False)
