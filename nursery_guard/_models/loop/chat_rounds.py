"""The model loop's own rounds: ask for a chat completion, run its calls, and ask again."""

from collections.abc import Callable
from typing import Any, Literal

import attrs
import trio

from nursery_guard._metering import BAD_REQUEST
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.context import ContextFitter
from nursery_guard._models.loop.conversation import Conversation, ModelTurn, ToolCall
from nursery_guard._models.loop.loop_errors import ProviderError
from nursery_guard._models.loop.outages import health_of
from nursery_guard._models.loop.requests import FailedForGood, Requester
from nursery_guard._models.loop.routes import Route
from nursery_guard._models.loop.steering import Steering
from nursery_guard._models.loop.turn_policy import FinishedCall
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger
from nursery_guard.events import FellBack


@protected
@attrs.define
class ChatRounds:
    """When a model fails for good, the conversation goes on with the next.

    A run never goes back to an earlier model. The next run starts from the first again.
    """

    steering: Steering
    conversation: Conversation
    system_prompt: str
    models: list[str]
    """The model in use, and then its fallbacks."""
    route_to: Callable[[str], Route]
    """Raises `ProviderError` if the model has no address or key."""
    _fitter: ContextFitter | None = None
    _origin: object = None
    """That of the model which was asked last."""

    model_errors = (ProviderError,)

    def transcript(self) -> list[dict[str, Any]]:
        messages = self.conversation.messages(self._origin)
        return ChatRequest(self.system_prompt, messages=messages).all_messages()

    def begin(self, prompt: str) -> None:
        self.conversation.begin(prompt)

    def tell(self, text: str, kind: Literal["result", "note"] = "note") -> None:
        self.conversation.tell(text, kind)

    async def play(self) -> str:
        policy = self.steering.policy
        while True:
            if news := self.steering.begin_turn():
                self.tell(news)
            turn = await self._ask()
            indexes = self.conversation.add_turn(turn)
            names = [call.name for call in turn.calls]
            refusal = self.steering.take_reply(names, are_calls_cut=turn.are_calls_cut)
            if not turn.calls:
                return turn.text
            if refusal is None:
                policy.take_results(await self._run_calls(turn, indexes))
            else:
                for index in indexes:
                    self.conversation.set_result(index, refusal)

    async def _ask(self) -> ModelTurn:
        limit = self.steering.policy.last_turn_for
        if limit == "turns":
            # Some servers ignore `tool_choice`. Others want the tools that earlier calls name.
            try:
                return await self._reply(ChatRequest(self.system_prompt))
            except ProviderError as error:
                if not (error.status in BAD_REQUEST and "tool" in error.message.lower()):
                    raise
        # A budget's last turn keeps the tools, so that the server's cache keeps it cheap.
        tools = self.steering.toolset.schemas(self.steering.session)
        frame = ChatRequest(
            self.system_prompt, tools, is_last=limit is not None, overdraw=limit == "budget"
        )
        return await self._reply(frame)

    async def _reply(self, frame: ChatRequest) -> ModelTurn:
        """Raises the last model's `ProviderError` if they all fail."""
        steering = self.steering
        while True:
            has_fallback = len(self.models) > 1
            try:
                if self._fitter is None:
                    route = self.route_to(self.models[0])
                    health = health_of(route, steering.session)
                    requester = Requester(steering, route, health, has_fallback)
                    self._fitter = ContextFitter(self.conversation, requester)
                    self._origin = route.origin
                return await self._fitter.reply(frame)
            except FailedForGood as failed:
                error = failed.error
            except ProviderError as raised:
                error = raised
            if not has_fallback:
                raise error
            await self._fall_back(error)

    async def _fall_back(self, error: ProviderError) -> None:
        session, previous = self.steering.session, self.models.pop(0)
        self._fitter = None
        logger.info("going on with %s: %s", self.models[0], error)
        if session.observed:
            event = FellBack(
                session_id=session.id,
                run=session.run,
                previous=previous,
                model=self.models[0],
                error=error.message,
            )
            session.emit(event)
        async with session.waiting():  # restarts a staleness clock that has nearly run out
            pass

    async def _run_calls(self, turn: ModelTurn, indexes: range) -> list[FinishedCall]:
        finished = []

        @protected
        async def run(call: ToolCall, index: int, task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            result = await self.steering.call_tool(call.name, call.arguments)
            text = self.steering.fit_to_read(result.text)
            # This API has no flag for an error.
            self.conversation.set_result(index, f"Error: {text}" if result.is_error else text)
            finished.append(FinishedCall(call.name, call.arguments, result))

        async with trio.open_nursery() as nursery:
            for call, index in zip(turn.calls, indexes, strict=True):
                # Each has a head start on the next, so a last free slot goes to the first asker.
                await nursery.start(run, call, index, name=f"call of {call.name}")
        return finished
