"""What is known of a delegation, apart from its result."""

import enum
from datetime import UTC, datetime

import attrs

from nursery_guard._util.checks import check_type


class Status(enum.StrEnum):
    REGISTERED = "registered"
    RUNNING = "running"
    COMPLETE = "complete"
    ERROR = "error"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"

    @property
    def ended(self) -> bool:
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
    title: str
    description: str
    agent: str
    status: Status = attrs.field(converter=Status)
    session: str
    """The child's session id."""
    started: datetime = attrs.field(converter=_utc)
    completed: datetime | None = attrs.field(
        default=None, converter=attrs.converters.optional(_utc)
    )
    partial: bool = False
    """Whether the body is partial work, not a result."""
    error: str | None = None
    unread: bool = True

    def __attrs_post_init__(self) -> None:
        for name in ("id", "title", "description", "agent", "session"):
            check_type(name, getattr(self, name), str)
        if self.error is not None:
            check_type("error", self.error, str)


@attrs.frozen
class Listing:
    delegations: tuple[Delegation, ...] = ()
    """Oldest first."""
    damaged: tuple[str, ...] = ()
    """A message for each file that could not be read."""
