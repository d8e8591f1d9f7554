"""Admission: who holds a slot, and whether one more may.

Invariants:

- `live` and `monitors` are the numbers of slots held, and an account's `running` is the number
  held by its direct subagents.
- `started` is the number of accounts counted in the current epoch.
- `admit` either takes a slot or raises having changed nothing. Nobody ever waits here.
"""

from __future__ import annotations

from typing import Literal

import attrs

from nursery_guard._core.accounting.budget import NOTHING, Amount, BudgetScopes, check_not_used_up
from nursery_guard._core.accounting.errors import (
    ConcurrencyGate,
    DepthLimitError,
    SubagentConcurrencyError,
    TreeLimitError,
)
from nursery_guard._core.accounting.limits import Limits


@attrs.define(eq=False)
class Account:
    """The counts of one session id. They outlast a run, so that a resumed one carries on."""

    id: str
    depth: int
    parent: Account | None
    is_monitor: bool
    running: int = 0
    spawned: int = 0
    """Accounts ever opened under this one; it numbers the next."""
    began: bool = False
    """Whether any run reached its function. If none did, the `tree` count is given back."""
    epoch: int = 0
    runs: int = 0
    own: Amount = NOTHING
    subtree: Amount = NOTHING

    def open_child(self, is_monitor: bool) -> Account:
        self.spawned += 1
        return Account(f"{self.id}.{self.spawned}", self.depth + 1, self, is_monitor)

    def count_run(self) -> int:
        self.runs += 1
        return self.runs

    def charge_subtree(self, amount: Amount) -> None:
        account: Account | None = self
        while account is not None:
            account.subtree += amount
            account = account.parent


@attrs.define(eq=False, repr=False)
class Grant:
    """A token from `RootSession.grant`. Pass it as `grant=` to get past a concurrency limit."""

    _ledger: Ledger
    _passes: set[tuple[str, ConcurrencyGate]]


@attrs.define(eq=False)
class Ledger:
    """The counts of one tree."""

    limits: Limits
    live: int = 0
    started: int = 0
    monitors: int = 0
    epoch: int = 0

    def admit(
        self, spawner: Account, is_monitor: bool, grant: Grant | None, scopes: BudgetScopes
    ) -> Account:
        """Open an account that holds a slot, or raise the refusal of the first gate to object."""
        if spawner.is_monitor or (spawner.depth >= self.limits.depth and not is_monitor):
            raise self._too_deep(spawner)
        if is_monitor:
            self._take_monitor_slot(spawner, grant)
        else:
            self._take_slot(spawner, grant, scopes, counted=True)
        account = spawner.open_child(is_monitor)
        account.epoch = self.epoch
        return account

    def readmit(
        self, spawner: Account, account: Account, grant: Grant | None, scopes: BudgetScopes
    ) -> None:
        """Give a slot to a subagent that has ended, or raise."""
        if not account.began and account.depth > self.limits.depth:
            raise self._too_deep(spawner)  # one that was born cancelled has passed no gate yet
        self._take_slot(spawner, grant, scopes, counted=not account.began)
        account.epoch = self.epoch

    def full_gate(self, spawner: Account) -> Literal["breadth", "live"] | None:
        limits = self.limits
        if limits.breadth is not None and spawner.running >= limits.breadth:
            return "breadth"
        if limits.live is not None and self.live >= limits.live:
            return "live"
        return None

    def _too_deep(self, spawner: Account) -> DepthLimitError:
        return DepthLimitError(
            spawner_id=spawner.id,
            depth=spawner.depth,
            limit=self.limits.depth,
            monitor=spawner.is_monitor,
        )

    def _take_slot(
        self, spawner: Account, grant: Grant | None, scopes: BudgetScopes, counted: bool
    ) -> None:
        limits = self.limits
        if counted and limits.tree is not None and self.started >= limits.tree:
            raise TreeLimitError(spawner_id=spawner.id, started=self.started, limit=limits.tree)
        granted = None
        if limits.breadth is not None and spawner.running >= limits.breadth:
            granted = self._full(spawner, "breadth", spawner.running, limits.breadth, grant)
        if limits.live is not None and self.live >= limits.live:
            granted = self._full(spawner, "live", self.live, limits.live, grant)
        check_not_used_up(scopes, spawner.id)

        if granted is not None:
            granted._passes.clear()
        spawner.running += 1
        self.live += 1
        self.started += counted

    def _take_monitor_slot(self, spawner: Account, grant: Grant | None) -> None:
        limit = self.limits.monitors
        if limit is not None and self.monitors >= limit:
            self._full(spawner, "monitors", self.monitors, limit, grant)._passes.clear()
        self.monitors += 1

    def _full(
        self, spawner: Account, gate: ConcurrencyGate, count: int, limit: int, grant: Grant | None
    ) -> Grant:
        """At a full gate, return the grant that opens it, or raise."""
        if grant is None or grant._ledger is not self or (spawner.id, gate) not in grant._passes:
            # Parents that fill `live` themselves would wait for each other for ever.
            retryable = gate != "live" or spawner.running > 0
            raise SubagentConcurrencyError(
                gate=gate, spawner_id=spawner.id, running=count, limit=limit, retryable=retryable
            )
        return grant

    def release(self, spawner: Account, account: Account) -> None:
        """Take back the account's slot."""
        if account.is_monitor:
            self.monitors -= 1
            return
        spawner.running -= 1
        self.live -= 1
        if not account.began and account.epoch == self.epoch:
            self.started -= 1

    def reset_started(self) -> None:
        self.started = 0
        self.epoch += 1
