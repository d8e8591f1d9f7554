"""The tables of our own file, with their keys and defaults."""

import attrs

from nursery_guard import Limits
from nursery_guard._policy.config import values as v
from nursery_guard._policy.config.named_tables import (
    AgentConfig,
    BudgetTable,
    ModelConfig,
    Price,
    Provider,
)

_LIMITS = Limits()


@attrs.frozen
class LimitsTable:
    depth: v.Depth = _LIMITS.depth
    tree: v.Limit = _LIMITS.tree
    breadth: v.Limit = _LIMITS.breadth
    live: v.Limit = _LIMITS.live
    monitors: v.Limit = _LIMITS.monitors


@attrs.frozen
class CapacityTable:
    total: v.Limit = None
    default: v.Limit = 5
    providers: dict[v.ProviderName, v.Limit] = attrs.Factory(dict)
    models: dict[v.Name, v.Limit] = attrs.Factory(dict)


@attrs.frozen
class ClocksTable:
    stale_after: v.Timeout = None
    first_heartbeat: v.Allowance = None
    stop_grace: v.Grace = 5
    task_timeout: v.Timeout = 1800
    delegation_timeout: v.Timeout = 900
    approval_timeout: v.Timeout = 300


@attrs.frozen
class LoopTable:
    max_turns: v.Count = 50
    max_resumes: v.LimitFromZero = 200


@attrs.frozen
class RateTable:
    concurrent: v.Limit = None
    requests_per_minute: v.PerMinute = None
    tokens_per_minute: v.PerMinute = None
    burst: v.Seconds = 1
    refund: v.Flag = False


@attrs.frozen
class QuotaTable:
    store: v.QuotaStore = attrs.field(default=None, repr=False)  # a URL may hold a password
    name: v.Name = "default"
    usd: v.DollarLimit = None
    lease: v.Seconds = 30


@attrs.frozen
class WorkspaceTable:
    allow: v.Patterns = ()


@attrs.frozen
class Tables:
    limits: LimitsTable = LimitsTable()
    capacity: CapacityTable = CapacityTable()
    clocks: ClocksTable = ClocksTable()
    budget: BudgetTable = attrs.Factory(BudgetTable)
    loop: LoopTable = LoopTable()
    quota: QuotaTable = QuotaTable()
    workspace: WorkspaceTable = WorkspaceTable()
    rates: dict[v.Name, RateTable] = attrs.Factory(dict)
    agents: dict[v.Name, AgentConfig] = attrs.Factory(dict)
    models: dict[v.Name, ModelConfig] = attrs.Factory(dict)
    prices: dict[v.Name, Price] = attrs.Factory(dict)
    providers: dict[v.ProviderName, Provider] = attrs.Factory(dict)
