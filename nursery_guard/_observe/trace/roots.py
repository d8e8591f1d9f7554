"""Which tree an event belongs to. Events do not say, and a root's own id may hold dots."""

import contextlib
import re

from nursery_guard import current_session
from nursery_guard._observe.trace.schema import DEEPEST
from nursery_guard._util.ids import is_below, parent_id
from nursery_guard.events import Admitted, Event, Opened


class RootIds:
    """Learns the roots from the events that it is asked about, which must come in order."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def of(self, event: Event) -> str:
        """The id of the root of the event's tree."""
        if isinstance(event, Opened):
            self._known.add(event.session_id)
        elif isinstance(event, Admitted):
            self._known.discard(event.session_id)  # an earlier tree's root may have had this id
            self._known.add(event.session_id.rsplit(".", event.depth - 1)[0])
        return self.known_root(event.session_id) or _unannounced_root(event.session_id)

    def known_root(self, session_id: str) -> str | None:
        """None if no event so far was of that session's tree."""
        for _ in range(DEEPEST):
            if session_id in self._known:
                return session_id
            session_id = parent_id(session_id)
        return None


def _unannounced_root(session_id: str) -> str:
    """For a trace that was added to an open tree, and has heard of no admission yet."""
    with contextlib.suppress(RuntimeError):
        root_id = current_session().root.id
        if session_id == root_id or is_below(session_id, root_id):
            return root_id
    return re.sub(rf"(\.\d+){{1,{DEEPEST}}}$", "", session_id)
