"""A client's own subagents, as sessions of a real tree.

Each subagent or monitor of the client has a stand-in: a session that does no work, but holds its
slot and pays for its requests. The client names a subagent in two ways: by the tool call that asks
for it, and by an id of its own once it runs. None stands for the client's main conversation.

Invariants:

- The tree alone counts. This file only starts and ends sessions.
- A stand-in leaves once its end has been reported and nothing holds it. An open request holds it,
  and so does a start that it has asked for and a child that still works.
- Reports may be repeated, late or out of order. Only a new request takes back a reported end.
"""

from __future__ import annotations

import contextvars
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

import attrs
import trio

from nursery_guard import (
    NurseryGuardError,
    Session,
    State,
    Subagent,
    resume_subagent,
    start_subagent,
)
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.text import one_line
from nursery_guard.approval import Answer, Request, ask_to_monitor, ask_to_start


class ClientSubagentError(NurseryGuardError):
    """The client reported that one of its subagents failed."""


@attrs.define(eq=False)
class _StandIn:
    parent: _StandIn | None
    name: str = "subagent"
    is_monitor: bool = False
    agent: str | None = None
    """The client's id for it, once it is known to have started."""
    outcome: State | None = None
    holds: int = 0
    requests: int = 0
    handle: Subagent[None] | None = None
    may_leave: trio.Event = attrs.Factory(trio.Event)

    @protected
    async def run(self, session: Session, prompt: str = "") -> None:
        await self.may_leave.wait()
        if self.outcome is State.FAILED and session.state is not State.STOPPING:
            raise ClientSubagentError("The client reported that it failed.")
        if self.outcome is State.CANCELLED:
            session.cancel()

    def end(self, outcome: State) -> None:
        self.outcome = self.outcome or outcome
        self.leave_if_free()

    def leave_if_free(self) -> None:
        if self.outcome is not None and not self.holds:
            self.may_leave.set()


@attrs.define(eq=False)
class _Call:
    """A tool call that asks for a subagent or a monitor."""

    stand_in: _StandIn | None = None
    """None if the call was over before it was asked about."""
    refusal: NurseryGuardError | None = None
    question: str | None = None
    has_started: bool = False
    is_over: bool = False
    replied: trio.Event = attrs.Factory(trio.Event)
    answered: trio.Event = attrs.Factory(trio.Event)
    decided: trio.Event = attrs.Factory(trio.Event)
    deciding: trio.CancelScope = attrs.Factory(trio.CancelScope)


_deciding: contextvars.ContextVar[_Call] = contextvars.ContextVar("the call being decided")


async def ask_in_client(request: Request) -> str:
    """An approver that has the client put the question. If the subagent starts, that is a yes."""
    call = _deciding.get()
    call.question = request.question
    call.replied.set()
    await call.answered.wait()
    return Answer.ALLOW_ONCE if call.has_started else Answer.DENY


