"""What observers are told. Every event is frozen and flat, and none refers to a session."""

from nursery_guard._core.events import (
    Admitted,
    Charged,
    Closed,
    Compacted,
    Ended,
    Event,
    FellBack,
    LeaseChanged,
    LimitsChanged,
    Named,
    Opened,
    PermitChanged,
    Progress,
    Refused,
    Requested,
    SlowToStop,
    StartedReset,
    State,
    StateChanged,
    Throttled,
)
from nursery_guard._util.exports import publish

__all__ = [
    "Admitted",
    "Charged",
    "Closed",
    "Compacted",
    "Ended",
    "Event",
    "FellBack",
    "LeaseChanged",
    "LimitsChanged",
    "Named",
    "Opened",
    "PermitChanged",
    "Progress",
    "Refused",
    "Requested",
    "SlowToStop",
    "StartedReset",
    "State",
    "StateChanged",
    "Throttled",
]

publish(__name__)
