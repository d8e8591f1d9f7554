"""Telling a parent that background work has ended."""

from nursery_guard._util.exports import publish
from nursery_guard.notices._format import Notice, NoticeError, parse_notices
from nursery_guard.notices._inbox import Inbox, inbox_of

__all__ = ["Inbox", "Notice", "NoticeError", "inbox_of", "parse_notices"]

publish(__name__)
