"""Delegate, read, list and stop."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime

import attrs
import trio

from nursery_guard import RootSession, Session, events
from nursery_guard._util.checks import check_callable, check_seconds, check_type
from nursery_guard._util.ids import is_below, parent_id
from nursery_guard.agents import AccessError, Agents
from nursery_guard.approval._words import split_prompt
from nursery_guard.delegations._keeper import Keeper, Summariser, headings
from nursery_guard.delegations._recap import recap
from nursery_guard.notices import inbox_of
from nursery_guard.store import Delegation, Listing, Status, Store

logger = logging.getLogger("nursery_guard")


@asynccontextmanager
async def _waiting_until(session: Session, deadline: float) -> AsyncIterator[None]:
    """With the deadline inside the wait, a timeout queues for the permit like any other end."""
    async with session.waiting():
        with trio.move_on_at(deadline) as scope:
            yield
    if scope.cancelled_caught:
        raise TimeoutError("the delegation is still running")


def _is_for(reader: Session, record: Delegation) -> bool:
    return reader.parent is None or parent_id(record.session) == reader.id


class Delegations:
    """The delegations of one root session. All its file work is done in threads."""

    def __init__(
        self,
        root: RootSession,
        agents: Agents,
        store: Store | None = None,
        *,
        timeout: float | None = 900,
        summariser: Summariser | None = None,
    ) -> None:
        check_type("root", root, RootSession)
        check_type("agents", agents, Agents)
        if store is not None:
            check_type("store", store, Store)
        if timeout is not None:
            check_seconds("timeout", timeout)
        if summariser is not None:
            check_callable("summariser", summariser)
        self.store = Store(session=root.id) if store is None else store
        self._root, self._agents = root, agents
        self._timeout, self._summariser = timeout, summariser
        self._kept: dict[str, Keeper] = {}
        """By id: those that are open, and those that the disk would not take."""
        self._open: dict[str, Keeper] = {}
        """By the child's session id."""
        self._observing = ExitStack()

    async def delegate(self, parent: Session, agent: str, prompt: str) -> str:
        """Start a read-only agent in the background. Its file exists when this returns its id.

        If this is cancelled after the start, the work goes on, and is announced like any other.
        """
        child = await self._agents.start(
            parent, agent, prompt, read_only=True, timeout=self._timeout
        )
        record = Delegation(
            id="",
            agent=agent,
            status=Status.REGISTERED,
            session=child.id,
            started=datetime.now(UTC),
            **headings(split_prompt(prompt)[1]),
        )
        if not self._open:
            self._observing.enter_context(self._root.observe(self._hear))
        keeper = self._open[child.id] = Keeper(self.store, child, record)
        inbox_of(parent).expect()
        parent.start_soon(self._keep, parent, keeper)
        await keeper.registered.wait()
        return keeper.record.id

    def _hear(self, event: events.Event) -> None:
        starts = isinstance(event, events.StateChanged) and event.previous == "queued"
        reports = isinstance(event, events.Progress) and event.partial is not None
        if (starts or reports) and (keeper := self._open.get(event.session_id)):
            keeper.changed.set()

    async def _keep(self, parent: Session, keeper: Keeper) -> None:
        try:
            with trio.CancelScope(shield=True):  # an abort must not lose the partial work
                await keeper.register(self._kept)
                await keeper.follow()
            if self._summariser is not None and keeper.record.status is Status.COMPLETE:
                await keeper.summarise(self._summariser)
        finally:
            del self._open[keeper.child.id]
            if not self._open:
                self._observing.close()
            if keeper.disk_error is None:
                self._kept.pop(keeper.record.id, None)
            if keeper.child.state.ended:
                inbox_of(parent).post(keeper.notice())
            keeper.announced.set()

    async def read(
        self, reader: Session, id: str, *, timeout: float | None = None
    ) -> tuple[Delegation, str]:
        """Wait for its end, and give its record and its result or partial work. Its parent's or the
        root's read marks it as read.

        Cancelling this leaves it running, and unread. So does `timeout`, with a `TimeoutError`.
        """
        check_type("id", id, str)
        if timeout is not None:
            check_seconds("timeout", timeout)
        deadline = math.inf if timeout is None else trio.current_time() + timeout
        keeper = self._kept.get(id.removeprefix("ref:"))
        if keeper is not None:
            self._check_access(reader, keeper.record)
        if keeper is not None and not keeper.announced.is_set():
            async with _waiting_until(reader, deadline):
                await keeper.child.wait()  # which knows whether this wait could ever end
                await keeper.announced.wait()
        if keeper is not None and keeper.disk_error:
            await trio.lowlevel.checkpoint()
            if _is_for(reader, keeper.record):
                keeper.change(unread=False)
            record, body = keeper.shown(), keeper.body
        else:
            record, body = await self._read_stored(reader, id, deadline)
        inbox_of(reader).dismiss(record.id)
        return record, body

    async def _read_stored(
        self, reader: Session, id: str, deadline: float
    ) -> tuple[Delegation, str]:
        record, body = await trio.to_thread.run_sync(self.store.read, id)
        self._check_access(reader, record)
        if not record.status.ended:
            async with _waiting_until(reader, deadline):
                while not record.status.ended:  # another process has it, and cannot call us
                    await trio.sleep(1)
                    record, body = await trio.to_thread.run_sync(self.store.read, id)
        if not _is_for(reader, record):
            return record, body
        try:
            await trio.to_thread.run_sync(self.store.mark_read, id)
        except OSError as error:
            logger.error("delegation %s could not be marked as read: %s", record.id, error)
            return record, body
        return attrs.evolve(record, unread=False), body

    def _check_access(self, reader: Session, record: Delegation) -> None:
        if not self._agents.may_show(record.agent, reader):
            raise AccessError(f"Delegation {record.id} may quote files, and you lack read access.")

    async def list(self) -> Listing:
        """Every delegation of this root session, from any process, oldest first."""
        try:
            stored = await trio.to_thread.run_sync(self.store.list)
        except OSError as error:
            stored = Listing(delegations=(), damaged=(str(error),))
        records = {record.id: record for record in stored.delegations}
        records |= {id: keeper.shown() for id, keeper in self._kept.items() if keeper.disk_error}
        ordered = sorted(records.values(), key=lambda record: record.started)
        return attrs.evolve(stored, delegations=tuple(ordered))

    async def stop(self, caller: Session, id: str) -> Delegation:
        """Cancel a descendant's work, and give its record once the partial work is saved.

        One that has ended is left as it is. Cancelling this does not take the stop back.
        """
        check_type("id", id, str)
        keeper = self._kept.get(id.removeprefix("ref:"))
        if keeper is None:
            record, _ = await trio.to_thread.run_sync(self.store.read, id)
            if not record.status.ended:
                raise AccessError(f"Delegation {record.id} runs in another process. Stop it there.")
            return record
        if not keeper.announced.is_set():
            if not is_below(keeper.child.id, caller.id):
                raise AccessError(f"Delegation {keeper.record.id} is not yours to stop.")
            keeper.child.cancel()
            async with caller.waiting():
                await keeper.announced.wait()
        await trio.lowlevel.checkpoint()
        return keeper.shown()

    async def recap(self, session: Session) -> str:
        """A short text for after a compaction: what runs, what is unread, and the plan."""
        others = [child for child in session.children if child.id not in self._open]
        listing = await self.list()
        shown = [d for d in listing.delegations if self._agents.may_show(d.agent, session)]
        return await recap(attrs.evolve(listing, delegations=tuple(shown)), others, self.store)
