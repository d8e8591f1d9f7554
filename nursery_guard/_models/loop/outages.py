"""What a tree knows of which models are down, for the loops that have a fallback to go to.

While a model fails, one request retries it and the others wait for the outcome. If it stays down,
it is left alone for a while. Then one request at a time probes it.
"""

import collections

import attrs
import trio

from nursery_guard import Session, SessionLocal
from nursery_guard._models.loop.routes import Route

PROBE_AFTER = 60
"""Seconds."""


@attrs.define
class Health:
    why_down: str | None = None
    """The error with which the model last failed for good, unless it has answered since."""
    _next_probe: float = 0
    _retrier: object = None
    _outcome: trio.Event = attrs.Factory(trio.Event)

    def mark_up(self) -> None:
        self.why_down = None
        self.stop_retrying(self._retrier)

    def mark_down(self, why: str) -> None:
        self.why_down = why
        self._next_probe = trio.current_time() + PROBE_AFTER
        self.stop_retrying(self._retrier)

    def claim_probe(self) -> bool:
        """Whether a probe is due. If so, it is the caller's to make."""
        now = trio.current_time()
        if now < self._next_probe:
            return False
        self._next_probe = now + PROBE_AFTER
        return True

    async def take_turn_to_retry(self, request: object, session: Session) -> None:
        """Return at once if the request is the one that retries. Else wait for that one's end."""
        if self._retrier is None:
            self._retrier = request
        if self._retrier is not request:
            outcome = self._outcome
            async with session.waiting():
                await outcome.wait()

    def stop_retrying(self, request: object) -> None:
        if request is not None and self._retrier is request:
            self._retrier = None
            self._outcome.set()
            self._outcome = trio.Event()


_healths = SessionLocal[dict[object, Health]](
    "models that are down", factory=lambda root: collections.defaultdict(Health)
)


def health_of(route: Route, session: Session) -> Health:
    return _healths.get(session.root)[route.url, route.model]
