"""Rounds that a pydantic-ai agent plays. Each is one of its runs, with our tools and hooks in it.

A round runs on the asyncio loop, and reaches the `Steering` at home through its portal.
"""

import dataclasses
from typing import Any, Literal

import attrs
import pydantic_ai as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_core import to_json

from nursery_guard import Session, SessionLocal
from nursery_guard._models.loop.steering import Steering
from nursery_guard._models.loop.stream import failure_of_finish
from nursery_guard._models.loop.turn_policy import FinishedCall
from nursery_guard._models.pydantic_ai.gated_model import GatedModel, Unstreamed
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import encodable
from nursery_guard.loop import ProviderError
from nursery_guard.portals import Portal, on_asyncio
from nursery_guard.tools import ToolResult

_NO_LIMITS = ai.UsageLimits(request_limit=None)
"""pydantic-ai's default of 50 requests would come before a larger `max_turns`."""


@attrs.define
class KeptMessages:
    """The messages of one session. However a round ends, they are fit to send again.

    Home and the asyncio loop take turns with them, and never use them at the same time.
    """

    messages: list[ai.ModelMessage] = attrs.Factory(list)
    untold: list[str] = attrs.Factory(list)
    """Prompts and news that may not be among the messages yet. They open the next round."""

    def keep(self, messages: list[ai.ModelMessage], run_id: str) -> None:
        """Take the messages with which a round has ended. It may have been stopped at any point."""
        told = "\n".join(
            str(part.content)
            for message in messages
            for part in message.parts
            if message.run_id == run_id and isinstance(part, ai.UserPromptPart)
        )
        self.untold = [text for text in self.untold if text not in told]
        if not messages:
            return
        self.messages = list(messages)
        last = self.messages[-1]
        if isinstance(last, ai.ModelResponse) and (last.tool_calls or last.state == "suspended"):
            # With this state, pydantic-ai answers the open calls itself before the next prompt.
            self.messages[-1] = dataclasses.replace(last, state="interrupted")


