"""Which exception to raise when a call has several, and logging the others."""

import asyncio
import logging

import trio

logger = logging.getLogger("nursery_guard")


def is_asyncio_cancel(exc: BaseException | None) -> bool:
    if isinstance(exc, BaseExceptionGroup):
        return exc.split(asyncio.CancelledError)[1] is None
    return isinstance(exc, asyncio.CancelledError)


def graver(first: BaseException, second: BaseException | None) -> BaseException:
    """Ctrl-C and its like beat an error, which beats a cancellation. The first wins a tie."""
    if second is None or second is first:
        return first
    winner, loser = (second, first) if _gravity(second) > _gravity(first) else (first, second)
    log_lost(loser)
    return winner


def _gravity(exc: BaseException) -> int:
    if isinstance(exc, trio.Cancelled):
        return 0
    return 1 if isinstance(exc, Exception) else 2


def log_lost(error: BaseException | None) -> None:
    if isinstance(error, Exception):
        logger.error("a call over the bridge failed while it was already stopping", exc_info=error)
