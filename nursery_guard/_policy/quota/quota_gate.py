"""A quota's gate: this process's side of the rules, as messages to send and answers to take in."""

import math
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import cast

import attrs
import trio

from nursery_guard import BudgetExhaustedError, Session
from nursery_guard._policy.quota import rules
from nursery_guard._policy.quota.gate import Gate, LeaseTicket, paced_as
from nursery_guard._policy.quota.rate import Rate
from nursery_guard._policy.quota.rules import (
    PER_USD,
    Known,
    LeaseRequest,
    ProcessReport,
    QuotaState,
    Settings,
    Verdict,
)
from nursery_guard._policy.quota.statistics import QuotaStatistics, RateStatistics
from nursery_guard._util.models import provider_of
from nursery_guard._util.threads import check_thread

MOST = 10**15
"""In dollars or in tokens. An absurd amount is cut to this, to keep the rules' sums finite."""


def billionths(usd: float) -> int:
    return round(float(min(usd, MOST)) * PER_USD)


@attrs.define
class _Bill:
    """The dollars of one lease, in billionths."""

    held: int
    booked: int = 0


@attrs.frozen
class Exchange:
    """A message, and the ticket behind each of its wishes."""

    message: ProcessReport
    tickets: list[LeaseTicket]


@attrs.frozen(kw_only=True)
class CapRoom:
    """What a request may spend under one quota's cap. It can be sent to another process."""

    left: int
    """In billionths of a dollar."""
    quota: str
    spent: float
    cap: float

    def fits(self, usd: float) -> bool:
        return billionths(usd) <= self.left

    def refusal(self, session: Session, wanted: float | None = None) -> BudgetExhaustedError:
        return BudgetExhaustedError(
            spawner_id=session.id,
            unit="usd",
            used=self.spent,
            limit=self.cap,
            wanted=wanted,
            quota=self.quota,
        )


