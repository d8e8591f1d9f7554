"""What is known of a delegation, apart from its result."""

import enum
from datetime import UTC, datetime

import attrs

from nursery_guard._util.checks import check_type


class Status(enum.StrEnum):
    """How far a delegation has got."""

    REGISTERED = "registered"
    """It was accepted, and has not begun."""
    RUNNING = "running"
    """Its agent is at work."""
    COMPLETE = "complete"
    """The body is its result."""
    ERROR = "error"
    """Its agent failed."""
    CANCELLED = "cancelled"
    """It was stopped."""
    TIMEOUT = "timeout"
    """It ran out of time."""
    INTERRUPTED = "interrupted"
    """Its process died before it ended."""

    @property
    def ended(self) -> bool:
        """Whether no more work will be done on it."""
        return self not in (Status.REGISTERED, Status.RUNNING)


def _utc(moment: datetime) -> datetime:
    check_type("each of started and completed", moment, datetime)
    if moment.utcoffset() is None:
        raise ValueError(f"started and completed must have a time zone, and {moment} has none")
    return moment.astimezone(UTC)


@attrs.frozen(kw_only=True)
class Delegation:
    """The header of a delegation's file, and its read mark."""

    id: str
    """Three words, such as `calm-teal-heron`. A task's id has `task-` before them."""
    title: str
    """A heading, of which 30 characters are saved."""
    description: str
    """A summary, of which 150 characters are saved."""
    agent: str
    """The name of the agent that did the work."""
    status: Status = attrs.field(converter=Status)
    """How far it has got."""
    session: str
    """The child's session id."""
    started: datetime = attrs.field(converter=_utc)
    """When it began. It must have a time zone, and is kept in UTC."""
    completed: datetime | None = attrs.field(
        default=None, converter=attrs.converters.optional(_utc)
    )
    """When it ended, if it has."""
    partial: bool = False
    """Whether the body is partial work, or an answer that was cut short."""
    error: str | None = None
    """Why it did not complete, or was cut short. 1,000 characters are saved."""
    unread: bool = True
    """True until `Store.mark_read`."""

    def __attrs_post_init__(self) -> None:
        for name in ("id", "title", "description", "agent", "session"):
            check_type(name, getattr(self, name), str)
        if self.error is not None:
            check_type("error", self.error, str)


@attrs.frozen
class Listing:
    """What `Store.list` found."""

    delegations: tuple[Delegation, ...] = ()
    """Those that could be read, oldest first."""
    damaged: tuple[str, ...] = ()
    """A message for each file that could not be read."""
