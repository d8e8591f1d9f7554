"""The far end in another process, whatever carries its bytes."""

import contextlib
import inspect
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import trio

from nursery_guard._places.crossing.call_client import CallClient
from nursery_guard._places.crossing.call_server import advise_on_asyncio
from nursery_guard._places.crossing.callers import Caller, ThreadCaller, TrioCaller
from nursery_guard._places.crossing.outcomes import CANCELLED, Outcome
from nursery_guard._places.crossing.wire_messages import BODY, Kind, Message
from nursery_guard._places.portals.blocking_portal import BlockingPortal, run_plain
from nursery_guard._places.portals.home_calls import Arguments, Charge, Function, Identity
from nursery_guard._places.portals.nested_trees import set_current_portal
from nursery_guard._places.portals.pickling import Envelope, decode, encode
from nursery_guard._places.portals.portal import Portal
from nursery_guard._places.portals.remote import ping_interval


class Worker:
    """Runs one subagent's function. Its owner passes it each frame from home, in order.

    `flush` waits until all that was written would reach home even if this process died.
    """

    def __init__(
        self,
        write: Callable[[bytes], None],
        max_silence: float,
        give_up: Callable[[], NoReturn],
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        self._write = write
        self._flush = flush
        self._max_silence = max_silence
        self._give_up = give_up
        self._client = CallClient(self._send, shares_memory=False)
        self._job: queue.SimpleQueue[Envelope] = queue.SimpleQueue()
        self._silence = 0.0
        self._loading = False
        self._lock = threading.Lock()
        self._stopped = False
        self._body: Caller | None = None

    def _send(self, message: Message) -> None:
        self._write(encode(message))
        if isinstance(message.payload, Charge):
            self._flush()

    def receive(self, frame: bytes) -> None:
        self._silence = 0
        envelope = decode(frame)
        if envelope.kind is Kind.START:
            self._job.put(envelope)  # loading it imports the user's modules, which may take long
        elif envelope.kind is Kind.STOP and envelope.number == BODY:
            self._stop()
        elif envelope.kind is not Kind.PING:
            self._loading = True  # this too may import, and home's pings go unread meanwhile
            self._client.receive(envelope.open())
            self._loading = False

    def run(self) -> None:
        """Wait for the function, run it in this thread, and report how it ended."""
        threading.Thread(target=self._ping, name="nursery_guard pings", daemon=True).start()
        try:
            job = self._job.get().open().payload
            identity, fn, args = job()
            self._client.send(Message(Kind.READY, BODY))
            outcome = self._run_body(identity, fn, args)
        except BaseException as error:
            outcome = Outcome.of_exception(error)
        _flush_output()
        self._client.send(Message(Kind.LEAVE, BODY, outcome))

    def _run_body(self, identity: Identity, fn: Function, args: Arguments) -> Outcome:
        if inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__):
            return trio.run(self._run_async, identity, fn, args)
        body = ThreadCaller()
        self._attach(body)
        portal = BlockingPortal(self._client, identity, body)
        set_current_portal(portal, self._client)
        return run_plain(fn, args, portal)

    async def _run_async(self, identity: Identity, fn: Function, args: Arguments) -> Outcome:
        body, portal = TrioCaller(), Portal(self._client, identity)
        set_current_portal(portal, self._client)
        if self._attach(body):
            with body.interruptible():
                try:
                    return Outcome(await fn(portal, *args))
                except RuntimeError as error:
                    advise_on_asyncio(error, "For asyncio code, call asyncio.run in a plain one.")
                    raise
        return CANCELLED

    def _attach(self, body: Caller) -> bool:
        """Aim home's stop at this body. Returns whether none has come yet."""
        with self._lock:
            self._body = body
            if self._stopped:
                body.interrupt()
            return not self._stopped

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._body is not None:
                self._body.interrupt()

    def _ping(self) -> None:
        """Silence is counted in pings, so that a pause of this process is not held against home."""
        interval = ping_interval(self._max_silence)
        while self._silence <= self._max_silence:
            self._client.send(Message(Kind.PING, BODY))
            time.sleep(interval)
            if not self._loading:
                self._silence += interval
        self._client.send(Message(Kind.FAREWELL, BODY))
        self._give_up()


def _flush_output() -> None:
    """Home may kill this process as soon as it has the result."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # missing, broken or closed
            stream.flush()
