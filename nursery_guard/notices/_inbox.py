"""Where the notices for one session wait until it is ready for them."""

import weakref
from typing import Any

import attrs
import trio

from nursery_guard import Session, State, Subagent
from nursery_guard._util.text import describe, one_line
from nursery_guard.notices._format import Notice

STATUSES = {
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.CANCELLED: "stopped",
    State.TIMED_OUT: "timeout",
}


class Inbox:
    """Get one with `inbox_of`."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.ref(session)
        self._open = 0
        self._pending: list[tuple[Notice, bool]] = []
        """Each with whether it is about a subagent. A monitor's end completes nothing."""
        self._news = trio.lowlevel.ParkingLot()

    @property
    def open(self) -> int:
        """How many watched subagents have yet to be announced."""
        return self._open

    def watch(self, child: Subagent[Any], task_id: str | None = None, **tags: str) -> None:
        """Announce the child's end here, with any further tags. That collects its failure."""
        counted = not child.session.is_monitor
        notice = Notice(task_id=task_id or child.id, **tags)  # type: ignore[arg-type]
        self._open += counted

        def announce() -> None:
            try:
                outcome = {"summary": one_line(str(child.result_nowait() or ""), 150)}
            except Exception as error:
                outcome = {"error": one_line(describe(error), 300)}
            self._post(attrs.evolve(notice, status=STATUSES[child.state], **outcome), counted)  # type: ignore[arg-type]

        child.on_end(announce)

    def expect(self) -> None:
        """Count a task whose end you will `post` yourself."""
        self._open += 1

    def post(self, notice: Notice) -> None:
        """Announce the end of a task that was expected."""
        if not self._open:
            raise RuntimeError("no task is open: call expect() once for each post()")
        self._post(notice, counted=True)

    def _post(self, notice: Notice, counted: bool) -> None:
        self._open -= counted
        self._pending.append((attrs.evolve(notice, remaining=self._open), counted))
        self._news.unpark_all()

    def dismiss(self, task_id: str) -> None:
        """Drop the task's notice, because its result has been read."""
        self._pending = [each for each in self._pending if each[0].task_id != task_id]

    def drain(self) -> list[Notice]:
        """Take the pending notices, followed by an all-complete if they leave nothing open."""
        pending, self._pending = self._pending, []
        notices = [notice for notice, _ in pending]
        if not self._open and any(counted for _, counted in pending):
            notices.append(Notice(type="all-complete"))
        return notices

    async def receive(self) -> list[Notice]:
        """Wait for a notice, and drain. With none pending and no task open, return nothing.

        Cancelling this loses no notice.
        """
        await trio.lowlevel.checkpoint()
        while self._open and not self._pending and (session := self._session()):
            async with session.waiting():
                if self._open and not self._pending:  # entering was a checkpoint
                    await self._news.park()
        return self.drain()


_inboxes: weakref.WeakKeyDictionary[Session, Inbox] = weakref.WeakKeyDictionary()


def inbox_of(session: Session) -> Inbox:
    """The session's own inbox, for the ends of its direct children."""
    if session not in _inboxes:
        _inboxes[session] = Inbox(session)
    return _inboxes[session]
