"""A tree's events as a JSON Lines file: writing one, and reading it back."""

from nursery_guard._observe.trace.schema import EventsLost
from nursery_guard._observe.trace.trace_reading import TraceError, read_trace
from nursery_guard._observe.trace.writing import open_trace
from nursery_guard._util.exports import publish

__all__ = ["EventsLost", "TraceError", "open_trace", "read_trace"]

publish(__name__)
