"""News for a session: the end of its background work, and messages from its parent."""

from nursery_guard._delegation.notices.format import Notice, NoticeError, parse_notices
from nursery_guard._delegation.notices.inbox import Inbox, inbox_of
from nursery_guard._delegation.notices.outcome import mark_cut_short
from nursery_guard._delegation.notices.parent_messages import MessageError, send
from nursery_guard._util.exports import publish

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
