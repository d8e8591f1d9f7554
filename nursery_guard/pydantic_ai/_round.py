"""One run of the pydantic-ai agent, on the asyncio loop, with our tools and hooks in it."""

import dataclasses
from typing import Any

import attrs
import pydantic_ai as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_core import to_json

from nursery_guard.portals import Portal, on_asyncio
from nursery_guard.pydantic_ai._gated_model import GatedModel, Gateway
from nursery_guard.pydantic_ai._steering import NoMoreTurns, Steering
from nursery_guard.tools import ToolResult

_NO_LIMITS = ai.UsageLimits(request_limit=None)
"""pydantic-ai's default of 50 requests would come before a larger `max_turns`."""


@attrs.frozen
class Rounds:
    agent: AbstractAgent[Any, Any]
    deps: object
    instructions: str
    steering: Steering
    gateway: Gateway

    async def play(self) -> str:
        """From home: give the agent all that it has not been told, and return its output."""
        return await on_asyncio(self._play)(self.steering.session)

    async def _play(self, portal: Portal) -> str:
        history = self.steering.history
        run = None
        try:
            async with self.agent.iter(
                "\n\n".join(filter(None, history.untold)),
                message_history=history.messages,
                instructions=self.instructions,
                deps=self.deps,
                usage_limits=_NO_LIMITS,
                capabilities=[_Supervision(portal, self.steering, self.gateway)],
                infer_name=False,
            ) as run:
                node = run.next_node
                while not self.agent.is_end_node(node):
                    node = await run.next(node)
                    portal.heartbeat()
        finally:
            if run is not None:
                history.keep(run.all_messages(), run.run_id)
        assert run.result is not None
        output = run.result.output
        return output if isinstance(output, str) else to_json(output).decode()


@dataclasses.dataclass
class _Supervision(AbstractCapability[Any]):
    """All that we add to the agent for one round."""

    portal: Portal
    steering: Steering
    gateway: Gateway

    def get_ordering(self) -> CapabilityOrdering:
        """The gate goes next to the model, so that it sees only requests that are really sent."""
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return GatedModel(model, self.portal, self.gateway, overdraw=self.steering.overdraw)

    def get_toolset(self) -> ai.ToolsetFunc[Any]:
        return self._tools_on_offer

    async def _tools_on_offer(self, ctx: ai.RunContext[Any]) -> ai.FunctionToolset[Any]:
        """Called for each turn, since the offer changes as subagents are started."""
        schemas = await self.portal.call(self.steering.toolset.schemas, "anthropic")
        tools = [self._tool(schema) for schema in schemas]
        return ai.FunctionToolset(tools, max_retries=self.steering.max_turns)

    def _tool(self, schema: dict[str, Any]) -> ai.Tool[Any]:
        name = schema["name"]

        async def call(**arguments: Any) -> str:
            result: ToolResult = await self.portal.call(self.steering.call_tool, name, arguments)
            self.portal.heartbeat()
            if result.is_error:
                raise ai.ToolFailed(result.text)
            return result.text

        return ai.Tool.from_schema(call, name, schema["description"], schema["input_schema"])

    async def before_model_request(
        self, ctx: ai.RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        news = await self.portal.call(self.steering.begin_turn)
        if news:
            ctx.enqueue(news)
        if self.steering.is_last:
            settings = request_context.model_settings or {}
            request_context.model_settings = {**settings, "tool_choice": "none"}
        return request_context

    async def after_model_request(
        self,
        ctx: ai.RunContext[Any],
        *,
        request_context: ModelRequestContext,
        response: ai.ModelResponse,
    ) -> ai.ModelResponse:
        self.steering.note_reply()
        answering = {tool.name for tool in request_context.model_request_parameters.output_tools}
        calls_a_tool = any(call.tool_name not in answering for call in response.tool_calls)
        if self.steering.is_last and calls_a_tool:
            raise NoMoreTurns
        return response
