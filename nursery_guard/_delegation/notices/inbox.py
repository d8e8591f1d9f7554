"""Where the notices for one session wait until it is ready for them."""

import itertools
from typing import Any

import attrs
import trio

from nursery_guard import Session, SessionLocal, Subagent
from nursery_guard._delegation.notices.format import Notice
from nursery_guard._delegation.notices.mailbox import Letter, Mailbox
from nursery_guard._delegation.notices.outcome import STATUSES, outcome_of
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import one_line
from nursery_guard._util.threads import check_tree_thread


@attrs.frozen
class _Pending:
    notice: Notice
    counted: bool
    """Whether it closed an open task. Only such a notice can lead to an all-complete."""
    rank: int | None
    """For the end of work that a model started: its place among the session's children."""


@protected
class Inbox:
    """The notices and messages that a session has yet to take. Get one with `inbox_of`.

    While the tree is open, each method raises `RuntimeError` in any thread but the tree's.
    """

    def __init__(self, session: Session) -> None:
        # Not the session itself: the inbox serves all its runs, and must not keep one alive.
        self._root = session.root
        self._open = 0
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._ends: dict[str | None, list[int]] = {}
        """By task id: which of the pending notices `dismiss` would drop."""
        self._mailbox = Mailbox()
        self._news = trio.lowlevel.ParkingLot()
        self._woken_by: Subagent[Any] | None = None
        """The child whose end has just woken a `receive`."""

    @property
    def open(self) -> int:
        """How many watched or expected subagents are yet to be announced. Monitors do not count."""
        return self._open

    def watch(self, child: Subagent[Any], task_id: str | None = None, **tags: str) -> None:
        """Announce the end of a child that you started yourself. That collects its failure.

        Args:
            child: A subagent or a monitor.
            task_id: What the notice calls it. The default is the child's id.
            **tags: Further fields of the `Notice`, such as `description`.
        """
        self._check_thread()
        check_type("child", child, Subagent)
        fields: dict[str, Any] = {"task_id": task_id or child.id, **tags}
        notice, counted = Notice(**fields), not child.session.is_monitor
        self._open += counted

        @protected
        def announce() -> None:
            self._add_end(with_outcome(notice, child), child, counted=counted)

        child.on_end(announce)

    def expect(self) -> None:
        """Count a task as open, whose end you will `post` yourself, even if you are cancelled."""
        self._check_thread()
        self._open += 1

    def post(self, notice: Notice) -> None:
        """Announce the end of a task that was expected.

        Raises:
            RuntimeError: No task is open.
        """
        self._check_thread()
        check_type("notice", notice, Notice)
        if not self._open:
            raise RuntimeError("no task is open: call expect() once for each post()")
        self._add_end(notice, None, counted=True)

    def dismiss(self, task_id: str) -> None:
        """Drop any pending notice of that task's end, because its result has been read."""
        self._check_thread()
        for number in self._ends.pop(task_id, ()):
            del self._pending[number]

    def drain(self) -> list[Notice]:
        """Take all that is pending, without waiting.

        Returns:
            The parent's messages, then the other notices, each oldest first. But the ends of work
            that a model started come in the order of the starts. If a subagent's end is among them
            and no task is open, an all-complete comes last.
        """
        self._check_thread()
        pending = list(self._pending.values())
        self._pending.clear()
        self._ends.clear()
        notices = [Notice(type="message", message=each.text) for each in self._mailbox.take()]
        notices += _free_of_timing(pending, self._open)
        if not self._open and any(each.counted for each in pending):
            notices.append(Notice(type="all-complete"))
        return notices

    async def receive(self) -> list[Notice]:
        """Wait for a notice or a message, holding no permit, and then `drain`.

        With no task open it does not wait, so an empty list means that nothing more is to come
        of the session's own work. Cancelling this loses no notice.

        Example:
            ```python
            while notices := await inbox_of(session).receive():
                print(*notices, sep="\\n")
            ```
        """
        self._check_thread()
        await trio.lowlevel.checkpoint()
        while self._must_wait():
            async with self._root.waiting():  # which marks the calling task's session
                if self._must_wait():  # entering was a checkpoint
                    await self._park()
        return self.drain()

    async def _park(self) -> None:
        await self._news.park()
        child, self._woken_by = self._woken_by, None
        if child is not None and child.state.ended:
            await child.wait()  # which returns at once, and shows a trace what was waited for

    def _must_wait(self) -> bool:
        return self._open > 0 and not self._pending and not self._mailbox.due()

    def _check_thread(self) -> None:
        check_tree_thread(self._root, "an inbox")

    def _add(self, notice: Notice, *, counted: bool = False, rank: int | None = None) -> int:
        number = next(self._numbers)
        self._pending[number] = _Pending(notice, counted, rank)
        self._news.unpark_all()
        return number

    def _add_end(self, notice: Notice, child: Subagent[Any] | None, *, counted: bool) -> None:
        if self._news:
            self._woken_by = child
        self._open -= counted
        rank = None
        if child is not None and counted and notice.retrieval is not None:
            rank = int(child.id.rpartition(".")[2])
        number = self._add(attrs.evolve(notice, remaining=self._open), counted=counted, rank=rank)
        self._ends.setdefault(notice.task_id, []).append(number)

    def _put_message(self, message: Letter) -> None:
        self._mailbox.put(message)
        self._news.unpark_all()


def _free_of_timing(pending: list[_Pending], still_open: int) -> list[Notice]:
    """Tell of a model's work as if it had ended in the order in which it was started."""
    ranked = [each for each in pending if each.rank is not None]
    ranked.sort(key=lambda each: each.rank or 0, reverse=True)
    notices = []
    for each in pending:
        if each.rank is None:
            notices.append(each.notice)
        else:
            notices.append(attrs.evolve(ranked.pop().notice, remaining=still_open + len(ranked)))
    return notices


def with_outcome(notice: Notice, child: Subagent[Any]) -> Notice:
    """Fill in how the child has ended."""
    outcome = outcome_of(child, notice.task_id or child.id)
    notice = attrs.evolve(notice, status=STATUSES[child.state])
    if outcome.error is None:
        return attrs.evolve(
            notice, summary=one_line(outcome.text, 150), error=outcome.warning or notice.error
        )
    return attrs.evolve(notice, error=one_line(outcome.error, 300))


_inbox = SessionLocal[Inbox]("inbox", factory=Inbox)


@protected
def inbox_of(session: Session) -> Inbox:
    """Return the session's inbox, for the ends of its direct children and its parent's messages.

    A resumed run has the same inbox, with whatever notices the earlier runs did not take.
    """
    return _inbox.get(session)
