"""What observers are told. Every event is frozen and flat, and none refers to a session."""

import enum

import attrs
import trio

from nursery_guard._accounting.errors import Gate
from nursery_guard._accounting.limits import Limits

__all__ = [
    "Admitted",
    "Charged",
    "Closed",
    "Ended",
    "Event",
    "LimitsChanged",
    "Opened",
    "Progress",
    "Refused",
    "SlowToStop",
    "StartedReset",
    "State",
    "StateChanged",
]


class State(enum.StrEnum):
    """Where a run is. The last four are ends, and a run reaches exactly one of them."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    STOPPING = "stopping"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"

    @property
    def ended(self) -> bool:
        """Whether this is one of the four ends."""
        return self in _ENDS


_ENDS = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED, State.TIMED_OUT})


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events. Subclass it to `emit` your own."""

    session_id: str
    run: int = 1
    """Which run of that id: a resume keeps the id and takes the next number."""
    time: float = attrs.field(factory=trio.current_time)


@attrs.frozen(kw_only=True)
class Opened(Event):
    """The root session has opened."""

    limits: Limits


@attrs.frozen(kw_only=True)
class LimitsChanged(Event):
    """The host has set new limits."""

    limits: Limits


@attrs.frozen(kw_only=True)
class StartedReset(Event):
    """The host has begun a new lifetime count."""


@attrs.frozen(kw_only=True)
class Admitted(Event):
    """A run has been admitted, and is `queued`. The counts include it."""

    parent_id: str
    parent_run: int
    name: str
    model: str | None
    depth: int
    is_monitor: bool
    running: int
    """The parent's direct subagents that hold a slot."""
    live: int
    started: int
    monitors: int


@attrs.frozen(kw_only=True)
class Refused(Event):
    """This session tried to start `name`, and `gate` stood at `count` of `limit`."""

    name: str
    gate: Gate
    count: float
    limit: float
    retryable: bool
    message: str


@attrs.frozen(kw_only=True)
class StateChanged(Event):
    """A run is now `running`, `waiting` or `stopping`."""

    previous: State
    state: State


@attrs.frozen(kw_only=True)
class Progress(Event):
    """A heartbeat, with the value given to it, if any."""

    partial: object = None


@attrs.frozen(kw_only=True)
class Charged(Event):
    """This session has spent this much more."""

    model: str | None
    usd: float
    tokens: int


@attrs.frozen(kw_only=True)
class SlowToStop(Event):
    """A run's own code is still going `stop_grace` seconds after it was told to stop."""

    name: str
    stack: str


@attrs.frozen(kw_only=True)
class Ended(Event):
    """A run has ended, once for each `Admitted`. The counts no longer include it."""

    state: State
    error: str | None
    """The type and text of the exception that ended it, if one did."""
    live: int
    started: int
    monitors: int


@attrs.frozen(kw_only=True)
class Closed(Event):
    """The root session has ended. This is the tree's last event."""

    state: State
    error: str | None
