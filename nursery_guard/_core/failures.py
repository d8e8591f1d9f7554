"""Exceptions that have nowhere to be raised: sorting them, and logging them.

An exception is the user's object, and any attribute of it may raise. Nothing here lets that out.
"""

import contextlib
from collections.abc import Callable

import trio

from nursery_guard._core.accounting.errors import BudgetExhaustedError
from nursery_guard._util.exceptions import is_a, leaves
from nursery_guard._util.logs import log_failure, logger
from nursery_guard._util.text import describe


def is_ordinary(exc: BaseException) -> bool:
    """Whether it fails one run. Anything else, such as `SystemExit`, ends the whole tree."""
    return all(is_a(leaf, Exception) for leaf in leaves(exc))


def split(
    exc: BaseException, kind: type[BaseException]
) -> tuple[BaseException | None, BaseException | None]:
    """The part of `exc` that is of that kind, and the rest. A whole part is the same object."""
    if is_a(exc, BaseExceptionGroup):
        with contextlib.suppress(Exception):
            matching, rest = exc.split(kind)
            return matching, exc if matching is None else rest
    return (exc, None) if is_a(exc, kind) else (None, exc)


def without_cancelled(exc: BaseException) -> BaseException | None:
    return split(exc, trio.Cancelled)[1]


def translated(
    error: BaseException, translate: Callable[[Exception], Exception] | None
) -> BaseException:
    if translate is not None and is_a(error, Exception):
        try:
            translation = translate(error)
            if not is_a(translation, Exception):
                raise TypeError(f"fn must return an exception, not {translation!r}")
            return translation
        except BaseException as raised:  # whatever it is, it must not split a finaliser
            log_failure(raised, "callback %r raised an exception", translate)
    return error


def log_lost(who: object, error: BaseException) -> None:
    _log(error, "%s raised an exception while it was already stopping", who)


def _log(error: BaseException, message: str, who: object) -> None:
    if is_a(error, BudgetExhaustedError):  # an ordinary end, which no traceback would explain
        with contextlib.suppress(Exception):
            logger.warning(f"{message}: %s", who, describe(error))
    else:
        log_failure(error, message, who)


def call_safely(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException as error:  # whatever it is, it must not split a finaliser
        log_failure(error, "callback %r raised an exception", callback)


class Uncollected:
    """A failure that is logged unless somebody asks for it. Only its handle keeps it alive."""

    def __init__(self, who: str, error: BaseException) -> None:
        self.who = who
        self.error: BaseException | None = error

    def log(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            _log(error, "%s failed, and nobody asked for its result", self.who)

    __del__ = log
