"""The toolset, as the handlers of an MCP server."""

import functools
import importlib.metadata
import math
from typing import Any, NoReturn

import trio
from mcp import types
from mcp.server import Server, ServerRequestContext

from nursery_guard import RootSession, events
from nursery_guard._app.mcp.calls import Calls
from nursery_guard._app.mcp.delivery import Delivery
from nursery_guard._util.interrupts import protected
from nursery_guard.approval import set_approver
from nursery_guard.tools import ToolResult, Toolset

EMPTY_FOR = 600
"""Seconds."""

_SPENT = {
    "tree": "Tree limit reached: {} of {} subagents have been started.",
    "resumes": "Resume limit reached: tasks have been continued {} of {} times.",
}
_MORE_NOTICES = "More notices are waiting. They come with the result of your next call."
_ADVICE = (
    "Notices of background work come with the result of your next call of any of these tools. "
    "To wait for one piece of work, call task_wait. delegation_list has earlier sessions' results."
)


@protected
async def serve(
    root: RootSession, toolset: Toolset, streams: tuple[Any, Any], reply_within: float | None = None
) -> None:
    """Serve one client, as the root's agent, until it closes the connection.

    That, or cancelling this, cancels the foreground work. The caller ends the rest of the tree.
    """
    delivery = Delivery(root)
    calls = Calls(root, toolset, reply_within, on_dropped=delivery.not_seen)
    handlers = _Handlers(root, toolset, calls, delivery)
    set_approver(root, calls.ask, timeout=toolset.config.approval_timeout)
    server = Server(
        "nursery-guard",
        version=importlib.metadata.version("nursery-guard"),
        instructions=f"{toolset.instructions(root)} {_ADVICE}",
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
    )
    server.add_notification_handler(
        "notifications/cancelled", types.CancelledNotificationParams, handlers.cancelled
    )
    async with trio.open_nursery() as nursery:
        await nursery.start(_reset_when_empty, root)
        await server.run(*streams, server.create_initialization_options())
        nursery.cancel_scope.cancel()


@protected
class _Handlers:
    def __init__(
        self, root: RootSession, toolset: Toolset, calls: Calls, delivery: Delivery
    ) -> None:
        self._root = root
        self._toolset = toolset
        self._calls = calls
        self._delivery = delivery

    async def list_tools(self, ctx: ServerRequestContext, params: object) -> types.ListToolsResult:
        schemas = self._toolset.schemas(self._root, "mcp")
        return types.ListToolsResult(tools=[types.Tool.model_validate(each) for each in schemas])

    async def call_tool(
        self, ctx: ServerRequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        """Cancelling this cancels the call, and leaves the notices for the next."""
        result = await self._calls.handle(ctx.session, params)
        if isinstance(result, types.InputRequiredResult):
            abandon = functools.partial(self._calls.abandon, str(result.request_state))
            self._delivery.answered(ctx.request_id, undo=abandon)
            return result

        texts = [_text_of(result)]
        notices = self._delivery.take_notices(beside=texts[0])
        send_again = functools.partial(self._delivery.not_seen, result, notices)
        self._delivery.answered(ctx.request_id, undo=send_again)
        if notices:
            texts.append("\n".join(map(str, notices)))
        if self._delivery.has_more():
            texts.append(_MORE_NOTICES)
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts], is_error=result.is_error
        )

    async def cancelled(
        self, ctx: ServerRequestContext, params: types.CancelledNotificationParams
    ) -> None:
        self._delivery.cancelled(params.request_id)


def _text_of(result: ToolResult) -> str:
    """A tree's own refusal says that waiting will not help. Here it does."""
    spent = result._spent
    if spent is None:
        return result.text
    return (
        f"{_SPENT[spent.what].format(spent.used, spent.limit)} The count starts afresh once no "
        f"subagent has run for {EMPTY_FOR // 60} minutes. Until then, do the work yourself."
    )


@protected
async def _reset_when_empty(
    root: RootSession, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> NoReturn:
    """Begin a new count each time the tree has stayed empty. Cancelling this leaves the count.

    A server runs for days, so the count bounds one spell of work and not all of them.
    """
    timer = trio.CancelScope()

    def follow(event: events.Event) -> None:
        if isinstance(event, events.Admitted | events.Ended):
            timer.deadline = math.inf if event.live or event.monitors else event.time + EMPTY_FOR

    with root.observe(follow):
        task_status.started()
        while True:
            with timer:
                await trio.sleep_forever()
            timer = trio.CancelScope()
            root.reset_started()
