"""A supervisor for trees of subagents that cannot run away, deadlock or leak."""

from nursery_guard._core.accounting.budget import Budget, Usage
from nursery_guard._core.accounting.errors import (
    BudgetExhaustedError,
    DeadlockError,
    DepthLimitError,
    NurseryGuardError,
    ResumeError,
    SessionClosedError,
    SpawnRefusedError,
    SubagentCancelledError,
    SubagentConcurrencyError,
    SubagentTimeoutError,
    TreeLimitError,
    WaiterCancelledError,
)
from nursery_guard._core.accounting.ledger import Grant
from nursery_guard._core.accounting.limits import Limits
from nursery_guard._core.capacity import Capacity, CapacityStatistics, PoolStatistics
from nursery_guard._core.locals import SessionLocal
from nursery_guard._core.root import open_session
from nursery_guard._core.session import (
    RootSession,
    Session,
    Statistics,
    Subagent,
    current_session,
    wait_any,
)
from nursery_guard._core.spawn import resume_subagent, spawn_subagent, start_monitor, start_subagent
from nursery_guard._core.spending import Expense, Savings
from nursery_guard._util.exports import publish
from nursery_guard.events import State

__all__ = [
    "Budget",
    "BudgetExhaustedError",
    "Capacity",
    "CapacityStatistics",
    "DeadlockError",
    "DepthLimitError",
    "Expense",
    "Grant",
    "Limits",
    "NurseryGuardError",
    "PoolStatistics",
    "ResumeError",
    "RootSession",
    "Savings",
    "Session",
    "SessionClosedError",
    "SessionLocal",
    "SpawnRefusedError",
    "State",
    "Statistics",
    "Subagent",
    "SubagentCancelledError",
    "SubagentConcurrencyError",
    "SubagentTimeoutError",
    "TreeLimitError",
    "Usage",
    "WaiterCancelledError",
    "current_session",
    "open_session",
    "resume_subagent",
    "spawn_subagent",
    "start_monitor",
    "start_subagent",
    "wait_any",
]

publish(__name__)
