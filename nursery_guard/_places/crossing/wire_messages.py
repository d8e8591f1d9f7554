"""All that passes between a far end and home."""

import enum
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, Self

import attrs

BODY = 0
"""The number that stands for a subagent's whole function. Calls count from 1."""


class Kind(enum.Enum):
    # To home
    CALL = enum.auto()
    """Start a call. The payload is an async function that takes the `PendingCall`."""
    POST = enum.auto()
    """Call the payload, a plain function, with the `CallServer`. Nothing comes back."""
    WITHDRAW = enum.auto()
    """Cancel a call. Its reply still comes."""
    LEAVE = enum.auto()
    """The far code has left a block, or its whole function. The payload is an `Outcome`."""

    # To the far end
    REPLY = enum.auto()
    """A call has ended. The payload is an `Outcome`."""
    ENTERED = enum.auto()
    """A call has entered its context manager. The payload is what that gave."""
    STOP = enum.auto()
    """Cancel the far code inside a block, or its whole function."""
    USED_UP = enum.auto()
    """A hard budget over the tree that the far code has opened is used up."""

    # Only between processes
    START = enum.auto()
    """The subagent's function, and its arguments."""
    READY = enum.auto()
    """The far end has loaded the function, and is about to call it."""
    PING = enum.auto()
    """A sign of life from the far end, or home's answer to one."""
    FAREWELL = enum.auto()
    """The far end has given up a silent home, and is about to kill itself."""


@attrs.define
class Message:
    kind: Kind
    number: int
    """Which call it is about."""
    payload: Any = None
    variables: Mapping[ContextVar[Any], Any] = {}
    """Context variables for the other side to take on. They never leave the process."""
    blocks: tuple[int, ...] = ()
    """The calls whose blocks the caller is inside, outermost first."""


Send = Callable[[Message], None]


class Report(Protocol):
    """The payload of a `POST`."""

    @property
    def topic(self) -> Hashable:
        """Reports on one topic can be merged."""

    def merge(self, later: Self) -> Self:
        """One report with the effect of both."""

    def __call__(self, server: Any) -> None: ...
