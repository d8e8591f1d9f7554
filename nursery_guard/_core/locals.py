"""Typed slots for what a program or a service keeps about a session."""

from collections.abc import Callable
from types import EllipsisType
from typing import Generic, TypeVar, overload

from nursery_guard._core.session import Session
from nursery_guard._util.checks import check_callable, check_text, check_type
from nursery_guard._util.interrupts import protected

T = TypeVar("T")
Fallback = TypeVar("Fallback")


@protected
class SessionLocal(Generic[T]):
    """A slot that holds one value for each session, as trio's `RunVar` does for each run.

    The value belongs to the session's id, so a resumed run finds what the earlier runs left. It is
    freed with the last `Session` or `Subagent` of that id. Children inherit nothing: keep what a
    whole tree shares under `session.root`.

    Args:
        name: Shown in the repr and in errors.
        default: What `get` returns for a session that has no value.
        factory: Called as `factory(session)` by the first `get`, which stores the result.

    Raises:
        ValueError: Both `default` and `factory` are given.

    Example:
        ```python
        notes = SessionLocal[list[str]]("notes", factory=lambda session: [])
        notes.get(session).append("the tests are in tests/")
        ```
    """

    def __init__(
        self,
        name: str,
        default: T | EllipsisType = ...,
        *,
        factory: Callable[[Session], T] | None = None,
    ) -> None:
        check_text("name", name)
        if factory is not None:
            check_callable("factory", factory)
            if default is not ...:
                raise ValueError("give a default or a factory, not both")
        self._name = name
        self._default = default
        self._factory = factory

    def __repr__(self) -> str:
        return f"<SessionLocal {self._name!r}>"

    @overload
    def get(self, session: Session) -> T: ...

    @overload
    def get(self, session: Session, default: Fallback) -> T | Fallback: ...

    def get(self, session: Session, default: object = ...) -> object:
        """Return the session's value.

        Args:
            session: Any run of the session.
            default: Returned if it has no value, ahead of the slot's own default or factory.

        Raises:
            LookupError: It has no value, and there is no default or factory.
            RuntimeError: The factory is needed, and the caller is not in the tree's thread.
        """
        check_type("session", session, Session)
        values = session._run.record.locals
        if values is not None and self in values:
            return values[self]
        if default is not ...:
            return default
        if self._factory is not None:
            session._run.tree.check_thread()
            value = self._factory(session)
            self.set(session, value)
            return value
        if self._default is ...:
            raise LookupError(f"{self!r} has no value for {session!r}")
        return self._default

    def set(self, session: Session, value: T) -> None:
        """Store a value for this run of the session, and for all its later ones.

        Raises:
            RuntimeError: The caller is not in the tree's thread.
        """
        check_type("session", session, Session)
        session._run.tree.check_thread()
        record = session._run.record
        record.locals = record.locals or {}
        record.locals[self] = value
