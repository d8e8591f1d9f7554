"""Waiting for slots. The core refuses at a full gate, so this is where the batches queue.

Invariants:

- A batch is in its parent's line while it may have something to start.
- A line is either held up by a full gate, or the first of its batches has been woken to serve it.
- A line is held up only while its parent has a subagent alive, whose end will make room. When
  `live` is full of other sessions' subagents, the line moves on and the core refuses.
- A parent whose retry is in its delay may have no subagent left to wait for. So other parents'
  lines leave one `live` slot for it, if they have subagents of their own to wait for.
- A start is tried only when the counts show room, so waiting adds no refusals to the trace.
"""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Protocol

import attrs

from nursery_guard import Session, SessionLocal
from nursery_guard._util.interrupts import protected


class Applicant(Protocol):
    """What the queue needs of a batch."""

    parent: Session

    def take_turn(self) -> bool:
        """Try to start one subagent. Return False if there was none to start."""

    def wake(self) -> None:
        """Have the batch's own task call `serve` soon."""


@attrs.define
class _BatchLine:
    # An OrderedDict finds its first key in constant time, however many keys have gone.
    batches: OrderedDict[Applicant, None] = attrs.Factory(OrderedDict)
    held_up: bool = False

    def wake(self) -> None:
        next(iter(self.batches)).wake()


@protected
class SlotQueue:
    """The batches of one tree that want slots. Those of one parent take turns."""

    def __init__(self) -> None:
        self._lines: dict[Session, _BatchLine] = {}
        self._held_up_by_live: OrderedDict[Session, _BatchLine] = OrderedDict()
        self._claims: dict[Session, set[Applicant]] = {}
        self._watching = ExitStack()
        """Open while there is a line."""

    def join(self, batch: Applicant) -> None:
        """Give the batch a place in its parent's line, unless it has one. Call `serve` next."""
        parent = batch.parent
        if not self._lines:
            self._watching.enter_context(parent.root.watch_room(self._use_room))
        if parent not in self._lines:
            self._lines[parent] = _BatchLine()
        self._lines[parent].batches[batch] = None

    def leave(self, batch: Applicant) -> None:
        """Take the batch out of its line, if it is there."""
        line = self._lines.get(batch.parent)
        if line is None:
            return
        line.batches.pop(batch, None)
        if not line.batches:
            del self._lines[batch.parent]
            self._held_up_by_live.pop(batch.parent, None)
        if not self._lines:
            self._watching.close()

    def claim(self, batch: Applicant) -> None:
        """Ask other parents' lines to leave a `live` slot for the batch's parent."""
        self._claims.setdefault(batch.parent, set()).add(batch)

    def drop_claim(self, batch: Applicant) -> None:
        """Withdraw the batch's claim, if it has one."""
        claimants = self._claims.get(batch.parent)
        if claimants is None:
            return
        claimants.discard(batch)
        if not claimants:
            del self._claims[batch.parent]

    def serve(self, parent: Session, turns: int) -> None:
        """Give the parent's batches up to this many turns, for as long as there is room."""
        line = self._lines.get(parent)
        while line is not None and line.batches:
            gate = parent.full_gate()
            if gate is None and self._claims and self._rest_is_claimed(parent):
                gate = "live"
            if gate == "live" and parent.statistics().running:
                line.held_up = True
                self._held_up_by_live[parent] = line
                return
            line.held_up = gate == "breadth"
            if line.held_up:
                break
            if not turns:
                line.wake()
                break
            batch = next(iter(line.batches))
            line.batches.move_to_end(batch)
            if batch.take_turn():
                turns -= 1
        if self._held_up_by_live:
            self._held_up_by_live.pop(parent, None)
            self._offer_live_slot()

    def _rest_is_claimed(self, parent: Session) -> bool:
        limit = parent.limits.live
        claimed_by_others = len(self._claims) - (parent in self._claims)
        return limit is not None and parent.statistics().live + claimed_by_others >= limit

    def _use_room(self, parent: Session | None) -> None:
        if parent is None:  # the limits have changed
            for line in self._lines.values():
                line.wake()
        elif parent not in self._lines:
            self._offer_live_slot()
        elif self._lines[parent].held_up:
            self.serve(parent, 1)  # at once, before another session can take the slot

    def _offer_live_slot(self) -> None:
        """Wake only the first line. If that leaves room over, its `serve` wakes the next."""
        if self._held_up_by_live:
            next(iter(self._held_up_by_live.values())).wake()


slot_queues = SessionLocal[SlotQueue]("slot queue", factory=lambda root: SlotQueue())
