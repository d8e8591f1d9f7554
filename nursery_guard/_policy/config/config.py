"""The settings, ready to use."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType

import attrs

from nursery_guard import Budget, Capacity, Limits, RootSession, Session, open_session
from nursery_guard._policy.config.faults import ConfigError
from nursery_guard._policy.config.tables import (
    AgentConfig,
    BudgetTable,
    CapacityTable,
    ModelConfig,
    Price,
    Provider,
    QuotaTable,
    Tables,
)
from nursery_guard._policy.quota.quota import LocalQuota, check_settings
from nursery_guard._util.text import one_line
from nursery_guard.events import Event
from nursery_guard.quota import Quota, Rate, open_quota

DEPTH_LEFT = "NURSERY_GUARD_DEPTH_LEFT"
"""Carries the depth limit across processes.

A command agent that opens a tree is its root, so with N levels left that tree has a depth of N + 1.
"""

_DEFAULT = Tables()


@attrs.frozen(kw_only=True)
class Config:
    """Every setting. Times are seconds, and None is unlimited.

    `Config()` has the defaults, `load_config` reads a file, and `attrs.evolve` makes a changed
    copy. Any number of trees can use one config. They share its quota, and nothing else.

    Example:
        ```python
        config = Config(limits=Limits(depth=2), prices={"acme/small": Price(0.25, 1)})
        ```
    """

    limits: Limits = attrs.Factory(Limits)
    """The limits of each tree."""
    stale_after: float | None = _DEFAULT.clocks.stale_after
    """The longest silence between a subagent's heartbeats."""
    first_heartbeat: float | None = _DEFAULT.clocks.first_heartbeat
    """The allowance before the first. None is `stale_after`, so unlimited is `math.inf`."""
    stop_grace: float = _DEFAULT.clocks.stop_grace
    """How long a subagent may take to stop before a warning. Unlimited is `math.inf`."""
    task_timeout: float | None = _DEFAULT.clocks.task_timeout
    """The longest that a foreground `task` call runs."""
    delegation_timeout: float | None = _DEFAULT.clocks.delegation_timeout
    """The longest that a delegation runs."""
    approval_timeout: float | None = _DEFAULT.clocks.approval_timeout
    """The longest wait for a person's answer."""
    max_turns: int = _DEFAULT.loop.max_turns
    """The most turns in one run of a model."""
    max_resumes: int | None = _DEFAULT.loop.max_resumes
    """How many times the models of one tree may resume a task."""
    agents: Mapping[str, AgentConfig] = MappingProxyType({})
    """The agents that models may start, by name."""
    models: Mapping[str, ModelConfig] = MappingProxyType({})
    """Request fields and context windows, by model."""
    prices: Mapping[str, Price] = MappingProxyType({})
    """Prices, by model."""
    providers: Mapping[str, Provider] = MappingProxyType({})
    """Addresses and key variables, by the part of a model's name before the first slash."""
    rates: Mapping[str, Rate] = MappingProxyType({})
    """What providers allow, by model or by provider."""
    workspace_allow: tuple[str, ...] = _DEFAULT.workspace.allow
    """Patterns of files that models may read although git ignores them or they may hold secrets."""
    warnings: tuple[str, ...] = attrs.field(default=(), eq=False)
    """What was ignored or changed in the file, a line each."""
    _capacity: CapacityTable = attrs.field(default=_DEFAULT.capacity, alias="_capacity")
    _budget: BudgetTable = attrs.field(default=_DEFAULT.budget, alias="_budget")
    _quota: QuotaTable = attrs.field(default=_DEFAULT.quota, alias="_quota")
    _local_quota: LocalQuota = attrs.field(factory=LocalQuota, init=False, eq=False, repr=False)

    def capacity(self) -> Capacity:
        """Make the capacity that `[capacity]` describes.

        Returns:
            A new `Capacity`, with no permit in use.
        """
        return Capacity(**attrs.asdict(self._capacity))

    def budget(self) -> Budget | None:
        """Make the budget that `[budget]` describes.

        Returns:
            A new `Budget` with nothing spent, or None if neither dollars nor tokens are limited.
        """
        return self._budget.new_budget()

    def open_quota(self) -> AbstractAsyncContextManager[Quota]:
        """Open the quota that `[rates.NAME]` and `[quota]` describe, as `open_meter` does.

        Every call on this config opens the same quota, with what has been spent so far. A copy of
        the config has a quota of its own, unless both name one `store`.

        Returns:
            An async context manager that gives the `Quota`.

        Raises:
            QuotaError: The store cannot be used, or another process has other settings in it.
                Or there is no store, and another thread has the quota open.
        """
        if quota_identity(self) is self._local_quota:
            usd = check_settings(self.rates, self._quota.name, self._quota.usd)
            return self._local_quota.open(self._quota.name, self.rates, usd)
        return open_quota(self.rates, **attrs.asdict(self._quota))

    def open_session(
        self, *, id: str | None = None, observers: Iterable[Callable[[Event], object]] = ()
    ) -> AbstractAsyncContextManager[RootSession]:
        """Open a tree with these limits and clocks, and a capacity and budget of its own.

        Under a command agent, the tree is no deeper than NURSERY_GUARD_DEPTH_LEFT allows.

        Args:
            id: The root's id. None makes a new id.
            observers: Each is called with every event of the tree.

        Returns:
            An async context manager that gives the root, as `open_session` does.

        Raises:
            ConfigError: NURSERY_GUARD_DEPTH_LEFT is not a count.
        """
        return open_session(
            within_depth_left(self.limits),
            id=id,
            capacity=self.capacity(),
            budget=self.budget(),
            observers=observers,
            stale_after=self.stale_after,
            first_heartbeat=self.first_heartbeat,
            stop_grace=self.stop_grace,
        )


def quota_identity(config: Config) -> object:
    """Equal for configs that open the same quota. None if the config's would limit nothing."""
    table = config._quota
    if table.store is not None:
        return table.store, table.name
    return config._local_quota if config.rates or table.usd is not None else None


def key_variables(config: Config) -> list[str]:
    """Every provider's, since a tool can show one provider's key to another's model."""
    return [each.api_key_env for each in config.providers.values() if each.api_key_env]


def within_depth_left(limits: Limits) -> Limits:
    """These limits, no deeper than the tree that started this process allows."""
    # Empty counts as unset, because that is what a launcher makes of passing on an unset variable.
    left = os.environ.get(DEPTH_LEFT, "").strip()
    if not left:
        return limits
    if not re.fullmatch(r"[0-9]{1,18}", left):
        fault = f'must be an integer of at least 0, not "{one_line(left, 24)}"'
        raise ConfigError([f"the environment variable {DEPTH_LEFT} {fault}"])
    return attrs.evolve(limits, depth=min(limits.depth, int(left) + 1))


def depth_left(session: Session) -> int:
    """How many levels a process may add below this session."""
    depth = within_depth_left(session.limits).depth  # the tree may not have come from a Config
    return 0 if session.is_monitor else max(0, depth - session.depth)