@attrs.define
class AgentRounds:
    agent: AbstractAgent[Any, Any]
    deps: object
    instructions: str
    history: KeptMessages
    steering: Steering
    unstreamed: Unstreamed = attrs.Factory(dict)
    _latest_news: str = ""

    model_errors = (ProviderError, ai.AgentRunError, ai.FallbackExceptionGroup)

    @protected
    async def answer(self, prompt: str, is_running: SessionLocal[bool]) -> str:
        """Cancelling this cancels the round, and leaves background work running."""
        history = self.history
        messages, untold = history.messages, list(history.untold)
        try:
            return (await self.steering.answer(self, prompt, is_running)).text
        except ai.ModelRequestRejectedError:
            if not self.steering.policy.has_replied:
                # The prompt may be the cause, and would fail the next run too.
                history.messages, history.untold = messages, [*untold, self._latest_news]
            raise

    def begin(self, prompt: str) -> None:
        self.tell(prompt)

    def tell(self, text: str, kind: Literal["result", "note"] = "note") -> None:
        self.history.untold.append(encodable(text))

    @protected
    async def play(self) -> str:
        output = await on_asyncio(self._play)(self.steering.session)
        return self.steering.fit_to_keep(output)

    async def _play(self, portal: Portal) -> str:
        history, supervision = self.history, _Supervision(portal, self)
        run = None
        try:
            async with self.agent.iter(
                "\n\n".join(filter(None, history.untold)),
                message_history=history.messages,
                instructions=self.instructions,
                deps=self.deps,
                usage_limits=_NO_LIMITS,
                capabilities=[supervision],
                infer_name=False,
            ) as run:
                node = run.next_node
                while not self.agent.is_end_node(node):
                    if self.agent.is_call_tools_node(node):
                        node = await supervision.act_on_reply(run, node)
                    else:
                        node = await run.next(node)
                    portal.heartbeat()
        finally:
            if run is not None:
                history.keep(run.all_messages(), run.run_id)
        assert run.result is not None
        output = run.result.output
        return output if isinstance(output, str) else to_json(output).decode()

    # What a round calls at home

    @protected
    def begin_turn(self, session: Session) -> str:
        self._latest_news = self.steering.begin_turn()
        self.tell(self._latest_news)  # in case a cancel comes before it is among the messages
        return self._latest_news

    @protected
    def take_reply(self, session: Session, calls: list[str], are_calls_cut: bool) -> str | None:
        return self.steering.take_reply(calls, are_calls_cut=are_calls_cut)

    @protected
    def take_results(self, session: Session, calls: list[FinishedCall]) -> None:
        self.steering.policy.take_results(calls)

    @protected
    async def call_tool(self, session: Session, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self.steering.call_tool(name, arguments)


@dataclasses.dataclass
class _Supervision(AbstractCapability[Any]):
    """All that we add to the agent for one round."""

    portal: Portal
    rounds: AgentRounds
    _output_tools: set[str] = dataclasses.field(default_factory=set)
    """A call of one of these is the model's answer."""
    _our_results: dict[str | None, ToolResult] = dataclasses.field(default_factory=dict)
    """What our tools gave in this turn, by the id of the call."""

    def get_ordering(self) -> CapabilityOrdering:
        """The gate goes next to the model, so that it sees only requests that are really sent."""
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return GatedModel(model, self.portal, self.rounds.steering, self.rounds.unstreamed)

    def get_toolset(self) -> ai.ToolsetFunc[Any]:
        return self._tools_on_offer

    async def _tools_on_offer(self, ctx: ai.RunContext[Any]) -> ai.FunctionToolset[Any]:
        """Called for each turn, since the offer changes as subagents are started."""
        steering = self.rounds.steering
        schemas = await self.portal.call(steering.toolset.schemas, "anthropic")
        tools = [self._tool(schema) for schema in schemas]
        return ai.FunctionToolset(tools, max_retries=steering.policy.max_turns)

    def _tool(self, schema: dict[str, Any]) -> ai.Tool[Any]:
        name = schema["name"]

        async def call(ctx: ai.RunContext[Any], /, **arguments: Any) -> str:
            result: ToolResult = await self.portal.call(self.rounds.call_tool, name, arguments)
            self._our_results[ctx.tool_call_id] = result
            text = self.rounds.steering.fit_to_read(result.text)
            if result.is_error:
                raise ai.ToolFailed(text)
            return text

        description, parameters = schema["description"], schema["input_schema"]
        return ai.Tool.from_schema(call, name, description, parameters, takes_ctx=True)

    async def before_model_request(
        self, ctx: ai.RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        news = await self.portal.call(self.rounds.begin_turn)
        if news:
            ctx.enqueue(news)
        if self.rounds.steering.policy.last_turn_for is not None:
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
        self.rounds.history.untold = []  # the model has read all that it was told
        parameters = request_context.model_request_parameters
        self._output_tools.update(tool.name for tool in parameters.output_tools)
        return response

    async def act_on_reply(
        self, run: ai.AgentRun[Any, Any], node: ai.CallToolsNode[Any, Any]
    ) -> Any:
        """Put a reply that the agent has accepted to the turn policy. Returns the next node."""
        response = node.model_response
        are_calls_cut = response.finish_reason == "length" and bool(response.tool_calls)
        calls = [
            call
            for call in response.tool_calls
            if are_calls_cut or call.tool_name not in self._output_tools
        ]
        names = [call.tool_name for call in calls]
        refusal = await self.portal.call(self.rounds.take_reply, names, are_calls_cut)
        if not are_calls_cut:
            _check_is_whole(response)
        if refusal is not None:
            results = [
                ai.ToolReturnPart(call.tool_name, refusal, call.tool_call_id)
                for call in response.tool_calls
            ]
            return await run.next(ai.ModelRequestNode(ai.ModelRequest(results)))

        self._our_results.clear()
        following = await run.next(node)
        if calls and isinstance(following, ai.ModelRequestNode):
            parts = following.request.parts
            finished = [self._finished(call, following.request) for call in calls]
            following.request.parts = [self._fit_to_read(part) for part in parts]
            await self.portal.call(self.rounds.take_results, finished)
        return following

    def _finished(self, call: ai.ToolCallPart, request: ai.ModelRequest) -> FinishedCall:
        result = self._our_results.get(call.tool_call_id)
        if result is None:
            # What a tool shows beside its result, such as a screenshot, is in a part with no id.
            contents = [
                getattr(part, "content", None)
                for part in request.parts
                if getattr(part, "tool_call_id", call.tool_call_id) == call.tool_call_id
            ]
            result = ToolResult(to_json(contents, bytes_mode="base64", fallback=repr).decode())
        return FinishedCall(call.tool_name, call.args_as_json_str(), result)

    def _fit_to_read(self, part: ai.ModelRequestPart) -> ai.ModelRequestPart:
        """Treat what the agent's own tools gave as we treat our results."""
        if not isinstance(part, ai.ToolReturnPart | ai.UserPromptPart):
            return part
        content = self._fit_content(part.content)
        return part if content is part.content else dataclasses.replace(part, content=content)

    def _fit_content(self, content: Any) -> Any:
        """Returns the same object if nothing in it has to change. Files are left as they are."""
        if isinstance(content, list | tuple):
            items = [self._fit_content(item) for item in content]
            is_same = all(new is old for new, old in zip(items, content, strict=True))
            return content if is_same else items
        if isinstance(content, ai.BinaryContent | ai.FileUrl):
            return content
        text = content
        if not isinstance(content, str):
            text = to_json(content, bytes_mode="base64", fallback=repr).decode()
        fit = self.rounds.steering.fit_to_read(text)
        return content if fit == text else fit


def _check_is_whole(response: ai.ModelResponse) -> None:
    """pydantic-ai would take whatever text had come for the answer."""
    reason = response.finish_reason or (response.provider_details or {}).get("finish_reason")
    if reason in (None, "tool_call") or (reason == "error" and not response.text):
        return  # pydantic-ai asks again for a reply that failed before it began
    failure = failure_of_finish(str(reason).lower())
    if failure is not None:
        raise ProviderError(f"{response.model_name} failed: {failure.why}")
