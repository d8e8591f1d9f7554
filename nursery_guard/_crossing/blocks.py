"""Holding a context manager open at home while far code runs its body.

The body is far code like any other, so home waits for it in a `Visit`. If the manager cancels its
body, as `open_session` does, then the far code is cancelled.
"""

import contextlib
import contextvars
from typing import Any

import trio

from nursery_guard._crossing.desk import Desk, Errand
from nursery_guard._crossing.messages import Kind, Message
from nursery_guard._crossing.outcomes import CANCELLED, Outcome
from nursery_guard._crossing.visit import Visit
from nursery_guard._util.interrupts import protected

_UNSET = object()


@protected
class Block:
    """The `Link` to the body of one far `with` block."""

    def __init__(self, errand: Errand) -> None:
        self._errand = errand
        self._outside = contextvars.copy_context()
        self._body = Outcome()

    async def hold(self, manager: Any) -> bool:
        """Enter a manager, plain or async, and leave it as the far code leaves the body.

        Returns:
            Whether the body's own exception came out. The far end then raises the original.
        """
        try:
            async with self._as_async(manager) as value:
                await self._attend(value)
        except BaseException as error:
            if error is not self._body.error:
                raise
            return True
        return False

    def _as_async(self, manager: Any) -> contextlib.AbstractAsyncContextManager[Any]:
        if isinstance(manager, contextlib.AbstractAsyncContextManager):
            return manager
        if isinstance(manager, contextlib.AbstractContextManager):
            return _Plain(manager)
        raise TypeError(f"only a context manager can be entered, and {manager!r} is not one")

    def furnish(self, value: Any) -> tuple[Any, Desk]:
        """What the far code gets from the block, and a desk whose errands end with the block."""
        desk = Desk()
        desk.grace = self._errand.desk.grace
        return value, desk

    async def _attend(self, value: Any) -> None:
        self._value, desk = self.furnish(value)
        try:
            outcome = await Visit(self, desk).run()
        finally:
            self._errand.inside = self._errand.leave = None
        if outcome.cancelled:
            self._errand.scope.cancel()
            await trio.lowlevel.checkpoint()
        else:
            outcome.unwrap()

    def start(self, visit: Visit) -> None:
        errand = self._errand
        if errand.desk.closed:
            visit.far_ended(CANCELLED)
            return

        def leave(outcome: Outcome) -> None:
            self._body = outcome
            if outcome.cancelled:
                errand.scope.cancel()
            visit.far_ended(outcome)

        errand.inside, errand.leave = contextvars.copy_context(), leave
        changes = {
            variable: value
            for variable, value in errand.inside.items()
            if self._outside.get(variable, _UNSET) is not value
        }
        errand.desk.send(Message(Kind.ENTERED, errand.request.number, self._value, changes))
        errand.desk.stop_waiting_for(errand)

    def cancel(self) -> None:
        # If the errand itself is cancelled, the far code knows already, and a second cancel
        # would cut its cleanup short.
        if not self._errand.scope.cancel_called:
            self._errand.desk.send(Message(Kind.STOP, self._errand.request.number))

    insist = cancel


@protected
class _Plain:
    """A plain context manager, for `async with`."""

    def __init__(self, manager: contextlib.AbstractContextManager[Any]) -> None:
        self._manager = manager

    async def __aenter__(self) -> Any:
        return self._manager.__enter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return self._manager.__exit__(*exc_info)
