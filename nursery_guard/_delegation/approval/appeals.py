"""Starting a subagent or a monitor, and asking the person if a limit is in the way."""

import functools
import math
import re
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
from nursery_guard._delegation.approval.approval_request import Answer, Approver, Request
from nursery_guard._delegation.approval.tree_state import ApprovalState, state_of
from nursery_guard._util.checks import check_callable, check_seconds, check_type
from nursery_guard._util.interrupts import await_user, call_user, protected
from nursery_guard._util.logs import log_failure
from nursery_guard._util.text import one_line
from nursery_guard.events import Event

T = TypeVar("T")
Work = Callable[[Session, str], Awaitable[T]]

MARKER = "Over-limit reason:"
_MARKED = re.compile(rf"[\s\ufeff]*+{MARKER}")
_FIRST_LINE = re.compile(r"([^\r\n]*)(?:\s*[\r\n])?")
_HOW_TO_ASK = {
    "subagent": f'with "{MARKER} <why>" as the first line of the prompt',
    "monitor": f'with "{MARKER} <why> | <description>" as the description',
}


@attrs.frozen(kw_only=True)
class Asked(Event):
    """A question is about to be put to the person. This session is the asker.

    The fields are those of the `Request`.
    """

    gate: str
    count: int
    limit: int
    task: str
    reason: str


@attrs.frozen(kw_only=True)
class Answered(Event):
    """The question is closed, once for each `Asked`."""

    gate: str
    """The limit that was asked about."""
    answer: Answer | None
    """The person's answer, or None if the asker was cancelled first."""
    note: str
    """For a denial, what the model is told of the reason."""


class DeniedError(SubagentConcurrencyError):
    """The request to pass the limit was denied.

    A denial stands for ten minutes, for that asker, limit and task. After three, it covers any
    task of that asker.

    Attributes:
        note: Why, if the person said so, or if nobody could answer. It is also in the message.
    """

    def __init__(self, refusal: SubagentConcurrencyError, note: str) -> None:
        vars(self).update(vars(refusal))
        self.note = note
        words = (
            "Your request to pass this limit was denied. Do not ask again.",
            note,
            str(refusal),
        )
        self.args = (" ".join(filter(None, words)),)


@protected
def set_approver(
    root: RootSession, approver: Approver | None, *, timeout: float | None = 300
) -> None:
    """Choose who judges this tree's requests to pass `breadth`, `live` or `monitors`.

    Questions are put one at a time. A queued question is dropped if a slot has come free, or the
    limit was lifted. An open question holds up no other spawn, and no abort.

    Args:
        root: The tree's root.
        approver: An async function from a `Request` to an `Answer`, or to other text, which is a
            denial with that note. An approver that raises has denied. With None, nobody is asked.
        timeout: The seconds after which no answer is a denial, or None to wait for ever.
    """
    check_type("root", root, RootSession)
    if approver is not None:
        check_callable("approver", approver)
    if timeout is not None:
        check_seconds("timeout", timeout)
    state = state_of(root)
    state.approver, state.timeout = approver, timeout


@protected
async def ask_to_spawn(parent: Session, fn: Work[T], prompt: str, **options: Any) -> T:
    """Like `spawn_subagent(parent, fn, prompt)`, but the prompt may give a reason to pass a limit.

    Under the limit, nobody is asked. At the limit, a prompt whose first line is
    `Over-limit reason: <why>` goes to the tree's approver. The asker is `waiting` meanwhile. An
    allowance admits this start alone, and every gate runs again after it, so a start that finds
    both `breadth` and `live` full asks twice.

    Cancelling this withdraws its question, or cancels its child.

    Args:
        parent: The session that asks.
        fn: Called as `fn(session, prompt)`, with the reason taken off the prompt.
        prompt: The child's job, perhaps after a reason.
        **options: For `spawn_subagent`.

    Raises:
        DeniedError: The person said no, or did not answer.
        SpawnRefusedError: A limit said no, and nobody was asked. If a reason would have helped,
            the message says how to give one.
    """
    check_callable("fn", fn)
    began = False

    @functools.wraps(fn)
    def run(session: Session, task: str) -> Awaitable[T]:
        nonlocal began
        began = True
        return call_user(fn, session, task)

    appeal = _Appeal(parent, "subagent", prompt)
    while True:
        try:
            return await spawn_subagent(parent, run, appeal.task, grant=appeal.grant(), **options)
        except SubagentConcurrencyError as refusal:
            if began:
                raise  # the child's own, which it did not catch
            await appeal.make(refusal)


