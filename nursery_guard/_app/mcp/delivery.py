"""Getting each notice to a client that may cancel a request after it has been answered.

A cancel that crosses our answer means that the client has dropped the answer, so what it carried
must go out again. But some clients, such as opencode, cancel every request once they have used its
answer. So a late cancel is believed only if none came just before the answer that it names. That
also means that nothing goes out more than twice.
"""

import collections
from collections.abc import Callable, Iterable

from nursery_guard import RootSession
from nursery_guard._delegation.tools import Room
from nursery_guard._util.interrupts import protected
from nursery_guard.notices import Notice, inbox_of
from nursery_guard.tools import ToolResult

MOST_REMEMBERED = 100
"""Answers."""

ANSWER_ROOM = Room(size=10_000, lines=1_900)
"""Codex cuts an answer at about 12,000 bytes, and opencode at 2,000 lines."""
PAGE_ROOM = Room(size=8_500, lines=1_500)
"""This leaves room for the tags around a page, and for a few notices."""


@protected
class Delivery:
    def __init__(self, root: RootSession) -> None:
        self._root = root
        self._unseen: list[Notice] = []
        self._undo: collections.OrderedDict[str, Callable[[], None] | None]
        self._undo = collections.OrderedDict()
        """For each answered request, what to do if the client turns out to have dropped it."""
        self._cancelled_late = False
        """Whether a late cancel has come since the last answer."""

    def take_notices(self, *, beside: str) -> list[Notice]:
        """Take those that fit one answer with this result. The rest wait for the next answer."""
        notices = self._take_all()
        for count, notice in enumerate(notices):
            beside += f"\n{notice}"
            if not ANSWER_ROOM.holds(beside) and (count or ANSWER_ROOM.holds(str(notice))):
                self._unseen = notices[count:]
                return notices[:count]
        return notices

    def has_more(self) -> bool:
        return bool(self._unseen)

    def _take_all(self) -> list[Notice]:
        inbox = inbox_of(self._root)
        notices = [*self._unseen, *inbox.drain()]
        self._unseen = []
        news = [notice for notice in notices if notice.type != "all-complete"]
        # An all-complete that was not seen may be out of date, or be there twice.
        all_complete = [notice for notice in notices if notice.type == "all-complete"]
        return news if inbox.open else news + all_complete[:1]

    def not_seen(self, result: ToolResult, notices: Iterable[Notice] = ()) -> None:
        """The client never got this. Work that is still running will bring a notice of its own."""
        self._unseen.extend(notices)
        if result.task_id is not None and result.state != "running":
            status = "completed" if result.state == "completed" else "failed"
            retrieval = f'task_wait(task_id="{result.task_id}")'
            self._unseen.append(Notice(task_id=result.task_id, status=status, retrieval=retrieval))

    def answered(self, request_id: object, undo: Callable[[], None]) -> None:
        self._undo[str(request_id)] = None if self._cancelled_late else undo
        self._cancelled_late = False
        if len(self._undo) > MOST_REMEMBERED:
            self._undo.popitem(last=False)

    def cancelled(self, request_id: object) -> None:
        """The SDK cancels a request that is still open. This is for one that has been answered."""
        if str(request_id) not in self._undo:
            return
        self._cancelled_late = True
        undo = self._undo.pop(str(request_id))
        if undo is not None:
            undo()
