"""The far end's side of the messages. Any thread and any event loop may use a line.

Invariants:

- A call is always seen out: a cancelled caller withdraws its errand, and still takes the reply.
  So nothing takes effect at home without the far code hearing of it.
- A block that home has entered is always left, and the far code waits for that too.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from typing import Any

import trio

from nursery_guard import SessionClosedError
from nursery_guard._crossing.callers import Caller
from nursery_guard._crossing.messages import BODY, Kind, Message, Send
from nursery_guard._crossing.outcomes import Outcome, cancel_unless_interrupted
from nursery_guard._util.interrupts import protected_asynccontextmanager, protected_contextmanager

Request = Callable[[Any], Awaitable[Any]]
"""An async function for home to call with the `Errand`."""

current_line: ContextVar[Line | None] = ContextVar("line", default=None)
"""The way home, in far code that trio started in this process."""

_blocks: ContextVar[tuple[int, ...]] = ContextVar("blocks", default=())

# One count for all lines, because a subagent inherits `_blocks` from its spawner.
_numbers = itertools.count(BODY + 1)


class Line:
    def __init__(self, send: Send) -> None:
        self.send = send
        self._callers: dict[int, Caller] = {}

    @staticmethod
    def to_thread(token: trio.lowlevel.TrioToken, receive: Send) -> Line:
        """A line to a trio thread of this process."""

        def send(message: Message) -> None:
            try:
                token.run_sync_soon(receive, message)
            except trio.RunFinishedError:
                raise SessionClosedError("The session of this portal has ended.") from None

        return Line(send)

    def receive(self, message: Message) -> None:
        caller = self._callers.get(message.number)
        if caller is None:
            return
        if message.kind is Kind.STOP:
            caller.interrupt()
        else:
            caller.deliver(message)

    def post(self, fn: Callable[[Any], object]) -> None:
        """Have home call `fn(desk)`, in order with everything else."""
        self.send(Message(Kind.POST, BODY, fn, copy_context(), _blocks.get()))

    async def exchange(self, caller: Caller, request: Request) -> Outcome:
        """Have home run the request. A cancel meanwhile is left in `caller.cancel`."""
        with self._errand(caller, request) as number:
            reply = await self._next_reply(caller, number)
        outcome: Outcome = reply.payload
        return outcome

    async def call(self, caller: Caller, request: Request) -> Any:
        """Return the request's value if it took effect, even if the caller has been cancelled."""
        await caller.checkpoint()
        outcome = await self.exchange(caller, request)
        if outcome.error is None and not outcome.cancelled:
            caller.postpone_cancel()
            return outcome.value
        return await _unwrap(caller, outcome)

    @protected_asynccontextmanager
    async def enter(
        self, make_caller: Callable[[], Caller], request: Request
    ) -> AsyncIterator[Any]:
        """Run the caller's block inside a context manager that the request holds open at home."""
        caller = make_caller()
        await caller.checkpoint()
        with self._errand(caller, request) as number:
            entered = await self._next_reply(caller, number)
            if entered.kind is Kind.REPLY:
                await _unwrap(caller, entered.payload)

            raised = caller.cancel
            if raised is None:
                variables = {**entered.variables, _blocks: (*_blocks.get(), number)}
                try:
                    with caller.interruptible(), _setting(variables):
                        yield entered.payload
                except BaseException as error:
                    raised = error

            body = Outcome() if raised is None else Outcome.of_exception(raised)
            self._send_if_open(Message(Kind.LEAVE, number, body))
            left = await self._next_reply(caller, number)

        if raised is not None and body.cancelled:
            raise cancel_unless_interrupted(raised, left.payload)
        passed_through = left.payload.value  # as `Block.hold` returns it
        if raised is not None and (passed_through or left.payload.cancelled):
            caller.postpone_cancel()
            raise raised
        await _unwrap(caller, left.payload)

    @protected_contextmanager
    def _errand(self, caller: Caller, request: Request) -> Iterator[int]:
        number = next(_numbers)
        self._callers[number] = caller
        try:
            self.send(Message(Kind.CALL, number, request, copy_context(), _blocks.get()))
            yield number
        finally:
            del self._callers[number]

    async def _next_reply(self, caller: Caller, number: int) -> Message:
        return await caller.next_reply(lambda: self._send_if_open(Message(Kind.WITHDRAW, number)))

    def _send_if_open(self, message: Message) -> None:
        """If home has gone, it has already replied to every errand."""
        with contextlib.suppress(SessionClosedError):
            self.send(message)


async def _unwrap(caller: Caller, outcome: Outcome) -> Any:
    if caller.cancel is not None:
        raise cancel_unless_interrupted(caller.cancel, outcome)
    if outcome.cancelled:
        await caller.raise_cancelled()
    return outcome.unwrap()


@protected_contextmanager
def _setting(variables: Mapping[ContextVar[Any], Any]) -> Iterator[None]:
    tokens = [variable.set(value) for variable, value in variables.items()]
    try:
        yield
    finally:
        # A notebook or a test fixture may leave a block in another context than it entered it in.
        with contextlib.suppress(ValueError):
            for token in tokens:
                token.var.reset(token)
