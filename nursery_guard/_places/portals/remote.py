"""Home's runner for a far end in another process, whatever carries its bytes.

    far end:  PING (it is alive)          READY   calls and pings ...   LEAVE (the outcome)
    home:                         START           replies and pings ...

Invariants:

- None of the user's code runs before START, so until then a cancel just kills the far end.
- The remote run hears of the end only once the transport has closed, and so the far end is gone.
"""

import abc
import contextlib
import contextvars
import functools
import math
from typing import Any, Protocol

import trio

from nursery_guard._places.crossing.outcomes import CANCELLED, Outcome
from nursery_guard._places.crossing.remote_run import RemoteRun
from nursery_guard._places.crossing.wire_messages import BODY, Kind, Message
from nursery_guard._places.portals.home_calls import (
    Arguments,
    Function,
    Identity,
    Place,
    SessionServer,
)
from nursery_guard._places.portals.pickling import decode, encode
from nursery_guard._places.portals.portal_errors import PlacementError, SubagentLostError
from nursery_guard._places.portals.references import Originals
from nursery_guard._util.blocking import ClockHold
from nursery_guard._util.checks import check_seconds
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger
from nursery_guard._util.text import describe

LAST_WORDS = 1.0
"""Seconds for which to go on reading after a kill, for charges that were already on their way."""


def ping_interval(max_silence: float) -> float:
    return min(1.0, max_silence / 4)


class Gone(Exception):
    """The far end can no longer be reached. The text says why, as in "it exited with status 3"."""


class Transport(Protocol):
    """One process or actor, and an ordered stream of frames each way."""

    async def open(self) -> None: ...

    async def send(self, frames: list[bytes]) -> None:
        """Raises `Gone`."""

    async def receive(self) -> list[bytes]:
        """Wait for a sign of life, and return the frames that are whole. Raises `Gone`."""

    async def kill(self) -> None: ...

    async def close(self, patience: float) -> None:
        """Give the far end this many seconds to exit, then kill it, and wait until it is gone."""


class RemotePlace(Place):
    shares_memory = False
    placement_advice = ""

    def __init__(self, max_silence: float, placement_timeout: float) -> None:
        _check_patience("max_silence", max_silence)
        _check_patience("placement_timeout", placement_timeout)
        self.max_silence = max_silence
        self.placement_timeout = placement_timeout

    @abc.abstractmethod
    def transport(self) -> Transport: ...

    async def run(self, server: SessionServer, fn: Function, args: Arguments) -> Any:
        job = Message(Kind.START, BODY, functools.partial(_job, server.identity, fn, args))
        runner = _RemoteRunner(self, server, job)
        with ClockHold():
            outcome = await RemoteRun(runner, server).run()
        if outcome.cancelled:
            raise runner.lost("its function raised a cancel, though nobody had cancelled it")
        return outcome.unwrap()


def _check_patience(name: str, seconds: float) -> None:
    check_seconds(name, seconds)
    if seconds == 0:
        raise ValueError(f"{name} must be more than 0 seconds")


def _job(identity: Identity, fn: Function, args: Arguments) -> tuple[Identity, Function, Arguments]:
    """The far end calls its job, so that one which failed to load can raise the reason."""
    return identity, fn, args


