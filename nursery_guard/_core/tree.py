"""What all the sessions of one tree share."""

import threading
from collections import deque
from collections.abc import Callable
from types import BuiltinMethodType, MethodType
from typing import Any

import attrs
import trio

from nursery_guard._core.accounting.ledger import Ledger
from nursery_guard._core.accounting.permits import PermitQueue
from nursery_guard._core.alarms import Alarms
from nursery_guard._util.enclosure import Enclosure
from nursery_guard._util.logs import log_failure
from nursery_guard._util.threads import wrong_thread
from nursery_guard.events import Event

Observer = Callable[[Event], object]
RoomWatcher = Callable[[Any], object]
"""It is given a `Session` or None, which the tree only passes on."""


@attrs.define(eq=False, repr=False)
class Tree:
    ledger: Ledger
    permits: PermitQueue | None
    """The queue of the tree's capacity, if it has one."""
    stale_after: float | None
    first_heartbeat: float | None
    stop_grace: float
    interrupt: Callable[[BaseException], None] = attrs.field(init=False)
    """Ends the whole tree with a `KeyboardInterrupt` or the like."""
    observers: dict[object, Observer] = attrs.Factory(dict)
    """Keyed by registration, since one callable may be registered twice."""
    nested_observers: dict[object, Observer] = attrs.Factory(dict)
    """Those that a tree gets when it is opened inside this one."""
    room_watchers: dict[object, RoomWatcher] = attrs.Factory(dict)
    alarms: Alarms = attrs.Factory(Alarms)
    thread: int | None = None
    """The thread in which the tree is open, for as long as it is."""
    token: trio.lowlevel.TrioToken = attrs.field(init=False)
    enclosure: Enclosure | None = None
    """The way to the nearest enclosing session that is in another thread or process."""
    _undelivered: deque[tuple[Event, tuple[object, ...]]] = attrs.Factory(deque)

    def check_thread(self) -> None:
        if threading.get_ident() != self.thread and self.thread is not None:
            raise wrong_thread("a session")

    def inherit_observers(self, outer: "Tree") -> None:
        self.nested_observers = dict(outer.nested_observers)
        for key, observer in outer.nested_observers.items():
            if not any(_is_same(observer, own) for own in self.observers.values()):
                self.observers[key] = observer

    def emit(self, *events: Event, told: tuple[object, ...] = ()) -> None:
        """Tell every observer but those in `told`.

        Callers test `observers` first, to build no event for nobody.
        """
        caused_by_an_observer = bool(self._undelivered)
        for event in events:
            self._undelivered.append((event, told))
        if caused_by_an_observer:
            return  # the other observers must hear of the cause first
        while self._undelivered:
            event, told = self._undelivered[0]
            for key, observer in tuple(self.observers.items()):
                if told and any(_is_same(observer, other) for other in told):
                    continue
                try:
                    observer(event)
                except BaseException as error:  # whatever it is, it must not split a finaliser
                    log_failure(error, "observer %r raised an exception, and is dropped", observer)
                    self.observers.pop(key, None)
            self._undelivered.popleft()

    def announce_room(self, parent: object) -> None:
        for watcher in tuple(self.room_watchers.values()):
            try:
                watcher(parent)
            except BaseException as error:  # whatever it is, it must not split a finaliser
                log_failure(error, "callback %r raised an exception", watcher)


def _is_same(observer: object, other: object) -> bool:
    """A method is a new object each time it is named. Other observers that are equal may differ."""
    is_method = isinstance(observer, MethodType | BuiltinMethodType)
    return observer is other or (is_method and observer == other)
