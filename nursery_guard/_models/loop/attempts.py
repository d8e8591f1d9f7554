"""One attempt at a request, once the meter has let it go: its chunks, its silence and its end."""

import json
import math
import re

import attrs
import trio

from nursery_guard import BudgetExhaustedError
from nursery_guard._metering import Attempt, Failure, FailureKind, Tokens, events_of
from nursery_guard._models.loop.body import CHARACTERS_PER_TOKEN, ChatRequest
from nursery_guard._models.loop.partial_output import PartialOutput
from nursery_guard._models.loop.routes import Receive, Route
from nursery_guard._models.loop.stream import OUT_OF_ROOM, TOO_LONG, Stream
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import describe

_ROOM_HAS_COME = Failure(FailureKind.BROKEN, "it was cut off while the budget was short")

_SMALLEST_WINDOW = 2048
"""A smaller count is more likely a placeholder, or only the part that was not cached."""
_AT_LEAST_A_TOKEN = re.compile(r"[A-Za-z0-9]{1,10}|[^\W\x00-\x7f]{1,4}")
"""Spaces and punctuation count for nothing, since a long run of them can be one token."""


@protected
@attrs.define(kw_only=True)
class ChatAttempt:
    metered: Attempt
    request: ChatRequest
    route: Route
    partial: PartialOutput
    first_patience: float
    """The seconds of silence that are allowed before the first content."""
    patience: float
    """The same, after it."""
    stream: Stream = attrs.field(init=False)
    _silence: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _chunks: list[object] = attrs.Factory(list)
    """Kept only for a journal."""

    # Set at the end
    tokens: Tokens | None = None
    """As the server reported them."""
    failure: Failure | None = None
    """Why there is no turn to take."""
    is_prompt_cut: bool = False
    """Whether the server has read only a part of the request."""
    shortfall: BudgetExhaustedError | None = None
    """Why the meter lowered the cap, if the reply was cut there."""

    def __attrs_post_init__(self) -> None:
        self.stream = Stream(may_quote_tag=any("think>" in text for text in self.request.texts()))

    async def send(self) -> None:
        """However this ends, the meter is told how, and what has come is kept as partial work."""
        stream, metered = self.stream, self.metered
        self._silence.relative_deadline = self.first_patience
        try:
            with self._silence:
                is_ours_to_replay = metered.stored is not None and self.route.asked is None
                send = _replay if is_ours_to_replay else self.route.send
                lost = await send(metered, self._receive)
                stream.fault = stream.fault or lost
        except Exception as error:  # from the user's own code
            metered.was_sent = metered.status is not None
            metered.error = self.partial.fit_to_show(describe(error))
            raise
        finally:
            if (stream.size or stream.failure is None) and not self.request.is_summary:
                self.partial.report(stream)

        if self._silence.cancelled_caught and stream.fault is None:
            seconds = self.patience if stream.size else self.first_patience
            stream.fault = Failure(FailureKind.SILENCE, f"it sent nothing for {seconds:g} s")
            metered.was_abandoned = True
        if metered.is_recorded:
            metered.content = json.dumps(self._chunks, default=repr).encode()
        self.tokens = metered.reading.tokens()
        self.failure = self._cut_prompt() or self._failure_of_reply()
        if self.failure is not None:
            metered.status = self.failure.status or metered.status
            metered.error = self.partial.fit_to_show(self.failure.why)

    def _receive(self, chunk: object) -> None:
        """Every chunk passes through here, from HTTP, a `transport` and pydantic-ai alike."""
        stream, before = self.stream, self.stream.size
        self.metered.reading.add(chunk)
        if self.metered.is_recorded:
            self._chunks.append(chunk)
        stream.add(chunk)
        if stream.fault is not None:
            self._silence.cancel()
            return
        self.metered.status = self.metered.status or 200
        if stream.size > before:  # an empty chunk shows only that a proxy is alive
            self._silence.relative_deadline = self.patience
            self.partial.progress(None if self.request.is_summary else stream)

    def _cut_prompt(self) -> Failure | None:
        tokens = self.tokens
        if not (self.request.may_be_cut and self.stream.counts_whole_input):
            return None
        if tokens is None or tokens.input < _SMALLEST_WINDOW or tokens.cached == tokens.input:
            return None
        why = _why_prompt_was_cut(self.request.texts(), tokens.input)
        self.is_prompt_cut = why is not None
        return None if why is None else Failure(FailureKind.OVERFLOW, why)

    def _failure_of_reply(self) -> Failure | None:
        """The turn policy deals with calls that were cut off, and with a cut for lack of money."""
        if self.stream.failure is not TOO_LONG:
            return self.stream.failure
        # Local servers give a full context window the same finish_reason as `max_tokens`.
        used = 0 if self.tokens is None else self.tokens.input + self.tokens.output
        if used >= (self.route.context or math.inf) - 1:
            return OUT_OF_ROOM
        if self.metered.is_lowered:
            self.shortfall = self.metered.shortfall()
            return None if self.shortfall else _ROOM_HAS_COME
        return None if self.stream.are_calls_cut else TOO_LONG


def _why_prompt_was_cut(texts: list[str], tokens_read: int) -> str | None:
    """Says so if the server read under half of the fewest tokens that those texts can make.

    Some servers, such as Ollama, cut a prompt to fit their window and say nothing.

    Args:
        texts: What any server must read. Leave out reasoning, which many drop.
        tokens_read: The server's count of the whole input, the cached part included.
    """
    by_length = sum(map(len, texts)) // CHARACTERS_PER_TOKEN
    if tokens_read >= by_length / 2:
        return None
    least = min(by_length, sum(len(_AT_LEAST_A_TOKEN.findall(text)) for text in texts))
    if tokens_read >= least / 2:
        return None
    return (
        f"the server cut the prompt: it read {tokens_read:,} tokens of at least {least:,}. "
        "Send less, or give the server a larger context window."
    )


async def _replay(attempt: Attempt, receive: Receive) -> Failure | None:
    assert attempt.stored is not None
    for chunk in events_of(attempt.stored.content, attempt.stored.is_stream):
        receive(chunk)
    return None
