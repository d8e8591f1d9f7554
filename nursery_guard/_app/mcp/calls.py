"""Tool calls, and the questions for the person that arise while they run.

Up to protocol 2025-11-25 a server asks the client whenever it likes. From 2026-07-28 it can only
answer a request with a question, and the client then sends that request again with the reply. So a
call runs once, in a task of its own, and each of its requests only waits for it.
"""

import contextvars
import itertools
import math
import secrets
from collections.abc import Callable
from typing import Any

import attrs
import trio
from mcp import types
from mcp.server.session import ServerSession
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from nursery_guard import RootSession
from nursery_guard._app.mcp.delivery import PAGE_ROOM
from nursery_guard._delegation.tools import page_room
from nursery_guard._util.interrupts import protected
from nursery_guard.approval import Answer, Request, status_line
from nursery_guard.tools import ToolResult, Toolset

PROGRESS_EVERY = 10
"""Seconds."""
GRACE = 60
"""For how many seconds a call outlives a question with which the client has not come back."""
MOST_ROUNDS = 10
"""The official clients fail a call that brings more questions than this."""
MOST_PARKED = 100

_KEY = "approval"
_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {
        "answer": {"type": "string", "title": "Answer", "enum": [each.value for each in Answer]},
        "note": {
            "type": "string",
            "title": "Note",
            "description": "The agent gets it with a Deny.",
        },
    },
    "required": ["answer"],
}
_UNKNOWN = ToolResult(
    "This continues no call that the server knows, so nothing was done. Make the call afresh.",
    is_error=True,
)
_ABANDONED = ToolResult(
    "The call was stopped, because a question to the person went unanswered for too long.",
    is_error=True,
)


@attrs.define(eq=False)
class _Call:
    name: str
    arguments: dict[str, object]
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    result: ToolResult | None = None
    attended: bool = False
    """Whether a request is waiting for it."""
    rounds: int = 0


@attrs.define(eq=False)
class _Question:
    text: str
    origin: _Call | None
    """The call that asks, or that started the asker's branch of the tree."""
    sent: bool = False
    reply: object = None
    replied: trio.Event = attrs.Factory(trio.Event)


_origin: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("origin", default=None)


@protected
class Calls:
    """The calls of one client, and the approver that asks it."""

    def __init__(
        self,
        root: RootSession,
        toolset: Toolset,
        reply_within: float | None,
        on_dropped: Callable[[ToolResult], None],
    ) -> None:
        self._root = root
        self._toolset = toolset
        self._reply_within = reply_within
        self._on_dropped = on_dropped
        """Takes a result that was ready too late for its request, which had been cancelled."""
        self._client: ServerSession | None = None
        self._question: _Question | None = None
        """Approval puts one at a time."""
        self._parked: dict[str, tuple[_Call, _Question]] = {}
        """The calls between two requests, each under the token that went out with its question."""
        self._news = trio.lowlevel.ParkingLot()

    async def handle(
        self, client: ServerSession, params: types.CallToolRequestParams
    ) -> ToolResult | types.InputRequiredResult:
        """Start or continue a call, and wait for its result or for a question to carry.

        Cancelling this cancels the call, whose task then sees any foreground child out.
        """
        self._client = client
        if params.request_state is None:
            call = _Call(params.name, params.arguments or {})
            self._root.start_soon(self._run, call)
        else:
            resumed = self._resume(params.request_state, params)
            if resumed is None:
                return _UNKNOWN
            call = resumed
        call.attended = True
        try:
            return await self._attend(call, client)
        except BaseException:
            self._drop(call)
            raise
        finally:
            call.attended = False
            self._news.unpark_all()

    async def _run(self, call: _Call) -> None:
        _origin.set(call)
        page_room.set(PAGE_ROOM)
        result = _ABANDONED
        with call.scope:
            result = await self._toolset.call(
                self._root, call.name, call.arguments, reply_within=self._reply_within
            )
        call.result = result
        if call.scope.cancel_called:
            self._on_dropped(result)
        self._news.unpark_all()

    def _drop(self, call: _Call) -> None:
        """No request will take this call's result."""
        if call.result is not None and not call.scope.cancel_called:
            self._on_dropped(call.result)
        call.scope.cancel()

    async def _attend(
        self, call: _Call, client: ServerSession
    ) -> ToolResult | types.InputRequiredResult:
        reports = itertools.count(1)
        due = trio.current_time() + PROGRESS_EVERY
        while call.result is None:
            question = self._question_for(call)
            if question is not None and _can_elicit(client):
                return self._park(call, question)
            with trio.move_on_at(due) as silence:
                await self._news.park()
            if silence.cancelled_caught:
                await client.report_progress(next(reports), message=status_line(self._root) or None)
                due = trio.current_time() + PROGRESS_EVERY
        return call.result

    async def ask(self, request: Request) -> str:
        """The approver. Cancelling this withdraws the question: a later reply changes nothing."""
        client, origin = self._client, _origin.get()
        if client is None or not _can_elicit(client):
            return "This MCP client cannot put questions to the person."
        if client.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return _answer_in(await client.elicit_form(request.question, _FORM))
        if origin is not None and origin.result is None and origin.rounds >= MOST_ROUNDS:
            return "One call can put no more questions to the person."
        self._question = question = _Question(request.question, origin)
        self._news.unpark_all()
        try:
            await question.replied.wait()
        finally:
            self._question = None
        return _answer_in(question.reply)

    def _question_for(self, call: _Call) -> _Question | None:
        """A question goes with its own call if a request is waiting for that, else with any."""
        question = self._question
        if question is None or question.sent or call.rounds >= MOST_ROUNDS:
            return None
        origin = question.origin
        return question if origin is None or origin is call or not origin.attended else None

    def _park(self, call: _Call, question: _Question) -> types.InputRequiredResult:
        # Between requests there is none to cancel, so only time shows that the client has given up.
        patience = self._toolset.config.approval_timeout
        call.scope.deadline = (
            math.inf if patience is None else trio.current_time() + patience + GRACE
        )
        call.rounds += 1
        question.sent = True
        if len(self._parked) >= MOST_PARKED:
            self.abandon(next(iter(self._parked)))
        token = secrets.token_urlsafe()
        self._parked[token] = call, question
        form = types.ElicitRequestFormParams(message=question.text, requested_schema=_FORM)
        return types.InputRequiredResult(
            input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=token
        )

    def _resume(self, token: str, params: types.CallToolRequestParams) -> _Call | None:
        if token not in self._parked:
            return None
        call, question = self._parked[token]
        if (params.name, params.arguments or {}) != (call.name, call.arguments):
            return None
        del self._parked[token]
        call.scope.deadline = math.inf
        question.reply = (params.input_responses or {}).get(_KEY)
        question.replied.set()
        return call

    def abandon(self, token: str) -> None:
        """Cancel the call that is parked under this token, and free its question for another."""
        if token in self._parked:
            call, question = self._parked.pop(token)
            self._drop(call)
            if question.origin is not call or call.result is not None:  # else it goes with the call
                question.sent = False
                self._news.unpark_all()


def _can_elicit(session: ServerSession) -> bool:
    """A client that names no mode has forms, which were the only one at first."""
    modes = session.client_capabilities.elicitation if session.client_capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _answer_in(reply: object) -> str:
    if not isinstance(reply, types.ElicitResult) or reply.action != "accept" or not reply.content:
        return Answer.DENY
    answer, note = str(reply.content.get("answer") or Answer.DENY), reply.content.get("note")
    # The note never stands alone, or one that read "Allow once" would be taken for the answer.
    return f"{answer}: {note}" if note and answer == Answer.DENY else answer
