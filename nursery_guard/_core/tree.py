"""What all the sessions of one tree share."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from nursery_guard._accounting.ledger import Ledger
from nursery_guard._core.alarms import Alarms
from nursery_guard._util.logs import log_failure
from nursery_guard._util.ownership import wrong_thread
from nursery_guard.events import Event

if TYPE_CHECKING:
    from nursery_guard._core.capacity import Capacity
    from nursery_guard._core.root import RootRun
    from nursery_guard._core.session import Session

Observer = Callable[[Event], object]
RoomWatcher = Callable[["Session | None"], object]


@attrs.define(eq=False)
class Tree:
    ledger: Ledger
    capacity: Capacity | None
    stale_after: float | None
    first_heartbeat: float | None
    stop_grace: float
    root: RootRun = attrs.field(init=False)
    observers: dict[object, Observer] = attrs.Factory(dict)
    """Keyed by registration, since one callable may be registered twice."""
    room_watchers: dict[object, RoomWatcher] = attrs.Factory(dict)
    alarms: Alarms = attrs.Factory(Alarms)
    thread: int | None = None
    """The thread in which the tree is open, for as long as it is."""
    _undelivered: deque[Event] = attrs.Factory(deque)

    def check_thread(self) -> None:
        if threading.get_ident() != self.thread and self.thread is not None:
            raise wrong_thread("a session")

    def emit(self, *events: Event) -> None:
        """Tell every observer. Callers test `observers` first, to build no event for nobody."""
        caused_by_an_observer = bool(self._undelivered)
        self._undelivered.extend(events)
        if caused_by_an_observer:
            return  # the other observers must hear of the cause first
        while self._undelivered:
            for key, observer in tuple(self.observers.items()):
                try:
                    observer(self._undelivered[0])
                except BaseException as error:  # whatever it is, it must not split a finaliser
                    log_failure(error, "observer %r raised an exception, and is dropped", observer)
                    self.observers.pop(key, None)
            self._undelivered.popleft()

    def announce_room(self, parent: Session | None) -> None:
        for watcher in tuple(self.room_watchers.values()):
            try:
                watcher(parent)
            except BaseException as error:  # whatever it is, it must not split a finaliser
                log_failure(error, "callback %r raised an exception", watcher)

    def alarm(self, deadline: float, ring: Callable[[], None]) -> int:
        assert self.root.nursery is not None
        return self.alarms.set(self.root.nursery, deadline, ring)