@protected
class _RemoteRunner:
    def __init__(self, place: RemotePlace, server: SessionServer, job: Message) -> None:
        self._place = place
        self._server = server
        self._originals = Originals()
        self._job = encode(job, self._originals)
        self._transport = place.transport()
        self._who = f"Subagent {server.identity.name!r} ({server.identity.id})"
        self._outbox, self._unsent = trio.open_memory_channel[bytes](math.inf)
        self._talking = trio.CancelScope()
        self._placing = contextlib.ExitStack()
        self._alive = False
        self._ready = False
        self._silence = 0.0
        self._overdue = trio.Event()
        self._outcome: Outcome | None = None
        self._left_cleanly = False

    def lost(self, why: str) -> SubagentLostError:
        return SubagentLostError(f"{self._who} was lost: {why}.")

    # As a `Runner`

    def start(self, remote_run: RemoteRun) -> None:
        self._server.send = self._send
        # Outside the session's context, so that `SlowToStop` does not blame the runner's tasks.
        contextvars.Context().run(
            remote_run.start_soon, functools.partial(self._attend, remote_run)
        )

    def cancel(self) -> None:
        if self._alive:
            self._send(Message(Kind.STOP, BODY))
        else:
            self._end(CANCELLED)

    def escalate(self) -> None:
        self._overdue.set()

    # The conversation

    def _send(self, message: Message) -> None:
        if self._outcome is None:
            self._outbox.send_nowait(encode(message, self._originals))

    def _end(self, outcome: Outcome) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._talking.cancel()

    async def _attend(self, remote_run: RemoteRun) -> None:
        with trio.CancelScope(shield=True):
            try:
                with self._placing:
                    self._placing.enter_context(self._server.session.throttled("placement"))
                    await self._transport.open()
                    await self._talk()
            except Exception as error:
                self._end(Outcome(error=error))
            try:
                await self._transport.close(self._server.grace if self._left_cleanly else 0)
            except Exception:  # such as having no thread left to wait in
                logger.exception("%s could not be waited for", self._who)
        assert self._outcome is not None
        remote_run.far_ended(self._outcome)

    async def _talk(self) -> None:
        with self._talking:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                nursery.start_soon(self._watch)
                nursery.start_soon(self._kill_when_overdue)
                await self._read()

    async def _write(self) -> None:
        async for first in self._unsent:
            frames = [first]
            while self._unsent.statistics().current_buffer_used:
                frames.append(self._unsent.receive_nowait())
            with contextlib.suppress(Gone):  # the reader finds out why, after the last frame
                await self._transport.send(frames)

    async def _read(self) -> None:
        try:
            while self._outcome is None:
                frames = await self._transport.receive()
                self._silence = 0
                for frame in frames:
                    self._take(decode(frame).open(self._originals))
        except Gone as why:
            self._end(CANCELLED if self._overdue.is_set() else Outcome(error=self.lost(str(why))))

    def _take(self, message: Message) -> None:
        if message.kind is Kind.PING:
            self._answer_ping()
        elif message.kind is Kind.READY:
            self._ready = True
            self._placing.close()
        elif message.kind is Kind.FAREWELL:
            why = f"it gave up after home had been silent for {self._place.max_silence:g} s"
            self._end(Outcome(error=self.lost(why)))
        elif message.kind is Kind.LEAVE and message.number == BODY:
            self._take_outcome(message.payload)
        else:
            self._server.receive(message)

    def _answer_ping(self) -> None:
        if self._alive:
            self._send(Message(Kind.PING, BODY))
        else:
            self._alive = True
            self._outbox.send_nowait(self._job)
            del self._job  # it may be large

    def _take_outcome(self, outcome: Outcome) -> None:
        self._left_cleanly = True
        if outcome.error is not None and not isinstance(outcome.error, Exception):
            # A `sys.exit()` there ends that process, and must not end this one.
            lost = self.lost(f"it raised {describe(outcome.error)}")
            lost.__cause__ = outcome.error
            outcome = Outcome(error=lost)
        self._end(outcome)

    async def _watch(self) -> None:
        """Time is counted in steps, so that a pause of home is not held against the far end."""
        place = self._place
        interval = ping_interval(min(place.max_silence, place.placement_timeout))
        waited = 0.0
        while True:
            await trio.sleep(interval)
            waited += interval
            self._silence += interval
            if self._alive and self._silence >= place.max_silence:
                self._end(Outcome(error=self.lost(f"it was silent for {place.max_silence:g} s")))
            elif not self._ready and waited >= place.placement_timeout:
                self._end(Outcome(error=self._not_placed()))

    def _not_placed(self) -> PlacementError:
        place = self._place
        advice = " Loading its function took too long." if self._alive else place.placement_advice
        return PlacementError(
            f"{self._who} did not start within {place.placement_timeout:g} s.{advice}"
        )

    async def _kill_when_overdue(self) -> None:
        await self._overdue.wait()
        logger.warning("%s did not stop within %g s, and is killed", self._who, self._server.grace)
        await self._transport.kill()
        await trio.sleep(LAST_WORDS)
        self._end(CANCELLED)
