"""A tree on the terminal, as it runs."""

from nursery_guard._observe.live import open_live_view
from nursery_guard._util.exports import publish

__all__ = ["open_live_view"]

publish(__name__)
