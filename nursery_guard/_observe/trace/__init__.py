"""The code behind `nursery_guard.trace`, and what other wings need of it."""

from nursery_guard._observe.trace.trace_reading import Parser, read_rows

__all__ = ["Parser", "read_rows"]
