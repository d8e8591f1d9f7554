"""The limits as the person sees them and sets them."""

import attrs

from nursery_guard import RootSession, Session
from nursery_guard._util.checks import check_type
from nursery_guard._util.status import shown_limit, status_words
from nursery_guard.approval._monitors import monitors_under
from nursery_guard.approval._tree_state import desk_of
from nursery_guard.approval._words import requested_limits

_GATES = {"subagents": ("breadth", "live"), "monitors": ("monitors",)}


@attrs.frozen
class LimitChange:
    """`str()` says it in a line for the person."""

    gate: str
    before: int | None
    after: int | None

    def __str__(self) -> str:
        after, before = shown_limit(self.after), shown_limit(self.before)
        return f"The {self.gate} limit is now {after}, from {before}."


def apply_requested_limits(root: RootSession, typed: str) -> list[LimitChange]:
    """Apply what the person asked for, as in "use 12 subagents", and return what changed.

    Pass only what the person typed: never a model's words, a tool's output or a pasted file.
    """
    check_type("root", root, RootSession)
    desk, changes = desk_of(root), []
    for kind, count in requested_limits(typed).items():
        for gate in _GATES[kind]:
            configured, current = desk.configured(root, gate), getattr(root.limits, gate)
            if configured and current and count > configured and count != current:
                desk.set_limit(root, gate, count)
                changes.append(LimitChange(gate, current, count))
    return changes


def reset(root: RootSession) -> list[LimitChange]:
    """The host's "clear": restore the configured limits, forget denials and stop the monitors."""
    check_type("root", root, RootSession)
    desk, changes = desk_of(root), []
    for gate in tuple(desk.raised):
        configured, current = desk.configured(root, gate), getattr(root.limits, gate)
        if configured != current:
            desk.set_limit(root, gate, configured)
            changes.append(LimitChange(gate, current, configured))
    desk.raised.clear()
    desk.denials.clear()
    for monitor in monitors_under(root):
        monitor.cancel()
    return changes


def status_line(session: Session) -> str:
    """Such as `agents 2/4 · monitors 1/∞`, or nothing if both counts are 0."""
    stats = session.statistics()
    return status_words(session.limits, stats.running, stats.live, stats.monitors)
