"""How fast to send to a provider that has answered 429. No I/O and no clock.

Until its first pause, a provider is not paced. Each pause begins a round. The first request of a
round is a probe, and the others follow at jittered gaps, which shrink as they go.

- If the probe is refused, the pause was too short, and the next is twice as long.
- If a later request is refused, the pace was too fast. It is cut, and then grows slowly until it is
  well past where it failed.
- Once nobody has had to wait for the pace for a minute, it is dropped.
"""

import math
import random

import attrs

FIRST_DELAY = 0.5
LONGEST_BACKOFF = 32
LONGEST_DELAY = 120
"""The most that a provider's Retry-After is believed."""
ROUNDS = 8
"""After this many with nothing accepted, a request is given up. Their delays make a minute."""

# In requests a second.
FIRST_RATE = 4
LOWEST_RATE = 0.1
HIGHEST_RATE = 1_000

CALM = 60
"""Seconds."""


@attrs.define(eq=False)
class Pace:
    """One provider's pause and pace. A request is any hashable object."""

    jitter: random.Random
    paused_until: float = -math.inf
    round: int = 0
    _rate: float | None = None
    _failed_at: float = 0
    """The rate at which it was last cut."""
    _next_send: float = -math.inf
    _last_needed: float = -math.inf
    _sent: int = 0
    """In this round."""
    _backoff: float = 0
    _futile_rounds: int = 0
    """Those since the last success, that ended with no older request still in flight."""
    _in_flight: dict[object, int] = attrs.Factory(dict)
    """The round in which each was sent, oldest first."""

    @property
    def opens_at(self) -> float:
        """When the next request may go."""
        return max(self.paused_until, self._next_send)

    @property
    def is_paced(self) -> bool:
        return self._rate is not None

    def send(self, request: object, now: float) -> None:
        self._in_flight[request] = self.round
        self._sent += 1
        if self._rate is None:
            return
        if now < self.opens_at + 1 / self._rate:
            self._last_needed = now
        if self._sent > 1:
            self._rate += self._growth(self._rate)
        if now > self._last_needed + CALM or self._rate > HIGHEST_RATE:
            self._rate = None
        else:
            self._next_send = now + self.jitter.uniform(0.5, 1.5) / self._rate

    def finish(self, request: object, answered: bool) -> None:
        was_refused = self._in_flight.pop(request, None) is None
        if answered and not was_refused:
            self._futile_rounds = 0

    def pause(self, until: float) -> None:
        """Many requests of one round are refused together, and they count as one sign."""
        if self._rate is None:
            self._rate, self._failed_at = FIRST_RATE, 0
        elif self._sent > 1:
            cut = 0.5 if self._is_searching(self._rate) else 0.7
            self._rate, self._failed_at = max(self._rate * cut, LOWEST_RATE), self._rate
        if self._sent:
            self.round += 1
            self._sent = 0
        self.paused_until = max(self.paused_until, until)
        self._last_needed = self.paused_until

    def follow_pause(self, until: float) -> None:
        """Take up another process's pause, and do not resume at the same instant as it does."""
        self.pause(until)
        self._next_send = max(self._next_send, until + self.jitter.random() / FIRST_RATE)

    def refuse(
        self, request: object, first_round: int, retry_after: float | None, now: float
    ) -> float | None:
        """Pause after a 429, for a request that has stood in line since `first_round`.

        Returns the seconds of the pause, or None if the request should be given up. That pauses
        nothing, so the others who have waited as long each get their last attempt soon.
        """
        # An older request that is still in flight was accepted, and may be what fills the limit.
        is_oldest = next(iter(self._in_flight)) is request
        sent_in = self._in_flight.pop(request)
        if is_oldest and min(self._futile_rounds, self.round - first_round) + 1 >= ROUNDS:
            return None
        asked = None if retry_after is None else min(retry_after, LONGEST_DELAY)
        if sent_in == self.round:
            self._futile_rounds += is_oldest
            seconds = self._back_off(asked)
        elif asked:
            seconds = asked
        else:
            return 0  # an earlier 429 of its round has been acted on
        self.pause(now + seconds)
        return seconds

    def _back_off(self, asked: float | None) -> float:
        if self._sent == 1 and self._backoff:
            self._backoff = min(self._backoff * 2, LONGEST_BACKOFF)
            return max(asked or 0, self._backoff)
        self._backoff = FIRST_DELAY
        return FIRST_DELAY if asked is None else asked

    def _is_searching(self, rate: float) -> bool:
        return rate > 1.25 * self._failed_at

    def _growth(self, rate: float) -> float:
        """Added for each request, so that the rate doubles in 1 s while searching, else in 14 s."""
        if self._is_searching(rate):
            return min(0.7, rate / 4)
        return min(0.05, rate / 20)
