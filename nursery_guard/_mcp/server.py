"""The toolset, as the handlers of an MCP server."""

import collections
import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import trio
from mcp import types
from mcp.server import Server, ServerRequestContext

from nursery_guard import RootSession
from nursery_guard._mcp.calls import Calls
from nursery_guard._mcp.lifetime import reset_when_empty
from nursery_guard.approval import set_approver
from nursery_guard.notices import Notice, inbox_of
from nursery_guard.tools import Toolset

MOST_UNDOABLE = 100

_ADVICE = (
    "Notices of background work come with the result of your next call of any of these tools. "
    "To wait for one piece of work, call task_wait. delegation_list has earlier sessions' results."
)


async def serve(root: RootSession, toolset: Toolset, streams: tuple[Any, Any]) -> None:
    """Serve one client, as the root's agent, until it closes the connection.

    That, or cancelling this, cancels the foreground work. The caller ends the rest of the tree.
    """
    calls = Calls(root, toolset)
    handlers = _Handlers(root, toolset, calls)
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
        await nursery.start(reset_when_empty, root)
        await server.run(*streams, server.create_initialization_options())
        nursery.cancel_scope.cancel()


class _Handlers:
    def __init__(self, root: RootSession, toolset: Toolset, calls: Calls) -> None:
        self._root, self._toolset, self._calls = root, toolset, calls
        self._unseen: list[Notice] = []
        self._undo: collections.OrderedDict[str, Callable[[], None]] = collections.OrderedDict()
        """By request id: what to do if the client turns out to have dropped our answer."""

    async def list_tools(self, ctx: ServerRequestContext, params: object) -> types.ListToolsResult:
        schemas = self._toolset.schemas(self._root, "mcp")
        return types.ListToolsResult(tools=[types.Tool.model_validate(each) for each in schemas])

    async def call_tool(
        self, ctx: ServerRequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        """Cancelling this cancels the call, and leaves the notices for the next."""
        result = await self._calls.handle(ctx.session, params)
        if isinstance(result, types.InputRequiredResult):
            self._if_dropped(ctx, functools.partial(self._calls.abandon, str(result.request_state)))
            return result
        texts = [result.text]
        if notices := self._take_notices():
            self._if_dropped(ctx, lambda: self._unseen.extend(notices))
            texts.append("\n".join(map(str, notices)))
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts], is_error=result.is_error
        )

    async def cancelled(
        self, ctx: ServerRequestContext, params: types.CancelledNotificationParams
    ) -> None:
        """The SDK cancels a request that is open. This is for a cancel that crossed our answer."""
        if undo := self._undo.pop(str(params.request_id), None):
            undo()

    def _if_dropped(self, ctx: ServerRequestContext, undo: Callable[[], None]) -> None:
        self._undo[str(ctx.request_id)] = undo
        if len(self._undo) > MOST_UNDOABLE:
            self._undo.popitem(last=False)

    def _take_notices(self) -> list[Notice]:
        inbox = inbox_of(self._root)
        notices, self._unseen = [*self._unseen, *inbox.drain()], []
        ends = [notice for notice in notices if notice.task_id is not None]
        # An all-complete that was not seen may be out of date, or be there twice.
        all_complete = [notice for notice in notices if notice.task_id is None and not inbox.open]
        return ends + all_complete[:1]
