"""The code behind `nursery_guard.tools`, and what other wings need of it."""

from nursery_guard._delegation.tools.rendering import Room, page_room

__all__ = ["Room", "page_room"]
