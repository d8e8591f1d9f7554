"""Home's side of the messages: it runs what one far end asks for. Everything here runs in trio.

Invariants:

- Requests begin in the order in which they were sent. A call runs up to its first checkpoint
  before the next request begins.
- Every call gets exactly one reply, as its last act.
- Calls are shielded. The server's owner cancels them, after it has cancelled the far code.
  Otherwise a framework could take a cancelled tool for a failed one, and go back to its model.
- No exception enters the nursery, so none is wrapped or replaced.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import disable_ki_protection

from nursery_guard import SessionClosedError, SubagentCancelledError
from nursery_guard._places.crossing.call_client import current_client
from nursery_guard._places.crossing.outcomes import CANCELLED, Outcome
from nursery_guard._places.crossing.wire_messages import Kind, Message, Send
from nursery_guard._util.enclosure import far_session
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger

TaskFunction = Callable[[], Awaitable[None]]

PATIENCE = 5.0
"""Seconds between cancels of far code that has no session to take a `stop_grace` from."""


@attrs.define(eq=False)
class PendingCall:
    """One request that gets a reply."""

    server: Any
    request: Message
    scope: trio.CancelScope = attrs.Factory(lambda: trio.CancelScope(shield=True))
    inside: contextvars.Context | None = None
    """While it holds a block open: the context of that block."""
    leave: Callable[[Outcome], None] | None = None
    """While it holds a block open: tells it how the far code left the block."""


@protected
class CallServer:
    """Takes the messages of one far end. Its owner sets `send`, and then calls `open`."""

    send: Send
    grace = PATIENCE

    def __init__(self) -> None:
        self.closed = False
        self._cancelled = False
        self._context = contextvars.copy_context()
        self._pending_calls: dict[int, PendingCall] = {}
        self._queue: deque[PendingCall | Callable[[], None]] = deque()
        self._unwinding: set[PendingCall] = set()
        self._on_unwound: Callable[[], None] | None = None
        self._on_empty: Callable[[], None] | None = None

    def open(
        self,
        start_soon: Callable[[TaskFunction], None],
        on_interruption: Callable[[BaseException], None] | None = None,
    ) -> None:
        """Begin to serve. Without `on_interruption`, Ctrl-C and its like go to the caller."""
        self._start_soon = start_soon
        self._on_interruption = on_interruption

    def closed_error(self) -> Exception:
        return SessionClosedError("The session of this portal has ended.")

    # Taking messages

    def receive(self, message: Message) -> None:
        if message.kind is Kind.CALL:
            self._admit(PendingCall(self, message))
        elif message.kind is Kind.POST:
            self.in_turn(functools.partial(self._run_post, message))
        elif message.kind is Kind.LEAVE:
            self.in_turn(functools.partial(self._leave, message))
        elif message.number in self._pending_calls:
            self._pending_calls[message.number].scope.cancel()

    def in_turn(self, fn: Callable[[], None]) -> None:
        """Call `fn` once every earlier request has begun."""
        if self._queue:
            self._enqueue(fn)
        else:
            fn()

    def _admit(self, pending: PendingCall) -> None:
        if self.closed:
            self._reply(pending, Outcome(error=self.closed_error()))
            return
        if self._cancelled:
            pending.scope.cancel()
        self._pending_calls[pending.request.number] = pending
        self._enqueue(pending)

    def _enqueue(self, work: PendingCall | Callable[[], None]) -> None:
        self._queue.append(work)
        self._context.run(self._start_soon, self._take_next)

    async def _take_next(self) -> None:
        """Trio starts tasks in any order, so a task learns its work only as it starts."""
        work = self._queue.popleft()
        if isinstance(work, PendingCall):
            await self._run_call(work)
        else:
            work()
        self._report_if_empty()

    # Running them

    def _take_on_context(self, message: Message) -> None:
        """Lay the caller's blocks, and then its own variables, over the server's context."""
        for number in message.blocks:
            block = self._pending_calls.get(number)
            if block is not None and block.inside is not None:
                for variable, value in block.inside.items():
                    variable.set(value)
        for variable, value in message.variables.items():
            variable.set(value)
        current_client.set(None)
        far_session.set(None)

    def _run_post(self, message: Message) -> None:
        def run() -> None:
            self._take_on_context(message)
            message.payload(self)

        try:
            self._context.copy().run(run)
        except Exception as error:
            if self.closed or self._on_interruption is None:
                logger.exception("a one-way call from a portal failed")
            else:  # nobody waits for it, and a lost charge must not pass in silence
                self._on_interruption(error)

    async def _run_call(self, pending: PendingCall) -> None:
        self._take_on_context(pending.request)
        outcome = CANCELLED
        try:
            with pending.scope:
                outcome = Outcome(await pending.request.payload(pending))
        except SubagentCancelledError as error:
            # The same cancel may have got to the child first, so let the server's owner see it.
            await trio.lowlevel.cancel_shielded_checkpoint()
            if not pending.scope.cancel_called:
                outcome = Outcome(error=error)
        except BaseException as error:
            if isinstance(error, Exception) or self._on_interruption is None:
                outcome = Outcome(error=error)
            else:  # no tool or framework may swallow Ctrl-C
                self._on_interruption(error)
        del self._pending_calls[pending.request.number]
        self._reply(pending, outcome)
        self.stop_waiting_for(pending)

    def _reply(self, pending: PendingCall, outcome: Outcome) -> None:
        self.send(Message(Kind.REPLY, pending.request.number, outcome))

    def _leave(self, message: Message) -> None:
        pending = self._pending_calls.get(message.number)
        if pending is not None and pending.leave is not None:
            pending.leave(message.payload)

    # Stopping

    def cancel(self, on_unwound: Callable[[], None]) -> None:
        """Cancel every call, now and to come. Say when those in flight now have ended.

        Open blocks do not count, because they wait for the far code.
        """
        self._cancelled = True
        for pending in self._pending_calls.values():
            pending.scope.cancel()
        self._unwinding = {
            pending for pending in self._pending_calls.values() if pending.leave is None
        }
        self._on_unwound = on_unwound
        if not self._unwinding:
            on_unwound()

    def stop_waiting_for(self, pending: PendingCall) -> None:
        if pending in self._unwinding:
            self._unwinding.remove(pending)
            if not self._unwinding and self._on_unwound is not None:
                self._on_unwound()

    def close(self, on_empty: Callable[[], None]) -> None:
        """Take no more calls, end those that are left, and say when the last has gone."""
        self.closed = True
        self._on_empty = on_empty
        for pending in tuple(self._pending_calls.values()):
            pending.scope.cancel()
            if pending.leave is not None:
                pending.leave(CANCELLED)
        self._report_if_empty()

    def _report_if_empty(self) -> None:
        if self._on_empty is not None and not self._pending_calls and not self._queue:
            self._on_empty()


@disable_ki_protection
async def call_at_home(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's function, and await what it gives if that can be awaited."""
    try:
        result = fn(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result
    except RuntimeError as error:
        advise_on_asyncio(error, "For asyncio code, await the function itself, or use on_asyncio.")
        raise


def advise_on_asyncio(error: RuntimeError, advice: str) -> None:
    """This is all that asyncio says when its code is run under trio."""
    if error.args == ("no running event loop",):
        error.add_note(f"This function ran under trio. {advice}")