class QuotaGate(Gate):
    """A subclass takes the messages to wherever the state is kept."""

    def __init__(self, name: str, rates: Mapping[str, Rate], usd: float | None) -> None:
        super().__init__()
        self.name = name
        self.rates = dict(rates)
        self.usd = usd
        self.settings: Settings = {"rates": {key: _limits(rate) for key, rate in rates.items()}}
        if usd is not None:
            self.settings["cap"] = billionths(usd)
        self.state: QuotaState | None = None
        """As of the last answer."""
        self.closed = False
        self.thread = threading.get_ident()
        self._process = secrets.token_hex(6)
        self._label = f"{socket.gethostname()}:{os.getpid()}"
        self._messages = 0
        self._known: Known | None = None
        self._bills: dict[LeaseTicket, _Bill] = {}
        self._spent = 0
        self._held_usd = 0
        self._extra_tokens: Counter[str] = Counter()

    @property
    def unreported(self) -> int:
        """The spending that no answer has confirmed yet."""
        return self._spent - (0 if self._known is None else self._known["spent"])

    @property
    def spent(self) -> float:
        """The dollars that all its users are known to have spent."""
        return self._total() / PER_USD

    def line_for(self, model: str) -> str:
        if model not in self.rates and provider_of(model) in self.rates:
            return provider_of(model)
        return model

    def rate_for(self, model: str) -> tuple[str, Rate] | None:
        line = self.line_for(model)
        return (line, self.rates[line]) if line in self.rates else None

    def room_of(self, ticket: LeaseTicket) -> CapRoom:
        """A lease that did not fit under the cap was granted only because no other was held."""
        return self._room(self._bills[ticket].held)

    def _room(self, held: int) -> CapRoom:
        cap = self.settings["cap"]
        left = min(held, cap - self._total())
        return CapRoom(left=left, quota=self.name, spent=self.spent, cap=cap / PER_USD)

    def check_usable(self) -> None:
        check_thread(self.thread, "A quota")
        if self.closed:
            raise self._closed_error()

    def close(self) -> None:
        self.closed = True
        self.serve()

    def compose(
        self, tickets: list[LeaseTicket], lease: float, pauses: dict[str, float]
    ) -> Exchange:
        self._messages += 1
        message: ProcessReport = {
            "process": self._process,
            "settings": self.settings,
            "lease": lease,
            "standing": {
                "label": self._label,
                "number": self._messages,
                "held": dict(self.held_by_line),
                "queued": {name: len(line) for name, line in self.lines.items()},
                "held_usd": self._held_usd,
                "spent": self._spent,
                "extra_tokens": dict(self._extra_tokens),
            },
            "wishes": [_lease_request(ticket) for ticket in tickets],
            "pauses": pauses,
        }
        if self._known is not None:
            message["known"] = self._known
        return Exchange(message, tickets)

    def take_in(
        self, exchange: Exchange, state: QuotaState, verdict: Verdict, freed_by: str | None
    ) -> None:
        """Act on the answer to a message."""
        now, message = trio.current_time(), exchange.message
        self.state = state
        self._known = {
            "origin": state["origin"],
            "spent": message["standing"]["spent"],
            "total": max(state["spent"], state["least_spent"]),
        }
        for ticket, wish in zip(exchange.tickets, message["wishes"], strict=True):
            if wish["id"] not in verdict["granted"]:
                continue
            if ticket.queued and ticket.pace.paused_until <= now:
                ticket.tokens = wish["tokens"]
                self._bills[ticket] = _Bill(held=wish["usd"])
                self._held_usd += wish["usd"]
                self.grant(ticket, now, freed_by)
            else:  # it was cancelled or paused while the message travelled
                self._correct(ticket.line, -wish["tokens"])

    def add_spending(self, usd: float) -> None:
        """Count money that was spent outside any lease, and so cannot wait or be refused."""
        self._spent += billionths(usd)
        self.serve()

    def book_open_charges(self) -> None:
        """Count what has been charged in requests that are still in flight."""
        for ticket in self._bills:
            self._book(ticket)

    def statistics(self) -> QuotaStatistics:
        self.book_open_charges()
        held, held_usd = self.held_by_line.copy(), self._held_usd
        queued = Counter({name: len(line) for name, line in self.lines.items()})
        processes = {} if self.state is None else rules.live_processes(self.state)
        for name, process in processes.items():
            if name != self._process:
                held.update(process["standing"]["held"])
                queued.update(process["standing"]["queued"])
                held_usd += process["standing"]["held_usd"]
        rates = {
            key: RateStatistics(
                rate=rate,
                in_use=held[key],
                queued=queued[key],
                holders=tuple(ticket.session.id for ticket in self.held if ticket.line == key),
                waiters=tuple(ticket.session.id for ticket in self.lines.get(key, ())),
            )
            for key, rate in self.rates.items()
        }
        return QuotaStatistics(
            usd=self.usd,
            spent=self.spent,
            held=held_usd / PER_USD,
            in_use=held.total(),
            queued=queued.total(),
            paused=frozenset() if self.closed else self._paused(),
            rates=MappingProxyType(rates),
        )

    def _paused(self) -> frozenset[str]:
        now = trio.current_time()
        return frozenset(name for name, pace in self.paces.items() if pace.paused_until > now)

    def _total(self) -> int:
        return self.unreported + (0 if self._known is None else self._known["total"])

    def _turn_away_if_over(self) -> None:
        if self.closed:
            self.turn_away(lambda ticket: self._closed_error())
        elif self._total() >= self.settings.get("cap", math.inf):
            self.turn_away(lambda ticket: self._room(0).refusal(ticket.session))

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"the quota {self.name!r} is closed: use it inside open_quota()")

    def _settle(self, ticket: LeaseTicket) -> None:
        self._book(ticket)
        self._held_usd -= self._bills.pop(ticket).held
        rate = self.rates.get(ticket.line)
        tokens = ticket.estimate.metered(ticket.charged(), rate is not None and rate.refund)
        self._correct(ticket.line, tokens - ticket.tokens)
        ticket.tokens = tokens

    def _book(self, ticket: LeaseTicket) -> None:
        bill = self._bills[ticket]
        new = billionths(ticket.charged().usd) - bill.booked
        drawn = min(new, bill.held)
        bill.booked += new
        bill.held -= drawn
        self._spent += new
        self._held_usd -= drawn

    def _correct(self, line: str, tokens: int) -> None:
        if line in self.rates and self.rates[line].tokens_per_minute is not None:
            self._extra_tokens[line] += min(tokens, MOST)


class LocalGate(QuotaGate):
    """Keeps the state itself, so it needs no task and its leases never expire."""

    def close(self) -> None:
        super().close()
        self._closed_at = trio.current_time(), time.monotonic()

    def reopen(self) -> None:
        """Go on from where it was closed, which may have been on another trio run's clock."""
        closed_at, real_time = self._closed_at
        now = trio.current_time()
        shift = now - (closed_at + time.monotonic() - real_time)
        if self._run is not trio.lowlevel.current_trio_token():
            pauses = {provider: pace.paused_until + shift for provider, pace in self.paces.items()}
            self.join_this_run()
            for provider, until in pauses.items():
                if until > now:
                    self.pace_of(provider).pause(until)
            if self.state is not None:
                self.state["wall"] += shift
        self.closed, self.thread = False, threading.get_ident()

    def _admit(self, now: float, freed_by: str | None) -> float:
        self._turn_away_if_over()
        while True:
            exchange = self.compose(self.offers(now), lease=math.inf, pauses={})
            state, verdict = rules.step(self.state, exchange.message, now)
            self.take_in(exchange, state, verdict, freed_by)
            if not (verdict["granted"] and self.lines):
                return now + verdict.get("wait", math.inf)


def _limits(rate: Rate) -> rules.RateLimits:
    return cast(rules.RateLimits, attrs.asdict(rate, filter=lambda field, value: value is not None))


def _lease_request(ticket: LeaseTicket) -> LeaseRequest:
    return {
        "id": str(ticket.order),
        "line": ticket.line,
        "provider": paced_as(ticket.model),
        "tokens": min(ticket.estimate.to_meter(), MOST),
        "usd": billionths(ticket.estimate.to_hold().usd),
    }
