"""News for a session: the end of its background work, and messages from its parent."""

from nursery_guard._util.exports import publish
from nursery_guard.notices._format import Notice, NoticeError, parse_notices
from nursery_guard.notices._inbox import Inbox, inbox_of
from nursery_guard.notices._messages import MessageError, send
from nursery_guard.notices._outcome import mark_cut_short

__all__ = [
    "Inbox",
    "MessageError",
    "Notice",
    "NoticeError",
    "inbox_of",
    "mark_cut_short",
    "parse_notices",
    "send",
]

publish(__name__)
