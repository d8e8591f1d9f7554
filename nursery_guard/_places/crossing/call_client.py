"""The far end's side of the messages. Any thread and any event loop may use a client.

Invariants:

- A caller always waits for the reply. If it is cancelled, it withdraws its call first.
  So nothing takes effect at home without the far code hearing of it.
- A block that home has entered is always left, and the far code waits for that too.
- A report never waits for home, and unread reports take bounded room.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from typing import Any

import attrs
import trio

from nursery_guard import SessionClosedError
from nursery_guard._places.crossing.callers import Caller
from nursery_guard._places.crossing.outcomes import Outcome, cancel_unless_interrupted
from nursery_guard._places.crossing.wire_messages import BODY, Kind, Message, Report, Send
from nursery_guard._util.interrupts import protected_asynccontextmanager, protected_contextmanager

Request = Callable[[Any], Awaitable[Any]]
"""An async function for home to call with the `PendingCall`."""

current_client: ContextVar[CallClient | None] = ContextVar("client", default=None)
"""The way home, in far code that trio started in this process."""

_blocks: ContextVar[tuple[int, ...]] = ContextVar("blocks", default=())

# One count for all clients, because a subagent inherits `_blocks` from its spawner.
_numbers = itertools.count(BODY + 1)


MOST_UNREAD = 128
"""How many reports of one client may wait for home, before later ones are merged into them."""


@attrs.define(eq=False)
class _Unread:
    topic: Hashable
    report: Report


class _Backlog:
    """The reports that a home in this process has yet to read.

    Between processes there is none, since the link itself makes a fast sender wait.
    """

    def __init__(self) -> None:
        # Reentrant, since a signal handler may report too. Home never takes `_sending`: a send
        # gives up the GIL, so home would wait behind every busy thread, once for each report.
        self._sending = threading.RLock()
        self._lock = threading.RLock()
        self._count = 0
        self._latest: dict[Hashable, _Unread] = {}

    def add(self, report: Report, send: Callable[[Callable[[Any], None]], None]) -> None:
        topic = report.topic, _blocks.get()
        with self._sending:
            with self._lock:
                unread = self._latest.get(topic)
                if unread is not None and self._count >= MOST_UNREAD:
                    unread.report = unread.report.merge(report)
                    return
                unread = self._latest[topic] = _Unread(topic, report)
                self._count += 1
            try:
                send(functools.partial(self._read, unread))
            except SessionClosedError:
                self.seal()  # nothing may be merged into a report that will never be read
                raise

    def seal(self) -> None:
        """Keep later reports from overtaking the call that is about to be sent."""
        with self._lock:
            self._latest.clear()

    def _read(self, unread: _Unread, server: Any) -> None:
        with self._lock:
            self._count -= 1
            if self._latest.get(unread.topic) is unread:
                del self._latest[unread.topic]
        unread.report(server)


class CallClient:
    def __init__(self, send: Send, shares_memory: bool = True) -> None:
        self.send = send
        self.shares_memory = shares_memory
        self._callers: dict[int, Caller] = {}
        self._backlog = _Backlog()
        self._carries_context = True

    def without_context(self) -> CallClient:
        """The same client, but no variables cross it, and its calls are outside every block."""
        client = copy.copy(self)
        client._carries_context = False
        return client

    @staticmethod
    def to_thread(token: trio.lowlevel.TrioToken, receive: Send) -> CallClient:
        """A client of a trio thread of this process."""

        def send(message: Message) -> None:
            try:
                token.run_sync_soon(receive, message)
            except trio.RunFinishedError:
                raise SessionClosedError("The session of this portal has ended.") from None

        return CallClient(send)

    def receive(self, message: Message) -> None:
        caller = self._callers.get(message.number)
        if caller is None:
            return
        if message.kind is Kind.STOP:
            caller.interrupt()
        else:
            caller.deliver(message)

    def post(self, report: Report) -> None:
        """Have home call `report(server)`, in order with the calls."""
        if self.shares_memory:
            self._backlog.add(report, self._send_post)
        else:
            self._send_post(report)

    def _send_post(self, fn: Callable[[Any], None]) -> None:
        variables = copy_context() if self._carries_context else {}
        self.send(Message(Kind.POST, BODY, fn, variables, _blocks.get()))

    async def exchange(self, caller: Caller, request: Request) -> Outcome:
        """Have home run the request. A cancel meanwhile is left in `caller.cancel`."""
        with self._pending(caller, request) as number:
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
        with self._pending(caller, request) as number:
            entered = await self._next_reply(caller, number)
            if entered.kind is Kind.REPLY:
                await _unwrap(caller, entered.payload)

            raised = caller.cancel
            if raised is None:
                variables = dict(entered.variables) if self._carries_context else {}
                variables[_blocks] = (*_blocks.get(), number)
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
    def _pending(self, caller: Caller, request: Request) -> Iterator[int]:
        number = next(_numbers)
        self._callers[number] = caller
        try:
            call = Message(Kind.CALL, number, request)
            if self._carries_context:
                call.variables, call.blocks = copy_context(), _blocks.get()
            self._backlog.seal()
            self.send(call)
            yield number
        finally:
            del self._callers[number]

    async def _next_reply(self, caller: Caller, number: int) -> Message:
        return await caller.next_reply(lambda: self._send_if_open(Message(Kind.WITHDRAW, number)))

    def _send_if_open(self, message: Message) -> None:
        """If home has gone, it has already replied to every call."""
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
