"""The limits as the person sees them and sets them."""

from collections.abc import Container

import attrs

from nursery_guard import RootSession, Session
from nursery_guard._delegation.approval.monitors import monitors_under
from nursery_guard._delegation.approval.plain_requests import requested_limits
from nursery_guard._delegation.approval.tree_state import state_of
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected
from nursery_guard._util.status import shown_limit, status_words

_GATES = {"subagents": ("breadth", "live"), "monitors": ("monitors",)}


@attrs.frozen
class LimitChange:
    """One limit that was changed. `str()` says it in a line for the person.

    Attributes:
        gate: "breadth", "live" or "monitors".
        before: The old limit, where None is no limit.
        after: The new limit.
    """

    gate: str
    before: int | None
    after: int | None

    def __str__(self) -> str:
        after, before = shown_limit(self.after), shown_limit(self.before)
        return f"The {self.gate} limit is now {after}, from {before}."


@protected
def apply_requested_limits(
    root: RootSession, typed: str, *, fixed: Container[str] = ()
) -> list[LimitChange]:
    """Apply a plain request, such as "Use 12 subagents", and return what changed.

    A count of agents applies to `breadth` and `live`, and a count of monitors to `monitors`. It
    takes effect only if it is above the configured limit, and then replaces any earlier count. A
    limit that is switched off is left off.

    Args:
        root: The tree's root.
        typed: Only what the person typed: never a model's words, a tool's output or a pasted file.
        fixed: The gates that words must not change, such as those set on a command line.
    """
    check_type("root", root, RootSession)
    state, changes = state_of(root), []
    for kind, count in requested_limits(typed).items():
        for gate in _GATES[kind]:
            if gate in fixed:
                continue
            configured, current = state.configured(root, gate), getattr(root.limits, gate)
            if configured and current and count > configured and count != current:
                state.set_limit(root, gate, count)
                changes.append(LimitChange(gate, current, count))
    return changes


@protected
def reset(root: RootSession) -> list[LimitChange]:
    """Restore the configured limits, forget denials, and cancel the tree's monitors.

    Call it when the person clears the conversation. It returns the limits that changed.
    """
    check_type("root", root, RootSession)
    state, changes = state_of(root), []
    for gate in tuple(state.raised):
        configured, current = state.configured(root, gate), getattr(root.limits, gate)
        if configured != current:
            state.set_limit(root, gate, configured)
            changes.append(LimitChange(gate, current, configured))
    state.raised.clear()
    state.denials.clear()
    for monitor in monitors_under(root):
        monitor.cancel()
    return changes


def status_line(session: Session) -> str:
    """Return a line such as `agents 2/4 · monitors 1/∞`, or "" if nothing is running.

    Agents are counted against `live` if that is set. Otherwise the session's own subagents are
    counted against `breadth`.
    """
    stats = session.statistics()
    return status_words(session.limits, stats.running, stats.live, stats.monitors)
