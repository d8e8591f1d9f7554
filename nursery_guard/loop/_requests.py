"""Getting one whole reply from a provider: pauses, retries, silence and charges."""

import itertools
import json
import logging
import math
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from nursery_guard import Capacity, Session
from nursery_guard._util.models import provider_of
from nursery_guard._util.text import one_line
from nursery_guard.config import Config
from nursery_guard.loop._errors import ProviderError
from nursery_guard.loop._failures import Failure
from nursery_guard.loop._partial_work import Work
from nursery_guard.loop._stream import Stream

Transport = Callable[[dict[str, Any], Callable[[dict[str, Any]], None]], Awaitable[None]]

LONGEST_SILENCE = 600
CHARACTERS_PER_TOKEN = 4

logger = logging.getLogger("nursery_guard")

_stand_ins: weakref.WeakKeyDictionary[Session, Capacity] = weakref.WeakKeyDictionary()
"""By root: what holds the pauses of a tree that has no capacity."""


@attrs.frozen
class Asker:
    session: Session
    config: Config
    model: str
    name: str
    """The model's name at the server."""
    transport: Transport
    work: Work

    async def ask(self, **request: object) -> Stream:
        """Cancelling this charges for what has come, and keeps it as partial work."""
        body = {"model": self.name, "stream": True, "stream_options": {"include_usage": True}}
        for attempt in itertools.count(1):
            await self._sit_out_pause()
            stream = await self._attempt(body | request)
            if stream.failure is None:
                break
            await self._recover(stream.failure, attempt)
        self.work.settle()
        return stream

    async def _attempt(self, body: dict[str, Any]) -> Stream:
        stream, scope = Stream(), trio.move_on_after(self._patience(first=True))

        def receive(chunk: dict[str, Any]) -> None:
            before = stream.size
            stream.add(chunk)
            if stream.fault is not None:
                scope.cancel()
            elif stream.size > before:  # an empty chunk shows only that a proxy is alive
                scope.relative_deadline = self._patience(first=False)
                self.work.progress(stream)

        try:
            with scope:
                await self.transport(body, receive)
            if scope.cancelled_caught and stream.fault is None:
                seconds = self._patience(first=not stream.size)
                stream.fault = Failure(f"it sent nothing for {seconds:g} s", attempts=2)
        finally:
            if stream.size or stream.failure is None:
                self.work.report(stream)
            self._charge(body, stream)
        return stream

    def _patience(self, first: bool) -> float:
        seconds = (first and self.config.first_heartbeat) or self.config.stale_after
        if seconds is None or seconds == math.inf:
            return LONGEST_SILENCE
        # A subagent has a clock of its own with that setting, which is to ring first.
        return seconds if self.session.parent is None else seconds + 1

    def _charge(self, body: dict[str, Any], stream: Stream) -> None:
        if stream.usage is not None:
            read, written = stream.usage
        elif stream.size or stream.failure is None:
            sent = json.dumps([body["messages"], body.get("tools")], ensure_ascii=False)
            read, written = (math.ceil(n / CHARACTERS_PER_TOKEN) for n in (len(sent), stream.size))
        else:
            return
        price = self.config.prices.get(self.model)
        usd = 0 if price is None else (read * price.input + written * price.output) / 1e6
        self.session.charge(usd, read + written, model=self.model)

    async def _recover(self, failure: Failure, attempt: int) -> None:
        delay, why = (
            failure.delay(attempt),
            one_line(self.work.keys.hide_in_error(failure.why), 300),
        )
        if failure.rate_limited and (provider := provider_of(self.model)):
            self._pauses().pause(provider, delay)
        if attempt >= failure.attempts:
            tries = f" after {attempt} attempts" if attempt > 1 else ""
            raise ProviderError(f"{self.model} failed{tries}: {why}", failure.status)
        logger.info("%s will be asked again in %g s: %s", self.model, delay, why)
        async with self.session.waiting():
            await trio.sleep(delay)

    async def _sit_out_pause(self) -> None:
        # Only if there is one: any wait gives the permit away, and restarts the staleness clock.
        pauses = self._pauses()
        while provider_of(self.model) in pauses.statistics().paused:
            async with self.session.waiting():
                await pauses.unpaused(self.model)

    def _pauses(self) -> Capacity:
        return self.session.capacity or _stand_ins.setdefault(self.session.root, Capacity())
