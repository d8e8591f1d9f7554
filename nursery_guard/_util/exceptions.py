"""Handling an exception without running any of its class's code.

A frozen dataclass refuses `error.__traceback__ = ...`, and a wrapper around a JSON body raises
`KeyError` for any attribute that it lacks. Either would replace the exception with a new one.
"""

from collections.abc import Iterator
from types import TracebackType
from typing import NoReturn, TypeGuard, TypeVar

T = TypeVar("T")

_TRACEBACK = vars(BaseException)["__traceback__"]
_CONTEXT = vars(BaseException)["__context__"]
_CAUSE = vars(BaseException)["__cause__"]
_MEMBERS = vars(BaseExceptionGroup)["exceptions"]


def is_a(error: object, kind: type[T]) -> TypeGuard[T]:
    """Unlike `isinstance`, this does not ask the object for its `__class__`."""
    return issubclass(type(error), kind)


def traceback_of(error: BaseException) -> TracebackType | None:
    frames: TracebackType | None = _TRACEBACK.__get__(error)
    return frames


def cause_of(error: BaseException) -> BaseException | None:
    cause: BaseException | None = _CAUSE.__get__(error)
    return cause


def set_traceback(error: BaseException, frames: TracebackType | None) -> None:
    _TRACEBACK.__set__(error, frames)


def raise_as_it_is(error: BaseException) -> NoReturn:
    """Raise it without making whatever is being handled now its `__context__`."""
    context = _CONTEXT.__get__(error)
    try:
        raise error
    finally:
        _CONTEXT.__set__(error, context)


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exceptions inside a group, at any depth and in order, or else the exception itself."""
    pending = [error]
    while pending:
        each = pending.pop()
        if is_a(each, BaseExceptionGroup):
            pending.extend(reversed(_MEMBERS.__get__(each)))
        else:
            yield each
