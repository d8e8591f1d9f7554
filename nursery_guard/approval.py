"""Letting a person lift a limit: when a model asks, or in their own words."""

from nursery_guard._delegation.approval.appeals import (
    Answered,
    Asked,
    DeniedError,
    ask_to_monitor,
    ask_to_spawn,
    ask_to_start,
    set_approver,
)
from nursery_guard._delegation.approval.approval_request import Answer, Approver, Request
from nursery_guard._delegation.approval.limit_changes import (
    LimitChange,
    apply_requested_limits,
    reset,
    status_line,
)
from nursery_guard._delegation.approval.monitors import end_reported_monitors, register_monitor
from nursery_guard._delegation.approval.plain_requests import requested_limits
from nursery_guard._delegation.approval.terminal import terminal_approver
from nursery_guard._util.exports import publish

__all__ = [
    "Answer",
    "Answered",
    "Approver",
    "Asked",
    "DeniedError",
    "LimitChange",
    "Request",
    "apply_requested_limits",
    "ask_to_monitor",
    "ask_to_spawn",
    "ask_to_start",
    "end_reported_monitors",
    "register_monitor",
    "requested_limits",
    "reset",
    "set_approver",
    "status_line",
    "terminal_approver",
]

publish(__name__)
