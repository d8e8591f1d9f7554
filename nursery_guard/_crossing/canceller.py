"""Cancelling a block of an asyncio task, and telling those cancels from anyone else's.

asyncio counts a task's cancels for this purpose, but a count can be stale: before Python 3.13, a
`TaskGroup` whose child has failed leaves it up for good. So:

- A cancel counted before the block began is no concern of ours.
- One counted after our first is somebody else's, and must come out.
- One counted in between may be either, and then the exception must show that it is ours.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from nursery_guard._util.exceptions import leaves
from nursery_guard._util.interrupts import protected_contextmanager


class Canceller:
    """Everything here runs in the loop's thread."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = task
        self._inside = False
        self._called = False
        self._own = 0
        self._count_at_start = task.cancelling()
        self._count_at_call: int | None = None

    @protected_contextmanager
    def block(self) -> Iterator[None]:
        """Absorbs the cancels that `cancel` causes, and no others."""
        self._inside = True
        if self._called:
            self._task.get_loop().call_soon(self.cancel)
        try:
            yield
        except BaseException as error:
            if not all(map(self._is_ours, leaves(error))):
                raise
        finally:
            self._inside = False
            for _ in range(self._own):
                self._task.uncancel()

    def cancel(self) -> None:
        """Cancel the code inside the block, now or as soon as it begins."""
        self._called = True
        if not self._inside:
            return
        if self._count_at_call is None:
            self._count_at_call = self._task.cancelling()
            if self._count_at_call > self._count_at_start:
                # Let a cancel that is on its way arrive, or it would get our message.
                self._task.get_loop().call_soon(self.cancel)
                return
        self._own += self._task.cancel(self._message())

    def _message(self) -> str:
        return f"Cancelled by nursery_guard's block {id(self):x}"

    def _is_ours(self, error: BaseException) -> bool:
        if not self._own or not isinstance(error, asyncio.CancelledError):
            return False
        assert self._count_at_call is not None
        others = self._task.cancelling() - self._own
        if others <= self._count_at_start:
            return True
        ours = (self._message(),)
        return others <= self._count_at_call and all(each.args == ours for each in _cancels(error))


def _cancels(error: BaseException | None) -> Iterator[asyncio.CancelledError]:
    """This cancel, and those whose cleanup it has cut short."""
    while error is not None:
        if isinstance(error, asyncio.CancelledError):
            yield error
        error = error.__context__
