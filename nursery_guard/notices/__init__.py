"""Telling a parent that background work has ended."""

from nursery_guard.notices._format import Notice, NoticeError, parse_notices

__all__ = ["Notice", "NoticeError", "parse_notices"]
