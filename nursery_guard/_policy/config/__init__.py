"""The code behind `nursery_guard.config`, and what other wings need of it."""

from nursery_guard._policy.config.agent_folders import read_agents
from nursery_guard._policy.config.config import (
    DEPTH_LEFT,
    depth_left,
    key_variables,
    quota_identity,
    within_depth_left,
)
from nursery_guard._policy.config.faults import without_secrets
from nursery_guard._policy.config.foreign import RAISE_BREADTH
from nursery_guard._policy.config.load import load_tables
from nursery_guard._policy.config.structure import ConfigFindings, Key, dotted
from nursery_guard._policy.config.tables import Tables, is_read_only

__all__ = [
    "DEPTH_LEFT",
    "RAISE_BREADTH",
    "ConfigFindings",
    "Key",
    "Tables",
    "depth_left",
    "dotted",
    "is_read_only",
    "key_variables",
    "load_tables",
    "quota_identity",
    "read_agents",
    "within_depth_left",
    "without_secrets",
]
