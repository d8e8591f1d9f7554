"""The code behind `nursery_guard.notices`, and what other wings need of it."""

from nursery_guard._delegation.notices.parent_messages import refusing_messages, takes_no_messages

__all__ = ["refusing_messages", "takes_no_messages"]
