"""What a tree takes from the session inside which it is opened, so that spending counts upward.

- If the session is in the same thread, its budgets simply cover the tree.
- If a place such as `in_process` started the code, the place provides an `Enclosure`.
- In any other thread that has a copy of the session's context, `_OtherThread` is the enclosure.
"""

import contextlib
import threading
from collections.abc import AsyncIterator, Callable

import attrs
import trio
from trio.lowlevel import ParkingLot

from nursery_guard._core import spending
from nursery_guard._core.accounting.budget import (
    ENCLOSING_TREE,
    NOTHING,
    WHOLE_TREE,
    Amount,
    Budget,
    BudgetScope,
    check_fits,
    check_not_used_up,
    lack_of_room,
    rooms_without_holds,
)
from nursery_guard._core.run import Run
from nursery_guard._core.session import RootSession, calling_session
from nursery_guard._util.checks import check_type
from nursery_guard._util.enclosure import Enclosure, Room, far_session
from nursery_guard._util.interrupts import protected_asynccontextmanager


@protected_asynccontextmanager
async def nested(session: RootSession) -> AsyncIterator[Run | None]:
    """Put a root that is about to open under the caller's session, if there is one.

    Yields:
        The run of that session, if it is in this thread.
    """
    root, tree = session._run, session._run.tree
    around, far = calling_session(), far_session.get()
    outer = None
    if around is not None and around._run.tree.thread is not None:
        session._enclosing = around
        if around._run.tree.thread == threading.get_ident():
            outer = around._run
        elif far is None:
            far = _OtherThread(around._run)
    enclosing: contextlib.AbstractAsyncContextManager[Enclosure | None] = contextlib.nullcontext()
    if outer is not None:
        enclosing = contextlib.nullcontext(outer.tree.enclosure)
        tree.inherit_observers(outer.tree)
    elif far is not None:
        enclosing = far.enclose(root.stop_spending)

    async with enclosing as tree.enclosure:
        root.budget_scopes = () if outer is None else _seen_from_inside(outer)
        budget = root.own_budget
        if budget is not None and spending.is_covered_by(root, budget):
            root.own_budget = None
        elif budget is not None:
            check_type("budget", budget, Budget)
            root.budget_scopes = (BudgetScope(budget, root.id, WHOLE_TREE), *root.budget_scopes)

        previous = far_session.get()
        far_session.set(None)
        try:
            yield outer
        finally:
            far_session.set(previous)


def _seen_from_inside(outer: Run) -> tuple[BudgetScope, ...]:
    return tuple(
        attrs.evolve(scope, words=ENCLOSING_TREE) if scope.words == WHOLE_TREE else scope
        for scope in outer.budget_scopes
    )


class _OtherThread:
    """The enclosure of a tree in a thread that no place started.

    The session's own thread may be blocked until this one ends, so nothing here waits for it.
    That is why an estimate is not held there, and an expense waits only for this tree's others.
    """

    def __init__(self, outer: Run) -> None:
        self.session_id = outer.id
        self._outer = outer
        self._scopes = _seen_from_inside(outer)
        self._lock = threading.RLock()
        self._on_the_way = NOTHING
        """Charges that the session's thread has yet to record."""
        self._estimates: list[Amount] = []
        """Those of this tree's open expenses."""
        self._settled = ParkingLot()

    @protected_asynccontextmanager
    async def enclose(self, stop_spending: Callable[[], None]) -> AsyncIterator["_OtherThread"]:
        token = trio.lowlevel.current_trio_token()

        def stop() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(stop_spending)

        for scope in self._scopes:
            scope.budget._stoppers[stop] = None
        try:
            yield self
        finally:
            for scope in self._scopes:
                del scope.budget._stoppers[stop]

    def includes(self, budget: object) -> bool:
        return spending.is_covered_by(self._outer, budget)

    def check(self, spawner_id: str, hard_only: bool = False) -> None:
        with self._lock:
            check_not_used_up(self._scopes, spawner_id, hard_only=hard_only, more=self._on_the_way)
        if self._outer.tree.enclosure is not None and not hard_only:
            self._outer.tree.enclosure.check(spawner_id)

    def charge(self, usd: float, tokens: int, model: str | None, told: tuple[object, ...]) -> None:
        amount = Amount.of(usd, tokens)

        def record() -> None:
            with self._lock:
                self._on_the_way -= amount
                spending.pass_up(self._outer, amount, model, told)

        with self._lock:
            self._on_the_way += amount
        with contextlib.suppress(trio.RunFinishedError):  # nobody is left to count it
            self._outer.tree.token.run_sync_soon(record)

    def reserve(self, usd: float, tokens: int) -> contextlib.nullcontext[None]:
        with self._lock:
            check_fits(self._scopes, self._outer.id, self._on_the_way + Amount.of(usd, tokens))
        return contextlib.nullcontext()

    @protected_asynccontextmanager
    async def expense(
        self, usd: float, tokens: int, overdraw: bool
    ) -> AsyncIterator[tuple[Room, ...]]:
        estimate = Amount.of(usd, tokens)
        while True:
            self.check(self._outer.id, hard_only=overdraw)
            rooms = self._rooms(estimate, sum(self._estimates, NOTHING))
            if not self._estimates or lack_of_room(rooms, self._outer.id, estimate) is None:
                break
            await self._settled.park()
        self._estimates.append(estimate)
        try:
            yield rooms
        finally:
            self._estimates.remove(estimate)
            self._settled.unpark_all()

    def _rooms(self, estimate: Amount, taken: Amount) -> tuple[Room, ...]:
        """`taken` is what the budgets do not know of, from the trees further in."""
        further_out = self._outer.tree.enclosure
        with self._lock:
            taken += self._on_the_way
            own = spending.reservations.get()
            rooms = tuple(rooms_without_holds(self._scopes, estimate, own, taken))
            if isinstance(further_out, _OtherThread):
                rooms += further_out._rooms(estimate, taken)
        return rooms
