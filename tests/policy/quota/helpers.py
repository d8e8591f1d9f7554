"""Clients that make requests, and providers that have limits."""

import math

import attrs
import trio

from nursery_guard import open_session
from nursery_guard._policy.quota.quota_request import QueuedRequest


@attrs.define
class Traffic:
    """Makes requests through a quota, and keeps what a provider would see of them."""

    quota: object
    began: list = attrs.Factory(list)
    """The label and the time of each request."""
    in_flight: int = 0
    peak: int = 0

    @property
    def times(self):
        return [round(time, 6) for _, time in self.began]

    @property
    def labels(self):
        return [label for label, _ in self.began]

    async def ask(self, session, model="acme/big", *, label=None, seconds=0, charge=None, **guess):
        if self.quota is None:
            request = QueuedRequest(session, model).attempt()
        else:
            request = self.quota.request(session, model, **guess)
        async with request:
            self.began.append((label or model, trio.current_time()))
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            try:
                await trio.sleep(seconds)
            finally:
                self.in_flight -= 1
            session.charge(**charge or {})

    async def ask_in_order(self, session, requests):
        """Make them all at once, joining the line in the order given."""
        async with trio.open_nursery() as nursery:
            for options in requests:
                nursery.start_soon(lambda options=options: self.ask(session, **options))
                for _ in range(4):
                    await trio.lowlevel.checkpoint()


@attrs.define
class Meter:
    """A provider's token bucket of requests, which nobody has told the client of."""

    per_minute: float
    burst: float
    retry_after: bool = False
    refused: int = 0
    accepted: list = attrs.Factory(list)
    _level: float = math.inf
    _at: float = 0

    def admit(self):
        """Returns None, or else the Retry-After of a 429, which is 0 for no header."""
        now, per_second = trio.current_time(), self.per_minute / 60
        self._level = min(self.burst, self._level + (now - self._at) * per_second)
        self._at = now
        if self._level >= 1:
            self._level -= 1
            self.accepted.append(now)
            return None
        self.refused += 1
        return math.ceil((1 - self._level) / per_second) if self.retry_after else 0


async def ask_until_answered(session, meter, model="acme/big", quota=None, seconds=1):
    """What a model loop does. Returns whether there was an answer."""
    place = QueuedRequest(session, model, [quota._gate] if quota else [])
    while True:
        async with place.attempt():
            await trio.sleep(0.02)
            retry_after = meter.admit()
            if retry_after is None:
                await trio.sleep(seconds)
                return True
            if not place.rate_limited(retry_after or None):
                return False


async def in_trees(count, fn, **options):
    """Run `fn(root)` in that many trees at once, and return the results."""
    results = []

    async def tree():
        async with open_session(**options) as root:
            results.append(await fn(root))

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(tree)
    return results


def assert_idle(quota):
    statistics = quota.statistics()
    assert (statistics.in_use, statistics.queued, statistics.held) == (0, 0, 0)


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110 (it is another process, or a store, that acts)
            await trio.sleep(0.01)
