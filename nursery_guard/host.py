"""A tree that is ready for a prompt: its root, agents, tools and store, wired from a `Config`."""

from nursery_guard._app.host import Host, open_host
from nursery_guard._util.exports import publish

__all__ = ["Host", "open_host"]

publish(__name__)
