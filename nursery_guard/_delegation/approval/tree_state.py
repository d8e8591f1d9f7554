"""What approval remembers about one tree."""

from typing import Any

import attrs
import trio

from nursery_guard import RootSession, Session, SessionLocal
from nursery_guard._delegation.approval.approval_request import Approver, Request

DENIALS_STAND = 600
"""For how many seconds."""
MOST_DENIALS = 3


@attrs.frozen
class _Denial:
    request: Request
    note: str
    until: float


@attrs.define
class ApprovalState:
    approver: Approver | None = None
    timeout: float | None = None
    turn: trio.Lock = attrs.Factory(trio.Lock)
    denials: list[_Denial] = attrs.Factory(list)
    raised: dict[str, tuple[int | None, int | None]] = attrs.Factory(dict)
    """For each gate that a person changed: the configured limit, and theirs."""

    def deny(self, request: Request, note: str) -> None:
        self.denials.append(_Denial(request, note, trio.current_time() + DENIALS_STAND))

    def standing_denial(self, request: Request) -> str | None:
        """The note of a denial that covers this request too."""
        self.denials = [each for each in self.denials if each.until > trio.current_time()]
        who = request.asker_id, request.gate
        same = [each for each in self.denials if (each.request.asker_id, each.request.gate) == who]
        if len(same) < MOST_DENIALS:
            same = [each for each in same if each.request.task == request.task]
        return same[-1].note if same else None

    def configured(self, root: RootSession, gate: str) -> int | None:
        """The host's own setting: the one before the person's, unless it has set another since."""
        current: int | None = getattr(root.limits, gate)
        before, theirs = self.raised.get(gate, (current, current))
        return before if current == theirs else current

    def set_limit(self, root: RootSession, gate: str, limit: int | None) -> None:
        self.raised[gate] = self.configured(root, gate), limit
        change: dict[str, Any] = {gate: limit}
        root.set_limits(attrs.evolve(root.limits, **change))


_state: SessionLocal[ApprovalState] = SessionLocal("approval")


def state_of(session: Session) -> ApprovalState:
    """The state of the session's tree, for a caller that is about to change it."""
    state = _state.get(session.root, None) or ApprovalState()
    _state.set(session.root, state)  # from another thread, this raises before anything changes
    return state
