"""The depth limit across processes.

A command agent that opens a tree is its root, so with N levels left that tree has a depth of N + 1.
"""

import os
import re

import attrs

from nursery_guard import Limits, Session
from nursery_guard._policy.config.faults import ConfigError
from nursery_guard._util.text import one_line

DEPTH_LEFT = "NURSERY_GUARD_DEPTH_LEFT"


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
