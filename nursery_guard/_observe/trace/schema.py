"""What the writer and the reader agree on: the version, the kinds and the limits."""

import json
from typing import Any

import attrs

from nursery_guard import events
from nursery_guard.approval import Answered, Asked
from nursery_guard.events import Event

VERSION = 1
MAX_LINE = 16 << 20
"""In bytes of UTF-8."""
MAX_NESTING = 100
DEEPEST = 32
"""How many levels of a tree a reader follows. No real tree has so many."""
MAX_NUMBER = 2**63 - 1
"""pandas refuses a whole file for one integer that does not fit in 64 bits."""


@attrs.frozen(kw_only=True)
class EventsLost(Event):
    """The writer had to drop some events before this point. Its `session_id` is empty."""

    count: int
    """How many were dropped."""


# Spelt out, so that renaming a class cannot change the format.
KINDS: dict[str, type[Event]] = {
    "opened": events.Opened,
    "limits_changed": events.LimitsChanged,
    "started_reset": events.StartedReset,
    "admitted": events.Admitted,
    "refused": events.Refused,
    "state_changed": events.StateChanged,
    "permit_changed": events.PermitChanged,
    "throttled": events.Throttled,
    "lease_changed": events.LeaseChanged,
    "requested": events.Requested,
    "said": events.Said,
    "paused": events.Paused,
    "fell_back": events.FellBack,
    "compacted": events.Compacted,
    "named": events.Named,
    "described": events.Described,
    "progress": events.Progress,
    "charged": events.Charged,
    "slow_to_stop": events.SlowToStop,
    "ended": events.Ended,
    "closed": events.Closed,
    "asked": Asked,
    "answered": Answered,
    "events_lost": EventsLost,
}

ALWAYS_WRITTEN = frozenset(
    {"run", "time", "limit_depth", "limit_tree", "limit_breadth", "limit_live", "limit_monitors"}
)
"""The columns that every writer of version 1 has written, although their fields have defaults.

A reader requires them, since a default would make up a time or a limit. Any other field with a
default is younger than some traces, so its column may be missing. Never add to this set.
"""

_CONTENT = {
    events.Progress: {"partial"},
    events.Said: {"text"},
    Asked: {"task", "reason"},
    Answered: {"note"},
}


def content_fields(kind: type[Event]) -> set[str]:
    """The fields that hold a model's or a person's words, and are written only on request."""
    return {name for base, names in _CONTENT.items() if issubclass(kind, base) for name in names}


def limit_column(name: str) -> str:
    """The prefix keeps the limits `depth`, `live` and `monitors` apart from those counts."""
    return f"limit_{name}"


_raw_decode = json.JSONDecoder().raw_decode


def load(text: str) -> Any:
    """Parse JSON that has no white space around it, within the limits. Raises ValueError."""
    try:
        value, end = _raw_decode(text)
        too_deep = text.count("{") + text.count("[") > MAX_NESTING and _too_deep(value)
    except RecursionError:
        too_deep = True
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise ValueError("a number has too many digits") from None
    if too_deep:
        raise ValueError(f"nested deeper than the limit of {MAX_NESTING} levels")
    if end < len(text):
        raise ValueError(f"more follows the JSON value, at column {end + 1}")
    return value


def _too_deep(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return not room or any(_too_deep(member, room - 1) for member in members)
