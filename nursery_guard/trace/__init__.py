"""A tree's events as a JSON Lines file: writing one, and reading it back."""

from nursery_guard._util.exports import publish
from nursery_guard.trace._reading import TraceError, read_trace
from nursery_guard.trace._schema import EventsLost
from nursery_guard.trace._writing import open_trace

__all__ = ["EventsLost", "TraceError", "open_trace", "read_trace"]

publish(__name__)
