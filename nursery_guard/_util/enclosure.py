"""How a tree reaches the session around it, when that session is in another thread or process.

The core calls an `Enclosure`, and a place that runs far code provides one.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple, Protocol


class Room(NamedTuple):
    """What an expense may spend in one unit of one budget. It can be sent to another process.

    The fields other than `left` are those of the `BudgetExhaustedError` that refuses more.
    """

    left: int
    """In the exact integers in which a budget counts."""
    unit: str
    used: float
    limit: float
    which: str | None
    budget_of: str | None


class Enclosure(Protocol):
    """The far session, for one tree. Any thread may call `includes` and `check`."""

    @property
    def session_id(self) -> str:
        """That session's id."""

    def includes(self, budget: object) -> bool:
        """Whether this is one of the session's budgets, which the tree must not charge again."""

    def check(self, spawner_id: str) -> None:
        """Raise `BudgetExhaustedError` if one of the session's budgets is used up."""

    def charge(self, usd: float, tokens: int, model: str | None, told: tuple[object, ...]) -> None:
        """Pass a charge on, without waiting. The observers in `told` have heard of it."""

    def reserve(self, usd: float, tokens: int) -> AbstractContextManager[object]:
        """Do `Session.reserve` there."""

    def expense(
        self, usd: float, tokens: int, overdraw: bool
    ) -> AbstractAsyncContextManager[tuple[Room, ...]]:
        """Do `Session.expense` there, and yield what room it has."""


class FarSession(Protocol):
    def enclose(self, stop_spending: Callable[[], None]) -> AbstractAsyncContextManager[Enclosure]:
        """Surround one tree. Call `stop_spending` in its thread if a hard budget gets used up."""


far_session: ContextVar[FarSession | None] = ContextVar("far session", default=None)
"""Set in far code. It is None again inside a tree that the far code opens."""

already_told: ContextVar[tuple[object, ...]] = ContextVar("already told", default=())
"""Set to `told` for the one `Session.charge` that takes in an `Enclosure.charge`."""
