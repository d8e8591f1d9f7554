"""How a piece of work ended, and which exception to raise when there are several."""

import asyncio
from typing import Any

import attrs
import trio

from nursery_guard import SpawnRefusedError, SubagentCancelledError, SubagentTimeoutError
from nursery_guard._util.logs import logger


class Cancelled(BaseException):
    """Raised by a `BlockingPortal` once its subagent has been told to stop.

    Let it propagate. It is no `Exception`, or a framework would take it for a failed tool and
    ask its model again.
    """


_CANCELS = (asyncio.CancelledError, trio.Cancelled, Cancelled, GeneratorExit)


def consists_of(error: BaseException, kinds: Any) -> bool:
    """Whether the error is of these kinds, or is a group that holds nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(kinds)[1] is None
    return isinstance(error, kinds)


@attrs.frozen
class Outcome:
    """A value, an error, or neither if the work was cancelled."""

    value: Any = None
    error: BaseException | None = None
    cancelled: bool = False

    @staticmethod
    def of_exception(error: BaseException) -> "Outcome":
        """A cancel means nothing to another event loop, so only the fact of it crosses."""
        return CANCELLED if consists_of(error, _CANCELS) else Outcome(error=error)

    def unwrap(self) -> Any:
        assert not self.cancelled
        if self.error is not None:
            raise self.error
        return self.value


CANCELLED = Outcome(cancelled=True)


def graver(first: BaseException, second: BaseException | None) -> BaseException:
    """Ctrl-C and its like beat an error, which beats a cancellation. The first wins a tie."""
    if second is None or second is first:
        return first
    winner, loser = (second, first) if _gravity(second) > _gravity(first) else (first, second)
    log_lost(loser)
    return winner


def _gravity(error: BaseException) -> int:
    if isinstance(error, trio.Cancelled):
        return 0
    return 1 if isinstance(error, Exception) else 2


def cancel_unless_interrupted(cancel: BaseException, outcome: Outcome) -> BaseException:
    """What a cancelled caller raises. The cancel beats an error, as asyncio delivers it once."""
    if outcome.error is not None and not isinstance(outcome.error, Exception):
        return outcome.error
    log_lost(outcome.error)
    return cancel


def log_lost(error: BaseException | None) -> None:
    """Log an error that has nowhere to be raised, unless the trace already tells of it."""
    if isinstance(error, SpawnRefusedError | SubagentCancelledError | SubagentTimeoutError):
        return
    if isinstance(error, Exception):
        logger.error("a call failed while it was already stopping", exc_info=error)
