"""Starting a subagent or a monitor, and asking the person if a limit is in the way."""

import functools
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import attrs
import trio

from nursery_guard import (
    Grant,
    RootSession,
    Session,
    Subagent,
    SubagentConcurrencyError,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._util.checks import check_callable, check_seconds, check_type
from nursery_guard._util.text import one_line
from nursery_guard.approval._request import Answer, Approver, Request
from nursery_guard.approval._tree_state import Desk, desk_of
from nursery_guard.approval._words import MARKER, split_description, split_prompt
from nursery_guard.events import Event

T = TypeVar("T")
Work = Callable[[Session, str], Awaitable[T]]

logger = logging.getLogger("nursery_guard")

_HOW_TO_ASK = {
    "subagent": f'with "{MARKER} <why>" as the first line of the prompt',
    "monitor": f'with "{MARKER} <why> | <description>" as the description',
}


@attrs.frozen(kw_only=True)
class Asked(Event):
    """A question is about to be put. This session is the asker."""

    gate: str
    count: int
    limit: int
    task: str
    reason: str


@attrs.frozen(kw_only=True)
class Answered(Event):
    """The question is closed, once for each `Asked`. With no `answer`, the asker was cancelled."""

    gate: str
    answer: Answer | None
    note: str


class DeniedError(SubagentConcurrencyError):
    """The request to pass the limit was denied. `note` says why, if anything does."""

    def __init__(self, refusal: SubagentConcurrencyError, note: str) -> None:
        vars(self).update(vars(refusal))
        self.note = note
        words = (
            "Your request to pass this limit was denied. Do not ask again.",
            note,
            str(refusal),
        )
        self.args = (" ".join(filter(None, words)),)


def set_approver(
    root: RootSession, approver: Approver | None, *, timeout: float | None = 300
) -> None:
    """Choose who judges this tree's requests. No answer within `timeout` is a denial."""
    check_type("root", root, RootSession)
    if approver is not None:
        check_callable("approver", approver)
    if timeout is not None:
        check_seconds("timeout", timeout)
    desk = desk_of(root)
    desk.approver, desk.timeout = approver, timeout


async def ask_to_spawn(parent: Session, fn: Work[T], prompt: str, **options: Any) -> T:
    """Like `spawn_subagent(parent, fn, prompt)`, but the prompt may give a reason to pass a limit.

    Cancelling this withdraws its question, or cancels its child.
    """
    check_callable("fn", fn)
    began = False

    @functools.wraps(fn)
    def run(session: Session, task: str) -> Awaitable[T]:
        nonlocal began
        began = True
        return fn(session, task)

    appeal = _Appeal(parent, "subagent", prompt)
    while True:
        try:
            return await spawn_subagent(parent, run, appeal.task, grant=appeal.grant(), **options)
        except SubagentConcurrencyError as refusal:
            if began:
                raise  # the child's own, which it did not catch
            await appeal.make(refusal)


async def ask_to_start(
    parent: Session,
    fn: Work[T],
    prompt: str,
    *,
    resume: Subagent[Any] | None = None,
    **options: Any,
) -> Subagent[T]:
    """The same for `start_subagent`, or for `resume_subagent` if given a child to `resume`.

    If this is cancelled, nothing has started.
    """
    appeal = _Appeal(parent, "subagent", prompt)
    if resume is None:
        return await appeal.start(start_subagent, (parent, fn), options)
    appeal.fresh = False
    return await appeal.start(resume_subagent, (parent, resume, fn), options)


async def ask_to_monitor(
    parent: Session, fn: Work[T], description: str, **options: Any
) -> Subagent[T]:
    """The same for `start_monitor`. If this is cancelled, nothing has started."""
    appeal = _Appeal(parent, "monitor", description)
    return await appeal.start(start_monitor, (parent, fn), options)


class _Appeal:
    """One start's way past the limits. What was allowed lives only here, so no other can use it."""

    def __init__(self, parent: Session, kind: Literal["subagent", "monitor"], text: str) -> None:
        check_type("parent", parent, Session)
        check_type("prompt" if kind == "subagent" else "description", text, str)
        self.parent, self.kind, self.desk = parent, kind, desk_of(parent)
        self.reason, self.task = (split_prompt if kind == "subagent" else split_description)(text)
        self.fresh = kind == "subagent"
        """Whether the start counts against `tree`."""
        self.allowed: list[SubagentConcurrencyError] = []

    def grant(self) -> Grant | None:
        return self.parent.root.grant(*self.allowed) if self.allowed else None

    async def start(
        self,
        starter: Callable[..., Subagent[Any]],
        args: tuple[object, ...],
        options: dict[str, Any],
    ) -> Subagent[Any]:
        await trio.lowlevel.cancel_shielded_checkpoint()
        while True:
            # This does not yield, so the next in the queue finds an allowed start already counted.
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                return starter(*args, self.task, grant=self.grant(), **options)
            except SubagentConcurrencyError as refusal:
                await self.make(refusal)

    async def make(self, refusal: SubagentConcurrencyError) -> None:
        """Return if the start is worth trying again, and raise if it is not."""
        if self.desk.approver is None:
            raise refusal
        if not self.reason:
            how = _HOW_TO_ASK[self.kind]
            refusal.args = (f"{refusal} If it cannot wait, ask the person: call again {how}.",)
            raise refusal
        self._request(refusal)  # what is already denied need not queue
        async with self.parent.waiting(), self.desk.turn:
            if (request := self._request(refusal)) is None:
                return
            answer, note = await _ask(self.parent, self.desk, request)
            if answer is Answer.ALLOW_ONCE:
                self.allowed.append(refusal)
            elif answer is Answer.LIFT:
                self.desk.set_limit(self.parent.root, refusal.gate, None)
            else:
                self.desk.deny(request, note)
                raise DeniedError(refusal, note) from None

    def _request(self, refusal: SubagentConcurrencyError) -> Request | None:
        """The question as things stand now, if it is still worth asking."""
        parent, gate = self.parent, refusal.gate
        stats, limits = parent.statistics(), parent.limits
        count, limit = getattr(stats, gate.replace("breadth", "running")), getattr(limits, gate)
        if limit is None or count < limit:
            return None
        if self.fresh and stats.started >= (limits.tree or math.inf):
            return None  # the next try meets that refusal first
        if self.kind == "subagent" and parent.budget is not None and parent.budget.used_up:
            self.allowed.append(refusal)  # only to reach the budget's refusal, which is final
            return None
        request = Request(
            kind=self.kind,
            gate=gate,
            count=count,
            limit=limit,
            task=self.task,
            reason=self.reason,
            asker_id=parent.id,
            path=_path(parent),
        )
        if (note := self.desk.standing_denial(request)) is not None:
            raise DeniedError(refusal, note) from None
        return request


def _path(session: Session | None) -> list[str]:
    return [] if session is None else [*_path(session.parent), session.name]


async def _ask(asker: Session, desk: Desk, request: Request) -> tuple[Answer, str]:
    where: dict[str, Any] = {"session_id": asker.id, "run": asker.run, "gate": request.gate}
    if asker.observed:
        count, limit = request.count, request.limit
        asker.emit(
            Asked(**where, count=count, limit=limit, task=request.task, reason=request.reason)
        )
    answer, note = None, ""
    try:
        answer, note = await _hear(desk, request)
        return answer, note
    finally:
        if asker.observed:
            asker.emit(Answered(**where, answer=answer, note=note))


async def _hear(desk: Desk, request: Request) -> tuple[Answer, str]:
    with trio.move_on_after(math.inf if desk.timeout is None else desk.timeout):
        try:
            reply = Answer.DENY if desk.approver is None else await desk.approver(request)
            check_type("an approver's answer", reply, str)
        except Exception:
            logger.exception("the approver failed, which is a denial")
            return Answer.DENY, "The person could not be asked."
        for answer in Answer:
            if reply.strip().casefold() == answer.casefold():
                return answer, ""
        return Answer.DENY, f'The answer was: "{one_line(reply, 2000)}"' if reply.strip() else ""
    return Answer.DENY, "Nobody answered in time."
