"""A delegation as a `Job`: through its writer while it has one, or else through its file."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import attrs
import trio

from nursery_guard import Session, Subagent
from nursery_guard._delegation.delegations.jobs import Job, Report
from nursery_guard._delegation.delegations.writer import DelegationWriter, mark_read
from nursery_guard._delegation.notices.outcome import partial_of
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.ids import parent_id
from nursery_guard.notices import inbox_of
from nursery_guard.store import Delegation, Status, Store

POLL_EVERY = 1
"""Seconds between looks at a file that another process is writing."""


class Delegated(Job):
    """One reader's view of a delegation."""

    def __init__(
        self, store: Store, record: Delegation, body: str, writer: DelegationWriter | None = None
    ) -> None:
        self.id, self.agent = record.id, record.agent
        self.record, self.body = record, body
        """As they were when it was found, and after `wait` as they are at its end."""
        self._store, self._writer = store, writer
        self._ended = record.status.ended if writer is None else writer.announced.is_set()

    @property
    def runs(self) -> Sequence[Subagent[Any]]:
        return () if self._writer is None else (self._writer.child,)

    @property
    def ended(self) -> bool:
        return self._ended

    def age(self) -> float:
        if self._writer is None:
            return max(0, (datetime.now(UTC) - self.record.started).total_seconds())
        return trio.current_time() - self._writer.began

    def partial(self) -> str:
        return self.body if self._writer is None else partial_of(self._writer.child)

    def report(self) -> Report:
        record = self.record
        if record.status is Status.COMPLETE:
            return Report(self.body, note=record.error)
        fault = f"It ended with the status {record.status}. {record.error or ''}"
        return Report(self.body, fault.replace(f"({record.session})", f"({self.id})"))

    async def wait_until_saved(self) -> None:
        if self._writer is not None:
            await self._writer.announced.wait()
            self.record, self.body = self._writer.shown(), self._writer.body
        while not self.record.status.ended:  # another process has it, and cannot call us
            await trio.sleep(POLL_EVERY)
            self.record, self.body = await run_blocking(self._store.read, self.id)
        self._ended = True

    async def mark_read(self, reader: Session) -> None:
        if reader.parent is None or parent_id(self.record.session) == reader.id:
            if self._writer is not None:
                await self._writer.mark_read()
            if self._writer is not None or await mark_read(self._store, self.id):
                self.record = attrs.evolve(self.record, unread=False)
        inbox_of(reader).dismiss(self.id)
