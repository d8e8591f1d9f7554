"""The code behind `nursery_guard.quota`, and what other wings need of it."""

from nursery_guard._policy.quota.estimates import Estimate
from nursery_guard._policy.quota.pools import gate_of, unlimited
from nursery_guard._policy.quota.quota import store_at
from nursery_guard._policy.quota.quota_gate import CapRoom
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard._policy.quota.rules import (
    FORMAT,
    PER_USD,
    ProcessUsage,
    QuotaState,
    live_processes,
)

__all__ = [
    "FORMAT",
    "PER_USD",
    "CapRoom",
    "Estimate",
    "ProcessUsage",
    "QueuedRequest",
    "QuotaState",
    "gate_of",
    "live_processes",
    "store_at",
    "unlimited",
]
