"""The gate of a quota that lives in a store, and the one task that talks to that store.

No request ever does I/O. It changes the gate, and the task then sends the gate's whole state. So
one message is under way at a time, and leaving a request never waits.
"""

import math
import signal
import time
from collections.abc import Mapping

import trio

from nursery_guard._policy.quota import rules
from nursery_guard._policy.quota.backend import (
    PATIENCE,
    Apply,
    Backend,
    QuotaError,
    StoreLocked,
    StoreLost,
)
from nursery_guard._policy.quota.quota_gate import QuotaGate
from nursery_guard._policy.quota.rate import Rate
from nursery_guard._policy.quota.rules import PER_USD, QuotaState, Settings, Verdict
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger

WISHES_PER_LINE = 8
"""Enough for a distant store to keep a line moving, and few enough that processes take turns."""

# In seconds.
HEARTBEAT = 1
"""Well under the rules' `WISH_LIFE` and `REGROUP`, which both count on it."""
POLL = 0.02
"""While another process has what is wanted. It grows with their number, to spare the store."""
RETRY = 0.25
LAST_WORD = 10
"""How long closing waits for a lost store, if spending is yet to be reported."""
LONGEST_PAUSE = 24 * 3600
"""How far a pause may outlive the process that began it."""


class SharedGate(QuotaGate):
    def __init__(
        self, name: str, rates: Mapping[str, Rate], usd: float | None, store: Backend, lease: float
    ) -> None:
        super().__init__(name, rates, usd)
        self._store = store
        self._lease = lease
        self._changed = trio.Event()
        self._freed_by: str | None = None
        self._own_pauses: dict[str, float] = {}
        """Others' pauses are not sent back, since each trip would make them longer."""
        self._answers = 0
        self._is_lost = False
        self._locked_since = math.inf
        """By the real clock, since it is another process that is waited for."""
        self._closed_at = math.inf
        self._scope = trio.CancelScope(shield=True)
        self._contacted = trio.Event()
        self._failure: str | None = None
        """Why the first contact failed, if it did."""

    def pause(self, provider: str, seconds: float) -> None:
        until = trio.current_time() + seconds
        self._own_pauses[provider] = max(until, self._own_pauses.get(provider, until))
        super().pause(provider, seconds)

    def close(self) -> None:
        self._closed_at = trio.current_time()
        if not self._messages:  # the store has never heard of us, so it needs no last word
            self._scope.cancel()
        super().close()

    def _admit(self, now: float, freed_by: str | None) -> float:
        self._turn_away_if_over()
        self._freed_by = freed_by or self._freed_by
        self._changed.set()
        return math.inf

    async def first_contact(self) -> None:
        """Wait for `keep_in_touch` to reach the store, or raise why it could not."""
        await self._contacted.wait()
        if self._failure is not None:
            raise QuotaError(self._failure)

    @protected
    async def keep_in_touch(self) -> None:
        """Talk to the store until the gate is closed, whoever is cancelled meanwhile."""
        with self._scope:
            while True:
                try:
                    async with self._store.connect(self.name) as apply:
                        await self._talk(apply)
                    return
                except QuotaError as error:
                    if not self._recover_from(error):
                        return
                except BaseExceptionGroup as group:
                    if group.subgroup(KeyboardInterrupt) is None:
                        raise
                    # It struck a task of the store's client, which we cannot protect. From here,
                    # trio hands it to the main task, and this one lives to say the last word.
                    signal.raise_signal(signal.SIGINT)
                await trio.sleep(RETRY)

    async def _talk(self, apply: Apply) -> None:
        while not self.closed:
            self._changed = trio.Event()
            verdict = await self._exchange(apply, self._lease)
            self._contacted.set()
            if not self._changed.is_set():
                with trio.move_on_after(self._quiet_for(verdict)):
                    await self._changed.wait()
        await self._exchange(apply, lease=0)
        # Every later request would pay to read and write our record. It is needed only if a
        # message had no answer, since that message could still arrive and be counted twice.
        if self._answers == self._messages:
            await apply({**self.compose([], lease=0, pauses={}).message, "forget": True})

    async def _exchange(self, apply: Apply, lease: float) -> Verdict:
        now = trio.current_time()
        self.book_open_charges()
        pauses = {
            provider: min(until - now, LONGEST_PAUSE)
            for provider, until in self._own_pauses.items()
            if until > now
        }
        exchange = self.compose(self.offers(now, WISHES_PER_LINE), lease, pauses)
        freed_by, self._freed_by = self._freed_by, None

        state, verdict = await apply(exchange.message)

        self._answers += 1
        self._locked_since = math.inf
        if self._is_lost:
            self._is_lost = False
            logger.info("the quota store %s is back", self._store.label)
        self._follow_pauses(state)
        self.take_in(exchange, state, verdict, freed_by)
        if lease and state["settings"] != self.settings:
            raise QuotaError(self._disagreement(state))
        self._turn_away_if_over()
        self._set_alarm(now, room_at=math.inf)
        return verdict

    def _follow_pauses(self, state: QuotaState) -> None:
        now = trio.current_time()
        for provider, ends in state["pauses"].items():
            until, pace = now + ends - state["clock"], self.pace_of(provider)
            # Every answer repeats a pause, late by the time that it took to come.
            if until > pace.paused_until + RETRY or pace.paused_until < now - RETRY:
                pace.follow_pause(until)

    def _quiet_for(self, verdict: Verdict) -> float:
        """The seconds until the next message, if nothing changes here."""
        if verdict["granted"] and self.lines:
            return 0
        seconds = min(HEARTBEAT, self._lease / 3)
        processes = 1 if self.state is None else len(rules.live_processes(self.state))
        poll = POLL * max(1, processes / 4)
        if verdict["crowded"]:
            seconds = min(seconds, poll)
        if "wait" in verdict:  # a refund in another process could make room sooner
            seconds = min(seconds, verdict["wait"], 5 * poll)
        return seconds

    def _recover_from(self, error: QuotaError) -> bool:
        """Deal with a failed message. Returns whether to try again."""
        if isinstance(error, StoreLocked) and not self.closed:
            self._locked_since = min(self._locked_since, time.monotonic())
            if time.monotonic() < self._locked_since + PATIENCE:
                return True
        if not self._contacted.is_set() and not self.closed:
            self._failure = str(error)
            self._contacted.set()
            # The store may have taken our message. A record of us would hold off other settings
            # for a whole lease, so go on to the last word.
            self.close()
            return True
        may_return = isinstance(error, StoreLost)
        if not may_return:
            self.turn_away(lambda ticket: QuotaError(str(error)))
        elif not self._is_lost and not self.closed:
            self._is_lost = True
            logger.warning("requests will wait until their store is back: %s", error)
        if not self.closed:
            return True
        if not self.unreported:
            return False
        if may_return and trio.current_time() < self._closed_at + LAST_WORD:
            return True
        logger.warning("$%g of spending was not recorded: %s", self.unreported / PER_USD, error)
        return False

    def _disagreement(self, state: QuotaState) -> str:
        others = rules.live_processes(state).values()
        labels = ", ".join(sorted({process["standing"]["label"] for process in others}))
        seconds = math.ceil(max(process["expires"] for process in others) - state["clock"])
        return (
            f"the quota {self.name!r} in {self._store.label} is in use by {labels} with other "
            f"settings: {_differences(state['settings'], self.settings)}. Give every process the "
            f"same settings, or use another name. If that run has died, try again in {seconds} s."
        )


def _differences(theirs: Settings, ours: Settings) -> str:
    there, here = _flatten(theirs), _flatten(ours)
    return "; ".join(
        f"{key} is {there.get(key, 'not set')} there and {here.get(key, 'not set')} here"
        for key in sorted(there | here)
        if there.get(key) != here.get(key)
    )


def _flatten(settings: Settings) -> dict[str, str]:
    flat = {
        f"rates[{key!r}].{field}": str(value) if isinstance(value, bool) else f"{value:.15g}"
        for key, limits in settings["rates"].items()
        for field, value in limits.items()
    }
    if "cap" in settings:
        flat["usd"] = f"{settings['cap'] / PER_USD:.15g}"
    return flat
