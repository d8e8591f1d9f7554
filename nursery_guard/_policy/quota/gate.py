"""The lines in which requests wait for a lease, and the leases that they hold.

Invariants, between calls:

- A ticket is in one line, or is held, or is done. A line exists only while it has a ticket.
- All the tickets of a line have one provider, and they are served in order.
- A gate has no task. If the passing of time could let a ticket go, one waiter's alarm is set for
  then, and that waiter serves the lines for everybody.
- Nothing that a holder does here waits. So every lease comes back, and no wait is for ever.
"""

import abc
import bisect
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter

import attrs
import trio

from nursery_guard import Session, Usage
from nursery_guard._policy.quota.estimates import Costs, Estimate
from nursery_guard._policy.quota.learned import LearnedLimits, Sending
from nursery_guard._policy.quota.pace import Pace
from nursery_guard._policy.quota.rate import Rate
from nursery_guard._util.models import provider_of

by_order = attrgetter("order")


def paced_as(model: str) -> str:
    """The model's provider. A model that is named by a path has none, and stands for itself."""
    return provider_of(model) or model


@attrs.define(eq=False)
class LeaseTicket:
    """One attempt at a request, at one gate."""

    session: Session
    model: str
    line: str
    order: int
    pace: Pace
    learned: LearnedLimits
    estimate: Estimate
    charged: Callable[[], Usage]
    queued: bool = False
    error: Exception | None = None
    """Why it was turned away, if it was."""
    tokens: int = 0
    """What it counts against its rate."""
    taken_from: str | None = None
    alarm: trio.CancelScope | None = None
    """Around its task's sleep."""
    sending: Sending | None = None

    @property
    def opens_at(self) -> float:
        """When its provider is ready for it."""
        return max(self.pace.opens_at, self.learned.ready_at(self.estimate))


class Gate(abc.ABC):
    """Keeps the order and the pace. A subclass says whether there is room."""

    def __init__(self) -> None:
        self.lines: dict[str, list[LeaseTicket]] = {}
        self.held: dict[LeaseTicket, None] = {}
        self.held_by_line: Counter[str] = Counter()
        self.paces: dict[str, Pace] = {}
        self.learned: defaultdict[str, LearnedLimits] = defaultdict(LearnedLimits)
        self.costs: defaultdict[str, Costs] = defaultdict(Costs)
        self._timekeeper: LeaseTicket | None = None
        self._wake_at = math.inf
        self._run: trio.lowlevel.TrioToken | None = None

    @abc.abstractmethod
    def line_for(self, model: str) -> str:
        """The name of the line in which the model's requests wait."""

    @abc.abstractmethod
    def rate_for(self, model: str) -> tuple[str, Rate] | None:
        """The limits that apply to the model, and their name."""

    @abc.abstractmethod
    def _admit(self, now: float, freed_by: str | None) -> float:
        """Grant whatever may go. Return when time alone will make more room, or infinity."""

    def _settle(self, ticket: LeaseTicket) -> None:  # noqa: B027 (only a quota has books to keep)
        """A lease has ended."""

    def pace_of(self, provider: str) -> Pace:
        if provider not in self.paces:
            # Trio's real clock has a random offset, and a virtual one has none. So the jitter
            # differs between processes, and is the same in each replay of a test.
            seed = f"{provider!a} {trio.current_time()}"
            self.paces[provider] = Pace(random.Random(seed))
        return self.paces[provider]

    def pause(self, provider: str, seconds: float) -> None:
        self.pace_of(provider).pause(trio.current_time() + seconds)
        self.serve()

    def paused_until(self, provider: str) -> float:
        return self.pace_of(provider).paused_until

    def join_this_run(self) -> None:
        """Each trio run has a clock of its own, on which an earlier run's times mean nothing."""
        if self._run is not trio.lowlevel.current_trio_token():
            self._run = trio.lowlevel.current_trio_token()
            self.paces.clear()
            self.learned.clear()

    def join(self, ticket: LeaseTicket) -> None:
        """Get in line, and take a lease now if there is one. `leave` must follow."""
        ticket.queued = True
        bisect.insort(self.lines.setdefault(ticket.line, []), ticket, key=by_order)
        self.serve()

    async def wait(self, ticket: LeaseTicket) -> None:
        """Return once the ticket is held, or has been turned away."""
        while ticket.queued:
            deadline = self._wake_at if ticket is self._timekeeper else math.inf
            with trio.CancelScope(deadline=deadline) as ticket.alarm:
                await trio.sleep_forever()
            ticket.alarm = None
            if ticket.queued:
                self.serve()

    def leave(self, ticket: LeaseTicket, answered: bool) -> None:
        """Give back the lease, or the place in line."""
        if ticket.queued:
            self._dequeue(ticket)
            self.serve()
        elif ticket in self.held:
            del self.held[ticket]
            self.held_by_line[ticket.line] -= 1
            if not self.held_by_line[ticket.line]:
                del self.held_by_line[ticket.line]
            ticket.pace.finish(ticket, answered)
            self._settle(ticket)
            self.serve(freed_by=ticket.session.id)

    def serve(self, freed_by: str | None = None) -> None:
        now = trio.current_time()
        self._set_alarm(now, self._admit(now, freed_by))

    def offers(self, now: float, depth: int = 1) -> list[LeaseTicket]:
        """The first `depth` tickets of each line that its provider is ready for, oldest first."""
        tickets: list[LeaseTicket] = []
        for line in self.lines.values():
            first = line[0]
            if first.opens_at <= now:
                tickets += line[: 1 if first.pace.is_paced or first.learned.is_known else depth]
        return sorted(tickets, key=by_order)

    def grant(self, ticket: LeaseTicket, now: float, freed_by: str | None) -> None:
        self._dequeue(ticket)
        self.held[ticket] = None
        self.held_by_line[ticket.line] += 1
        ticket.taken_from = freed_by
        ticket.pace.send(ticket, now)
        ticket.sending = ticket.learned.send(ticket.estimate, now)

    def turn_away(self, make_error: Callable[[LeaseTicket], Exception]) -> None:
        """Fail every waiter."""
        for line in list(self.lines.values()):
            for ticket in line.copy():
                ticket.error = make_error(ticket)
                self._dequeue(ticket)

    def _dequeue(self, ticket: LeaseTicket) -> None:
        line = self.lines[ticket.line]
        del line[bisect.bisect_left(line, ticket.order, key=by_order)]
        if not line:
            del self.lines[ticket.line]
        ticket.queued = False
        if ticket is self._timekeeper:
            self._timekeeper = None
        if ticket.alarm is not None:
            ticket.alarm.cancel()

    def _set_alarm(self, now: float, room_at: float) -> None:
        if not self.lines:
            return
        openings = (line[0].opens_at for line in self.lines.values())
        self._wake_at = min([room_at, *(time for time in openings if time > now)])
        if self._timekeeper is None:
            self._timekeeper = next(iter(self.lines.values()))[0]
        if self._timekeeper.alarm is not None:
            self._timekeeper.alarm.deadline = self._wake_at
