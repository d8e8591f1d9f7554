"""Holding a context manager open at home while far code runs its body.

The body is far code like any other, so home waits for it in a `RemoteRun`. If the manager cancels
its body, as `open_session` does, then the far code is cancelled.
"""

import contextlib
import contextvars
from typing import Any

import trio

from nursery_guard._places.crossing.call_server import CallServer, PendingCall
from nursery_guard._places.crossing.outcomes import CANCELLED, Outcome
from nursery_guard._places.crossing.remote_run import RemoteRun
from nursery_guard._places.crossing.wire_messages import Kind, Message
from nursery_guard._util.interrupts import protected

_UNSET = object()


@protected
class Block:
    """The `Runner` of the body of one far `with` block."""

    def __init__(self, pending: PendingCall) -> None:
        self._pending = pending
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

    def furnish(self, value: Any) -> tuple[Any, CallServer]:
        """What the far code gets from the block, and a server whose calls end with the block."""
        server = CallServer()
        server.grace = self._pending.server.grace
        return value, server

    async def _attend(self, value: Any) -> None:
        self._value, server = self.furnish(value)
        try:
            outcome = await RemoteRun(self, server).run()
        finally:
            self._pending.inside = self._pending.leave = None
        if outcome.cancelled:
            self._pending.scope.cancel()
            await trio.lowlevel.checkpoint()
        else:
            outcome.unwrap()

    def start(self, remote_run: RemoteRun) -> None:
        pending = self._pending
        if pending.server.closed:
            remote_run.far_ended(CANCELLED)
            return

        def leave(outcome: Outcome) -> None:
            self._body = outcome
            if outcome.cancelled:
                pending.scope.cancel()
            remote_run.far_ended(outcome)

        pending.inside, pending.leave = contextvars.copy_context(), leave
        changes = {
            variable: value
            for variable, value in pending.inside.items()
            if self._outside.get(variable, _UNSET) is not value
        }
        pending.server.send(Message(Kind.ENTERED, pending.request.number, self._value, changes))
        pending.server.stop_waiting_for(pending)

    def cancel(self) -> None:
        # If the call itself is cancelled, the far code knows already, and a second cancel
        # would cut its cleanup short.
        if not self._pending.scope.cancel_called:
            self._pending.server.send(Message(Kind.STOP, self._pending.request.number))

    escalate = cancel


@protected
class _Plain:
    """A plain context manager, for `async with`."""

    def __init__(self, manager: contextlib.AbstractContextManager[Any]) -> None:
        self._manager = manager

    async def __aenter__(self) -> Any:
        return self._manager.__enter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return self._manager.__exit__(*exc_info)