@protected
async def ask_to_start(
    parent: Session,
    fn: Work[T],
    prompt: str,
    *,
    resume: Subagent[Any] | None = None,
    **options: Any,
) -> Subagent[T]:
    """Like `ask_to_spawn`, but start the child in the background, and return its handle.

    If this is cancelled, nothing has started.

    Args:
        parent: The session that asks.
        fn: Called as `fn(session, prompt)`, with the reason taken off the prompt.
        prompt: The child's job, perhaps after a reason.
        resume: A child to give another run, in place of starting a new one.
        **options: For `start_subagent` or `resume_subagent`.

    Raises:
        SpawnRefusedError: A limit said no. If the person was asked, it is a `DeniedError`.
    """
    appeal = _Appeal(parent, "subagent", prompt)
    if resume is None:
        return await appeal.start(start_subagent, (parent, fn), options)
    appeal.fresh = False
    return await appeal.start(resume_subagent, (parent, resume, fn), options)


@protected
async def ask_to_monitor(
    parent: Session, fn: Work[T], description: str, **options: Any
) -> Subagent[T]:
    """Like `ask_to_start`, but for a monitor. If this is cancelled, nothing has started.

    Args:
        parent: The session that asks.
        fn: Called as `fn(session, description)`, with the reason taken off the description.
        description: What to watch for. To give a reason, write
            `Over-limit reason: <why> | <description>`. It is split at the last bar, and with no
            bar the text serves as both.
        **options: For `start_monitor`.
    """
    appeal = _Appeal(parent, "monitor", description)
    return await appeal.start(start_monitor, (parent, fn), options)


def split_prompt(prompt: str) -> tuple[str, str]:
    """The reason for passing a limit, which is empty if there is none, and the rest."""
    if marked := _MARKED.match(prompt):
        line = _FIRST_LINE.match(prompt, marked.end())
        assert line is not None
        return line[1].strip(), prompt[line.end() :]
    return "", prompt


def split_description(description: str) -> tuple[str, str]:
    """The same, for a monitor."""
    if marked := _MARKED.match(description):
        reason, bar, rest = description[marked.end() :].rpartition("|")
        return (reason if bar else rest).strip(), rest.strip()
    return "", description


class _Appeal:
    """One start's way past the limits. What was allowed lives only here, so no other can use it."""

    def __init__(self, parent: Session, kind: Literal["subagent", "monitor"], text: str) -> None:
        check_type("parent", parent, Session)
        check_type("prompt" if kind == "subagent" else "description", text, str)
        self.parent, self.kind, self.state = parent, kind, state_of(parent)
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
        if self.state.approver is None:
            raise refusal
        if not self.reason:
            how = _HOW_TO_ASK[self.kind]
            refusal.args = (f"{refusal} If it cannot wait, ask the person: call again {how}.",)
            raise refusal
        self._request(refusal)  # what is already denied need not queue
        async with self.parent.waiting(), self.state.turn:
            if (request := self._request(refusal)) is None:
                return
            answer, note = await _ask(self.parent, self.state, request)
            if answer is Answer.ALLOW_ONCE:
                self.allowed.append(refusal)
            elif answer is Answer.LIFT:
                self.state.set_limit(self.parent.root, refusal.gate, None)
            else:
                self.state.deny(request, note)
                raise DeniedError(refusal, note) from None

    def _request(self, refusal: SubagentConcurrencyError) -> Request | None:
        """The question as things stand now, if it is still worth asking."""
        parent, gate = self.parent, refusal.gate
        stats, limits = parent.statistics(), parent.limits
        count = stats.running if gate == "breadth" else getattr(stats, gate)
        limit = getattr(limits, gate)
        if limit is None or count < limit:
            return None
        if self.fresh and stats.started >= (limits.tree or math.inf):
            return None  # the next try meets that refusal first
        if self.kind == "subagent" and any(budget.used_up for budget in parent.budgets):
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
        if (note := self.state.standing_denial(request)) is not None:
            raise DeniedError(refusal, note) from None
        return request


def _path(session: Session | None) -> list[str]:
    return [] if session is None else [*_path(session.parent), session.name]


async def _ask(asker: Session, state: ApprovalState, request: Request) -> tuple[Answer, str]:
    where: dict[str, Any] = {"session_id": asker.id, "run": asker.run, "gate": request.gate}
    if asker.observed:
        count, limit = request.count, request.limit
        asker.emit(
            Asked(**where, count=count, limit=limit, task=request.task, reason=request.reason)
        )
    answer, note = None, ""
    try:
        answer, note = await _hear(state, request)
        return answer, note
    finally:
        if asker.observed:
            asker.emit(Answered(**where, answer=answer, note=note))


async def _hear(state: ApprovalState, request: Request) -> tuple[Answer, str]:
    with trio.move_on_after(math.inf if state.timeout is None else state.timeout):
        try:
            reply = (
                Answer.DENY if state.approver is None else await await_user(state.approver, request)
            )
            check_type("an approver's answer", reply, str)
        except Exception as error:
            log_failure(error, "the approver failed, which is a denial")
            return Answer.DENY, "The person could not be asked."
        for answer in Answer:
            if reply.strip().casefold() == answer.casefold():
                return answer, ""
        return Answer.DENY, f'The answer was: "{one_line(reply, 2000)}"' if reply.strip() else ""
    return Answer.DENY, "Nobody answered in time."
