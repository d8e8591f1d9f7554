"""Exceptions that have nowhere to be raised: sorting them, and logging them."""

import logging
from collections.abc import Callable

import trio

logger = logging.getLogger("nursery_guard")


def without_cancelled(exc: BaseException) -> BaseException | None:
    """What is left of `exc` besides cancellation: the very same object, if that is all of it."""
    if isinstance(exc, BaseExceptionGroup):
        cancelled, rest = exc.split(trio.Cancelled)
        return exc if cancelled is None else rest
    return None if isinstance(exc, trio.Cancelled) else exc


def log_lost(who: object, error: BaseException) -> None:
    logger.error("%s raised an exception while it was already stopping", who, exc_info=error)


def call_safely(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException:  # whatever it is, it must not split a finaliser
        logger.exception("callback %r raised an exception", callback)


class Uncollected:
    """A failure that is logged unless somebody asks for it. Only its handle keeps it alive."""

    def __init__(self, who: str, error: BaseException) -> None:
        self.who = who
        self.error: BaseException | None = error

    def log(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            logger.error("%s failed, and nobody asked for its result", self.who, exc_info=error)

    __del__ = log
