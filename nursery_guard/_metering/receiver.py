"""Receiving the body of one response: metering it, passing it on, and keeping it within limits."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress

import attrs
import httpx2
import trio

from nursery_guard import Session
from nursery_guard._metering.frames import FrameSplitter, data_of
from nursery_guard._metering.metered_request import Attempt
from nursery_guard._metering.replies import Headers, Reply
from nursery_guard._util.interrupts import protected

MOST_BYTES = 64 * 2**20
"""In one reply, after decompression."""
MOST_ERROR_BYTES = 64 * 2**10
MOST_CHARACTERS = 2_000_000
"""Of a model's output in one stream. No model may write as much."""

# In seconds.
LONGEST_SILENCE = 600
"""With no output, whatever else the server sends to keep the connection open."""
LAST_EVENTS = 5
"""How long the usage may take to follow the model's last word."""
_BEAT = 0.1

_parse = json.JSONDecoder().raw_decode
"""For an event, this takes half the time of `json.loads`."""


class Overrun(Exception):
    """A server went past one of the limits above."""


@protected
@attrs.define
class Receiver:
    """Withholds the end of the reply, which the caller gets once it has been charged and stored."""

    session: Session
    reply: Reply
    attempt: Attempt
    patience: float
    silence: trio.CancelScope = attrs.Factory(trio.CancelScope)
    """Around the attempt. The model's output puts its deadline off."""
    withheld_head: tuple[int, Headers] | None = None
    _withheld: list[bytes] = attrs.Factory(list)
    _passed_on: list[bytes] = attrs.Factory(list)
    """Kept only for a journal."""

    @property
    def content(self) -> bytes:
        return b"".join([*self._passed_on, *self._withheld])

    def release(self) -> None:
        if self.withheld_head is not None:
            self.reply.begin(*self.withheld_head)
        self.reply.add(b"".join(self._withheld))

    def take_stored(self, content: bytes, is_stream: bool) -> None:
        kind = b"text/event-stream" if is_stream else b"application/json"
        self.withheld_head, self._withheld = (200, [(b"content-type", kind)]), [content]

    async def take_error(self, pieces: AsyncIterator[bytes]) -> bytes:
        body = await error_body(pieces)
        self._withheld.append(body)
        return body

    async def take_whole(self, pieces: AsyncIterator[bytes], streams: bool) -> None:
        """One JSON value. Gemini can stream a list in this way, an item at a time."""
        body, reading = bytearray(), self.attempt.reading
        async for piece in pieces:
            body += piece
            _check_size(len(body))
            if streams and self._withheld:
                self._pass_on(self._withheld.pop())
            if streams:  # until the list can be parsed, all of it counts as output
                reading.characters = len(body)
            self._withheld.append(piece)
        with suppress(ValueError, RecursionError):
            whole, reading.characters = json.loads(body), 0
            for event in whole if isinstance(whole, list) else [whole]:
                reading.add(event)

    async def take_events(
        self, pieces: AsyncIterator[bytes], *, hides_usage: bool, is_single: bool
    ) -> None:
        """`is_single` says that one choice was asked for, so that its end is the reply's."""
        reading, reply, splitter = self.attempt.reading, self.reply, FrameSplitter()
        size, last_beat = 0, trio.current_time()

        def take(frame: bytes) -> None:
            data = data_of(frame).decode(errors="replace").strip()
            try:
                event, _ = _parse(data)
            except (ValueError, RecursionError):
                event = None
            else:
                reading.add(event)
            is_over = reading.ending is not None and (is_single or data == "[DONE]")
            if is_over and not reply.is_complete:
                reply.is_complete, self.silence.relative_deadline = True, LAST_EVENTS
            if not (hides_usage and _is_only_usage(event)):
                (self._withheld.append if reply.is_complete else self._pass_on)(frame)

        async for piece in pieces:
            size += len(piece)
            _check_size(size)
            written = reading.characters
            for frame in splitter.feed(piece):
                take(frame)
            if reading.characters > MOST_CHARACTERS:
                raise Overrun(f"it ran past {MOST_CHARACTERS:,} characters")
            now = trio.current_time()
            if reading.characters > written and not reply.is_complete and now > last_beat + _BEAT:
                last_beat, self.silence.relative_deadline = now, self.patience
                self.session.heartbeat()
        take(splitter.rest())

    def _pass_on(self, piece: bytes) -> None:
        self.reply.add(piece)
        if self.attempt.is_recorded:
            self._passed_on.append(piece)


async def error_body(pieces: AsyncIterator[bytes]) -> bytes:
    """As much as comes in good time, up to a limit. The status alone will do."""
    body = b""
    with trio.move_on_after(LAST_EVENTS), suppress(httpx2.RequestError):
        async for piece in pieces:
            body += piece[: MOST_ERROR_BYTES - len(body)]
            if len(body) == MOST_ERROR_BYTES:
                break
    return body


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise Overrun(f"it ran past {MOST_BYTES:,} bytes")


def _is_only_usage(event: object) -> bool:
    return isinstance(event, dict) and bool(event.get("usage")) and not event.get("choices")
