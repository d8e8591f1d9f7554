"""What all the sessions of one tree share."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import trio

from nursery_guard._accounting.ledger import Ledger
from nursery_guard._core.alarms import Alarms
from nursery_guard._core.failures import logger
from nursery_guard.events import Event

if TYPE_CHECKING:
    from nursery_guard._core.capacity import Capacity
    from nursery_guard._core.root import RootRun

Observer = Callable[[Event], object]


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
    alarms: Alarms = attrs.Factory(Alarms)
    _undelivered: deque[Event] = attrs.Factory(deque)
    _thread: int = attrs.Factory(threading.get_ident)

    def check_thread(self) -> None:
        """From another thread a change would fail half way, and leave the counts wrong."""
        if threading.get_ident() != self._thread:
            raise RuntimeError(
                "a session can be used only in its own trio thread: go through "
                "trio.from_thread.run_sync, or from asyncio through nursery_guard.bridge.to_trio"
            )

    @trio.lowlevel.enable_ki_protection
    def emit(self, event: Event) -> None:
        """Tell every observer. Callers test `observers` first, to build no event for nobody."""
        self._undelivered.append(event)
        if len(self._undelivered) > 1:
            return  # an observer caused this one: the others must hear of the cause first
        while self._undelivered:
            for key, observer in tuple(self.observers.items()):
                try:
                    observer(self._undelivered[0])
                except BaseException:  # whatever it is, it must not split a finaliser
                    logger.exception("observer %r raised an exception, and is dropped", observer)
                    self.observers.pop(key, None)
            self._undelivered.popleft()

    def alarm(self, deadline: float, ring: Callable[[], None]) -> int:
        assert self.root.nursery is not None
        return self.alarms.set(self.root.nursery, deadline, ring)
