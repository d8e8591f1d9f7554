"""Delegate, read, list and stop."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import attrs
import trio

from nursery_guard import RootSession, Session, State, Subagent, events
from nursery_guard._delegation.approval.appeals import split_prompt
from nursery_guard._delegation.delegations.delegated import Delegated
from nursery_guard._delegation.delegations.jobs import emit_name, give_seed, next_seed
from nursery_guard._delegation.delegations.recap import recap
from nursery_guard._delegation.delegations.writer import DelegationWriter, Summariser, headings
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.checks import check_callable, check_seconds, check_type
from nursery_guard._util.ids import TASK, ids_from, is_below
from nursery_guard._util.interrupts import protected
from nursery_guard._util.threads import check_tree_thread
from nursery_guard.agents import Agents
from nursery_guard.notices import inbox_of
from nursery_guard.store import Delegation, Listing, Status, Store


@protected
class Delegations:
    """The delegations of one root session: read-only background agents whose results are stored.

    All file work is done in threads. If the disk will not take a result, it is logged, kept in
    memory and delivered from there, and the `error` of its record and of its notice says so.
    While the tree is open, each method raises `RuntimeError` in any thread but the tree's.

    Args:
        root: The tree.
        agents: Those that can be delegated to.
        store: The default is the store for the root's id. So to find earlier work, give the same
            `id` to `open_session`.
        timeout: The seconds that each delegation may take, or None for no limit.
        summariser: `async (result) -> (title, summary)`, to replace those that are taken from the
            result's first lines. It runs once the result is saved, and has 30 seconds.

    Example:
        ```python
        delegations = Delegations(root, Agents(presets(run)))
        id = await delegations.delegate(root, "researcher", "Why are there tides?")
        record, result = await delegations.read(root, id)
        ```
    """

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
        """Where the results and the plan are kept."""
        self._root, self._agents = root, agents
        self._timeout, self._summariser = timeout, summariser
        self._in_memory: dict[str, DelegationWriter] = {}
        """By id: those that are open, and those that the disk would not take."""
        self._open: dict[str, DelegationWriter] = {}
        """By the child's session id, which is all that an event gives."""
        self._observing = ExitStack()
        self._last_start = datetime.min.replace(tzinfo=UTC)

    async def delegate(self, parent: Session, agent: str, prompt: str) -> str:
        """Start a read-only agent in the background, as an ordinary subagent under every limit.

        What it gives to `heartbeat` is saved as partial work, at most once a second, and stays
        however it ends. Its result is saved before its notice reaches the parent's inbox, and an
        abort waits for that write. If this call is cancelled after the start, the work goes on,
        and is announced like any other.

        Args:
            parent: The session whose subagent it will be.
            agent: The name of an agent that has neither write nor shell access.
            prompt: The whole job. The first line may give a reason to pass a limit.

        Returns:
            Its id, which is three words. Its file exists by then. The same calls give the same
            ids in any run, except that an id which the store already has is passed over.

        Raises:
            UnknownAgentError: No agent has that name.
            AccessError: The agent can change things, or has access that the parent lacks.
            SpawnRefusedError: A limit says no.
        """
        self._check_thread()
        check_type("parent", parent, Session)
        seed = next_seed(parent, "delegate", agent, prompt)
        child = await self._agents.start(
            parent, agent, prompt, read_only=True, timeout=self._timeout
        )
        give_seed(child, seed)
        writer = self._open_writer(child, prompt)
        inbox_of(parent).expect()
        parent.start_soon(self._keep, parent, writer, ids_from(seed))
        await writer.registered.wait()
        return writer.record.id

    def _open_writer(self, child: Subagent[str], prompt: str) -> DelegationWriter:
        """The caller must have a helper of the child's parent run `_write` with it."""
        # Files have milliseconds, and a tie would list two starts in an order of chance.
        self._last_start = max(datetime.now(UTC), self._last_start + timedelta(milliseconds=1))
        record = Delegation(
            id="",
            agent=child.name,
            status=Status.REGISTERED,
            session=child.id,
            started=self._last_start,
            **headings(split_prompt(prompt)[1]),
        )
        if not self._open:
            self._observing.enter_context(self._root.observe(self._hear))
        writer = self._open[child.id] = DelegationWriter(self.store, child, record)
        return writer

    def _hear(self, event: events.Event) -> None:
        writer = self._open.get(event.session_id)
        if writer is None or event.run != writer.child.session.run:
            return
        if isinstance(event, events.Progress) and event.partial is not None:
            writer.changed.set()
        elif isinstance(event, events.StateChanged):
            if event.state is State.STOPPING:
                writer.hurry()
            elif event.previous is State.QUEUED:
                writer.changed.set()

    async def _write(
        self, writer: DelegationWriter, ids: Iterator[str], summariser: Summariser | None = None
    ) -> None:
        """Keep the file true until the child has ended. Only the summariser can be cancelled."""
        try:
            with trio.CancelScope(shield=True):  # an abort must not lose the partial work
                await writer.register(ids, self._in_memory)
                emit_name(writer.child, writer.record.id)
                await writer.follow()
            if summariser is not None and writer.record.status is Status.COMPLETE:
                await writer.summarise(summariser)
        finally:
            del self._open[writer.child.id]
            if not self._open:
                self._observing.close()
            if writer.disk_error is None:
                self._in_memory.pop(writer.record.id, None)
            writer.announced.set()

    async def _keep(self, parent: Session, writer: DelegationWriter, ids: Iterator[str]) -> None:
        try:
            await self._write(writer, ids, self._summariser)
        finally:
            if writer.record.status.ended:
                inbox_of(parent)._add_end(writer.notice(), writer.child, counted=True)

    async def read(
        self, reader: Session, id: str, *, timeout: float | None = None
    ) -> tuple[Delegation, str]:
        """Wait for a delegation's end, even if another process runs it, and get its result.

        A read by its parent or by the root marks it as read. The reader then gets no notice of
        it. Cancelling this leaves it running, and unread.

        Args:
            reader: The session that asks.
            id: With `ref:` before it or without.
            timeout: The most seconds to wait.

        Returns:
            Its record, and its result or else its partial work.

        Raises:
            TimeoutError: It is still running after `timeout`, and runs on.
            AccessError: Its agent can read files, and the reader cannot.
            UnknownDelegationError: Nothing has that id.
            InvalidNameError: That is not an id.
            DeadlockError: It cannot end before the reader does.
        """
        if timeout is not None:
            check_seconds("timeout", timeout)
        job = await self._find(id)
        job.check_reader(self._agents, reader)
        if not job.ended:
            seconds = math.inf if timeout is None else timeout
            await job.wait_within(reader, trio.move_on_after(seconds))
        if not job.ended:
            raise TimeoutError("the delegation is still running")
        await job.mark_read(reader)
        return job.record, job.body

    async def stop(self, caller: Session, id: str) -> Delegation:
        """Cancel a descendant's work, and return its record once the partial work is saved.

        A delegation that has ended is left as it is. Cancelling this does not take the stop back.

        Raises:
            AccessError: It is not below the caller, or it runs in another process.
            UnknownDelegationError: Nothing has that id.
            InvalidNameError: That is not an id.
        """
        job = await self._find(id)
        job.cancel(caller)
        if job.ended:
            await trio.lowlevel.checkpoint()
        else:
            await job.wait_within(caller, trio.CancelScope())
        return job.record

    async def _find(self, id: str) -> Delegated:
        self._check_thread()
        check_type("id", id, str)
        writer = self._in_memory.get(id.removeprefix("ref:"))
        if writer is None:
            return Delegated(self.store, *await run_blocking(self.store.read, id))
        if writer.announced.is_set():
            await trio.lowlevel.checkpoint()
        return Delegated(self.store, writer.shown(), writer.body, writer)

    async def list(self) -> Listing:
        """List this root session's delegations and stored tasks, from any process, oldest first.

        If the machine cannot read the store just now, the listing has what is held in memory,
        and its `damaged` says why it has no more.
        """
        self._check_thread()
        try:
            stored = await run_blocking(self.store.list)
        except OSError as error:
            stored = Listing(damaged=(f"The store cannot be read just now: {error}",))
        records = {record.id: record for record in stored.delegations}
        for id, writer in self._in_memory.items():
            if writer.disk_error:
                records[id] = writer.shown()
        ordered = sorted(records.values(), key=lambda record: record.started)
        return attrs.evolve(stored, delegations=tuple(ordered))

    async def recap(self, session: Session) -> str:
        """Write a short text for after a compaction: what runs, what is unread, and the plan."""
        others = [child for child in session.children if child.id not in self._open]
        return await recap(await self._list_for(session), others, self.store)

    async def _list_for(self, reader: Session) -> Listing:
        """Other branches' tasks are left out: they are no help, and depend on timing."""
        listing = await self.list()
        shown = [
            each
            for each in listing.delegations
            if self._agents.may_show(each.agent, reader)
            and (
                reader.parent is None
                or not each.id.startswith(TASK)
                or is_below(each.session, reader.id)
            )
        ]
        return attrs.evolve(listing, delegations=tuple(shown))

    def _check_thread(self) -> None:
        check_tree_thread(self._root, "Delegations")