@protected
class SubagentMirror:
    """Keeps the sessions under `session` in step with what a client reports."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._calls: dict[str, _Call] = {}
        self._agents: dict[str, _StandIn] = {}
        self._seated: dict[_StandIn, Subagent[None]] = {}
        self._one_left = trio.lowlevel.ParkingLot()

    def between_requests(self) -> list[str]:
        """The ids of those that may have ended unheard: they have a slot, and no request open."""
        quiet = (each for each in self._seated if each.outcome is None and not each.requests)
        return [each.agent for each in quiet if each.agent is not None]

    def would_guess(self, agent: str, parent: str | None) -> bool:
        """Whether `paying` would now have to choose between several calls for this subagent."""
        has_had_slot = agent in self._agents and self._agents[agent].handle is not None
        return not has_had_slot and len(self._reserved(self._known(parent))) > 1

    async def admit(
        self, call_id: str, parent: str | None, name: str, prompt: str, *, is_monitor: bool = False
    ) -> str | None:
        """Decide on a tool call. If this is cancelled, the call is over.

        Args:
            call_id: The client's id for the call.
            parent: The subagent that makes the call.
            name: For traces and views.
            prompt: The job, or a monitor's description. It may give a reason to pass a limit.
            is_monitor: Whether the call starts a monitor.

        Returns:
            None if the call may go on. Under `ask_in_client`, it may instead be a question, and
            the client must let the call go on only if the person agrees.

        Raises:
            NurseryGuardError: The refusal, worded for the model.
        """
        await self.settle()
        call = self._calls.get(call_id)
        if call is None:
            # A monitor's stand-in would end with its owner's, while the monitor may go on.
            above = None if is_monitor else self._known(parent)
            session = self._hold(above)
            stand_in = _StandIn(above, one_line(name, 80), is_monitor)
            call = _Call(stand_in)
            try:
                session.start_soon(self._decide, call, stand_in, session, prompt)
            except NurseryGuardError:
                self._let_go(above)
                raise
            self._calls[call_id] = call
        try:
            await call.replied.wait()
        except trio.Cancelled:
            self.end_call(call_id)
            raise
        if call.refusal is not None:
            raise call.refusal
        return call.question

    async def bind(self, call_id: str, agent: str) -> None:
        """Note that this call has started that subagent or monitor."""
        call = self._call(call_id)
        if call.stand_in is None or not call.replied.is_set():
            return
        is_news, call.has_started = not call.has_started, True
        call.answered.set()
        await call.decided.wait()
        own = self._take(agent, call.stand_in.parent, call.stand_in)
        own.leave_if_free()  # its end may have been reported first
        for other in self._calls.values() if is_news else ():
            if other.stand_in is own and not other.has_started:  # an earlier guess was wrong
                other.stand_in, call.stand_in = call.stand_in, own
        if call.stand_in.agent is None:  # the subagent was heard of first, and has its own slot
            call.stand_in.end(State.CANCELLED)

    def end_call(self, call_id: str) -> None:
        """Note that a tool call is over. If it has started nothing, its slot comes free."""
        call = self._call(call_id)
        call.is_over = True
        if call.question is None:
            call.deciding.cancel()
        call.answered.set()
        is_being_bound = call.has_started and not call.decided.is_set()
        if call.stand_in is not None and call.stand_in.agent is None and not is_being_bound:
            call.stand_in.end(State.CANCELLED)

    def end_calls(self, parent: str | None) -> None:
        """Note that all the tool calls of this subagent are over."""
        above = self._known(parent)
        for call_id, call in self._calls.items():
            if call.stand_in is not None and call.stand_in.parent is above and not call.is_over:
                self.end_call(call_id)

    def end(self, agent: str, outcome: State = State.COMPLETED) -> None:
        """Note that a subagent or a monitor has completed, failed or been cancelled."""
        self.end_calls(agent)
        self._agents[agent].end(outcome)

    def end_all(self) -> None:
        """Note that nothing is running in the client."""
        for call_id in self._calls:
            self.end_call(call_id)
        for stand_in in self._seated:
            stand_in.end(State.CANCELLED)

    async def settle(self) -> None:
        """Wait until the slots of those that are leaving are free. That takes no time."""
        await trio.lowlevel.checkpoint()
        while any(
            stand_in.may_leave.is_set() or handle.state is State.STOPPING
            for stand_in, handle in self._seated.items()
        ):
            await self._one_left.park()

    @protected_asynccontextmanager
    async def paying(self, agent: str | None, parent: str | None = None) -> AsyncIterator[Session]:
        """Give the session of the subagent that makes a request, for the length of the request.

        A subagent that no call was bound to takes the slot of its parent's oldest open call. With
        no such call it is admitted here, and one that has ended is resumed.

        Raises:
            NurseryGuardError: It does not fit.
        """
        await self.settle()
        if agent is None:
            yield self.session
            return
        stand_in = self._take(agent, self._known(parent))
        session = self._hold(stand_in)
        stand_in.outcome = None
        stand_in.requests += 1
        try:
            self.session.heartbeat()
            yield session
        finally:
            stand_in.requests -= 1
            self._let_go(stand_in)

    def _call(self, call_id: str) -> _Call:
        if call_id not in self._calls:
            self._calls[call_id] = _Call()
            self._calls[call_id].replied.set()
        return self._calls[call_id]

    def _known(self, agent: str | None) -> _StandIn | None:
        if agent is None:
            return None
        return self._agents.setdefault(agent, _StandIn(None, agent=agent))

    def _take(self, agent: str, parent: _StandIn | None, best: _StandIn | None = None) -> _StandIn:
        """The subagent's stand-in. If it never had a slot, it gets one that a call has reserved."""
        known = self._agents.setdefault(agent, _StandIn(None, agent=agent))
        if known.handle is not None:
            return known
        reserved = self._reserved(parent, best is not None and best.is_monitor)
        if not reserved:
            known.parent = None if parent is None or parent.handle is None else parent
            return known
        taken = self._agents[agent] = best if best in reserved else reserved[0]
        taken.agent, taken.outcome = agent, known.outcome
        return taken

    def _reserved(self, parent: _StandIn | None, is_monitor: bool = False) -> list[_StandIn]:
        """Those that a call has given a slot, and that no subagent has taken yet."""
        return [
            each
            for each in self._seated
            if each.agent is None and each.outcome is None
            if each.parent is parent and each.is_monitor == is_monitor
        ]

    async def _decide(self, call: _Call, stand_in: _StandIn, parent: Session, prompt: str) -> None:
        _deciding.set(call)
        start = ask_to_monitor if stand_in.is_monitor else partial(ask_to_start, stale_after=None)
        try:
            with call.deciding:
                self._seat(stand_in, await start(parent, stand_in.run, prompt, name=stand_in.name))
                stand_in.leave_if_free()
        except NurseryGuardError as refusal:
            call.refusal = refusal
        finally:
            self._let_go(stand_in.parent)
            call.replied.set()
            call.decided.set()

    def _hold(self, stand_in: _StandIn | None) -> Session:
        """Keep it from leaving until `_let_go`. If it has no slot, it and those above get one."""
        if stand_in is None:
            return self.session
        if stand_in not in self._seated:
            parent = self._hold(stand_in.parent)
            start = partial(start_subagent, parent)
            if stand_in.handle is not None:
                start = partial(resume_subagent, parent, stand_in.handle)
            try:
                self._seat(stand_in, start(stand_in.run, name=stand_in.name, stale_after=None))
            finally:
                self._let_go(stand_in.parent)
        stand_in.holds += 1
        assert stand_in.handle is not None
        return stand_in.handle.session

    def _let_go(self, stand_in: _StandIn | None) -> None:
        if stand_in is not None:
            stand_in.holds -= 1
            stand_in.leave_if_free()

    def _seat(self, stand_in: _StandIn, handle: Subagent[None]) -> None:
        stand_in.handle, stand_in.may_leave = handle, trio.Event()
        self._seated[stand_in] = handle
        self._hold(stand_in.parent)
        handle.on_end(partial(self._unseat, stand_in))
        capacity = self.session.capacity
        if capacity is not None and capacity.total is not None and not handle.state.ended:
            handle.session.start_soon(_do_without_permit, handle.session, stand_in.may_leave)

    def _unseat(self, stand_in: _StandIn) -> None:
        with suppress(NurseryGuardError):  # a failure that nobody collects would be logged
            self._seated.pop(stand_in).result_nowait()
        self._let_go(stand_in.parent)
        self._one_left.unpark_all()


@protected
async def _do_without_permit(session: Session, may_leave: trio.Event) -> None:
    """A client never says that a parent waits, so its child could queue for ever for the permit."""
    async with session.waiting():
        await may_leave.wait()
