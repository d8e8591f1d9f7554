"""A tree that far code opens for itself, and the portal through which its spending goes home.

At home an empty tree stands in for the far one. So the rules for a nested tree are the core's
alone, and they hold through any number of places.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Session,
    State,
    Subagent,
    open_session,
    start_subagent,
)
from nursery_guard._places.crossing.blocks import Block
from nursery_guard._places.crossing.call_client import CallClient
from nursery_guard._places.crossing.call_server import PendingCall
from nursery_guard._places.crossing.callers import ThreadCaller, TrioCaller
from nursery_guard._places.crossing.remote_run import RemoteRun
from nursery_guard._places.crossing.wire_messages import Kind, Message
from nursery_guard._places.portals import home_calls
from nursery_guard._places.portals.blocking_portal import BlockingPortal, Driven, as_async, drive
from nursery_guard._places.portals.portal import Portal
from nursery_guard._places.portals.references import AtHome
from nursery_guard._util.enclosure import Room, far_session
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager

# At the far end


def current_portal() -> Portal | BlockingPortal | None:
    """The portal of the session in which this far code runs.

    It is None at home, and inside a tree that the far code has opened for itself.
    """
    session = far_session.get()
    return session.portal if isinstance(session, PortalEnclosure) else None


def set_current_portal(portal: Portal | BlockingPortal, client: CallClient) -> None:
    far_session.set(PortalEnclosure(portal, client))


class PortalEnclosure:
    """The `FarSession` and the `Enclosure` of the trees that one portal's code opens.

    A start and a reservation are plain calls, so they block the far tree until home has answered.
    """

    def __init__(self, portal: Portal | BlockingPortal, client: CallClient) -> None:
        self.portal = portal
        self.session_id = portal.id
        self._identity = as_async(portal)._identity
        self.shares_memory = client.shares_memory
        self._callers_client = client
        self._client = client.without_context()  # the far tree's context means nothing at home

    @protected_asynccontextmanager
    async def enclose(self, stop_spending: Callable[[], None]) -> AsyncIterator[PortalEnclosure]:
        async with self._callers_client.enter(lambda: _TreeCaller(stop_spending), _stand_in):
            yield self

    def includes(self, budget: object) -> bool:
        if not isinstance(budget, Budget if self.shares_memory else AtHome):
            return False
        return bool(self._ask(functools.partial(_includes, budget)))

    def check(self, spawner_id: str) -> None:
        refusal = self._ask(_refusal)
        if refusal is not None:
            refusal.spawner_id = spawner_id
            raise refusal

    def charge(self, usd: float, tokens: int, model: str | None, told: tuple[object, ...]) -> None:
        told = told if self.shares_memory else ()  # no observer is in two processes
        self._client.post(home_calls.Charge.of(usd, tokens, model, nested=True, told=told))

    def reserve(self, usd: float, tokens: int) -> AbstractContextManager[object]:
        request = functools.partial(home_calls.enter, Session.reserve, (usd, tokens), {})
        return Driven(self._client.enter(ThreadCaller, request), drive)

    def expense(
        self, usd: float, tokens: int, overdraw: bool
    ) -> AbstractAsyncContextManager[tuple[Room, ...]]:
        options = {"overdraw": overdraw}
        request = functools.partial(home_calls.enter, _expense, (usd, tokens), options)
        return self._client.enter(TrioCaller, request)

    @property
    def way_home(self) -> Portal:
        """A portal for a service in the far tree, whose calls carry none of that tree's context."""
        return Portal(self._client, self._identity)

    def call_blocking(self, fn: Callable[[Session], Any]) -> Any:
        return self._ask(functools.partial(home_calls.call, fn, (), {}))

    def _ask(self, request: Callable[[PendingCall], Any]) -> Any:
        return drive(self._client.call(ThreadCaller(), request))


class _TreeCaller(TrioCaller):
    def __init__(self, stop_spending: Callable[[], None]) -> None:
        super().__init__()
        self._stop_spending = stop_spending

    def deliver(self, reply: Message) -> None:
        if reply.kind is Kind.USED_UP:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._stop_spending)
            return
        if reply.kind is Kind.REPLY:  # home has let go, even if the tree is still open
            self.interrupt()
        super().deliver(reply)


# At home


@protected
class _TreeBlock(Block):
    def start(self, remote_run: RemoteRun) -> None:
        super().start(remote_run)
        self._pending.inside = None  # calls from the far tree belong to the session itself

    def cancel(self) -> None:
        """A thread hears of a stop only when it calls home, so tell its tree in every case."""
        self._pending.server.send(Message(Kind.STOP, self._pending.request.number))

    escalate = cancel


async def _stand_in(pending: PendingCall) -> bool:
    return await _TreeBlock(pending).hold(_open_stand_in(pending))


@protected_asynccontextmanager
async def _open_stand_in(pending: PendingCall) -> AsyncIterator[None]:
    """Its one idle subagent is there to be cancelled by a hard budget."""

    def report() -> None:
        if not leaving and tree.state is not State.STOPPING:
            pending.server.send(Message(Kind.USED_UP, pending.request.number))

    leaving = False
    async with open_session() as tree:
        pending.server.stand_in = tree
        with contextlib.suppress(BudgetExhaustedError):  # the far tree can start nothing either
            start_subagent(tree, _idle).on_end(report)
        try:
            yield
        finally:
            leaving = True
            for idler in tree.children:
                await _dismiss(idler)


async def _refusal(_: PendingCall) -> BudgetExhaustedError | None:
    """The shield gets a true answer for a session that a hard budget has just stopped."""
    with trio.CancelScope(shield=True):
        async with open_session() as tree:
            try:
                await _dismiss(start_subagent(tree, _idle))
            except BudgetExhaustedError as refusal:
                return refusal
    return None


async def _includes(budget: Any, _: PendingCall) -> bool:
    # Either error means that the budget is the far tree's own, or is no budget.
    with trio.CancelScope(shield=True), contextlib.suppress(RuntimeError, TypeError):
        async with open_session() as without, open_session(budget=budget) as given:
            return given.budgets == without.budgets
    return False


@protected_asynccontextmanager
async def _expense(session: Session, *args: Any, **options: Any) -> AsyncIterator[tuple[Room, ...]]:
    """The `Expense` stays here, since it cannot be pickled."""
    async with session.expense(*args, **options) as expense:
        yield expense.rooms


async def _idle(_: Session) -> None:
    await trio.sleep_forever()


async def _dismiss(idler: Subagent[None]) -> None:
    """Unlike `Subagent.wait`, this leaves the enclosing session its permit."""
    ended = trio.Event()
    idler.on_end(ended.set)
    idler.cancel()
    with trio.CancelScope(shield=True):
        await ended.wait()
