"""The settings, ready to use."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType

import attrs

from nursery_guard import Budget, Capacity, Limits, RootSession, open_session
from nursery_guard.config._entries import AgentConfig, BudgetTable, ModelConfig, Price, Provider
from nursery_guard.config._nesting import within_depth_left
from nursery_guard.config._tables import CapacityTable, Tables
from nursery_guard.events import Event

_DEFAULT = Tables()


@attrs.frozen(kw_only=True)
class Config:
    """Every setting. `Config()` has the defaults. Times are seconds, and None is unlimited."""

    limits: Limits = attrs.Factory(Limits)
    stale_after: float | None = _DEFAULT.clocks.stale_after
    first_heartbeat: float | None = _DEFAULT.clocks.first_heartbeat
    """As in `open_session`, None is the same as `stale_after`. Unlimited is `math.inf`."""
    stop_grace: float = _DEFAULT.clocks.stop_grace
    task_timeout: float | None = _DEFAULT.clocks.task_timeout
    """The longest that a foreground `task` call runs."""
    delegation_timeout: float | None = _DEFAULT.clocks.delegation_timeout
    approval_timeout: float | None = _DEFAULT.clocks.approval_timeout
    max_turns: int = _DEFAULT.loop.max_turns
    max_resumes: int | None = _DEFAULT.loop.max_resumes
    models: Mapping[str, ModelConfig] = MappingProxyType({})
    agents: Mapping[str, AgentConfig] = MappingProxyType({})
    prices: Mapping[str, Price] = MappingProxyType({})
    providers: Mapping[str, Provider] = MappingProxyType({})
    warnings: tuple[str, ...] = attrs.field(default=(), eq=False)
    """What was ignored or changed in the file, a line each."""
    _capacity: CapacityTable = attrs.field(default=_DEFAULT.capacity, alias="_capacity")
    _budget: BudgetTable = attrs.field(default=_DEFAULT.budget, alias="_budget")

    def capacity(self) -> Capacity:
        """A new `Capacity`, with no permit in use."""
        return Capacity(**attrs.asdict(self._capacity))

    def budget(self) -> Budget | None:
        """A new `Budget` with nothing spent, or None if neither dollars nor tokens are limited."""
        return self._budget.new_budget()

    def open_session(
        self, *, id: str | None = None, observers: Iterable[Callable[[Event], object]] = ()
    ) -> AbstractAsyncContextManager[RootSession]:
        """Open a tree with these limits and clocks, and a capacity and budget of its own.

        Under a command agent, the tree is no deeper than NURSERY_GUARD_DEPTH_LEFT allows.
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


def key_variables(config: Config) -> list[str]:
    """Every provider's, since a tool can show one provider's key to another's model."""
    return [each.api_key_env for each in config.providers.values() if each.api_key_env]
