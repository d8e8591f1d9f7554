"""Waiting for slots. The core refuses at a full gate, so this is where the batches queue.

Invariants:

- A batch is in its parent's line exactly while it may have something to start.
- A line is held up only while its parent has a subagent alive, whose end will make room. When
  `live` is full of other sessions' subagents, the line moves on and the core refuses.
- A start is tried only when the counts show room, so waiting adds no refusals to the trace.
- The tree is observed only while a line is held up.
"""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Literal, Protocol

from nursery_guard import Session, SessionLocal
from nursery_guard._util.interrupts import protected
from nursery_guard.events import Ended, Event, LimitsChanged


class Applicant(Protocol):
    """What the queue needs of a batch."""

    parent: Session

    def take_turn(self) -> bool:
        """Try to start one subagent. Return False if there was none to start."""

    def wake(self) -> None:
        """Have the batch's own task call `serve` soon."""


@protected
class SlotQueue:
    """The batches of one tree that want slots. Those of one parent take turns."""

    def __init__(self) -> None:
        # An OrderedDict finds its first key in constant time, however many keys have gone.
        self._lines: dict[str, OrderedDict[Applicant, None]] = {}
        """By the parent's id, which is all that an event gives."""
        self._held_up_by_live: OrderedDict[str, None] = OrderedDict()
        self._observing: ExitStack | None = None

    def join(self, batch: Applicant) -> None:
        """Put the batch at the back of its parent's line, unless it has a place already."""
        self._lines.setdefault(batch.parent.id, OrderedDict())[batch] = None

    def leave(self, batch: Applicant) -> None:
        """Take the batch out of its line, if it is there."""
        parent_id = batch.parent.id
        line = self._lines.get(parent_id)
        if line is None:
            return
        line.pop(batch, None)
        if not line:
            del self._lines[parent_id]
            self._held_up_by_live.pop(parent_id, None)

    def serve(self, parent: Session, turns: int) -> None:
        """Give the parent's batches up to this many turns, for as long as there is room."""
        full_gate = None
        while parent.id in self._lines:
            full_gate = _full_gate(parent)
            if full_gate is not None:
                break
            if not turns:
                self._wake_line(parent.id)
                break
            line = self._lines[parent.id]
            batch = next(iter(line))
            line.move_to_end(batch)
            if batch.take_turn():
                turns -= 1

        if full_gate == "live":
            self._held_up_by_live[parent.id] = None
        else:
            self._held_up_by_live.pop(parent.id, None)
            self._offer_live_slot()
        self._observe_while_needed(parent)

    def _observe_while_needed(self, parent: Session) -> None:
        if self._lines and self._observing is None:
            self._observing = ExitStack()
            self._observing.enter_context(parent.root.observe(self._notice_room))
        elif not self._lines and self._observing is not None:
            self._observing.close()
            self._observing = None

    def _notice_room(self, event: Event) -> None:
        if isinstance(event, Ended):
            parent_id = event.session_id.rpartition(".")[0]
            if parent_id in self._lines:
                self._wake_line(parent_id)
            else:
                self._offer_live_slot()
        elif isinstance(event, LimitsChanged):
            for parent_id in self._lines:
                self._wake_line(parent_id)

    def _offer_live_slot(self) -> None:
        """Wake only the first line. If that leaves room over, its `serve` wakes the next."""
        if self._held_up_by_live:
            self._wake_line(next(iter(self._held_up_by_live)))

    def _wake_line(self, parent_id: str) -> None:
        next(iter(self._lines[parent_id])).wake()


def _full_gate(parent: Session) -> Literal["breadth", "live"] | None:
    """The gate that is full now, and that the end of one of the parent's subagents would open."""
    limits = parent.limits
    counts = parent.statistics()
    if limits.breadth is not None and counts.running >= limits.breadth:
        return "breadth"
    if limits.live is not None and counts.live >= limits.live and counts.running:
        return "live"
    return None


slot_queues = SessionLocal[SlotQueue]("slot queue", factory=lambda root: SlotQueue())
