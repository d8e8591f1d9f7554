"""The model loop's own rounds: ask for a chat completion, run its calls, and ask again."""

from typing import Literal

import attrs
import trio

from nursery_guard._metering import BAD_REQUEST
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.conversation import Conversation, ModelTurn, ToolCall
from nursery_guard._models.loop.fallbacks import Models
from nursery_guard._models.loop.loop_errors import ProviderError
from nursery_guard._models.loop.steering import Steering
from nursery_guard._models.loop.turn_policy import FinishedCall
from nursery_guard._util.interrupts import protected


@protected
@attrs.frozen
class ChatRounds:
    steering: Steering
    conversation: Conversation
    models: Models
    system_prompt: str

    model_errors = (ProviderError,)

    def tell(self, text: str, kind: Literal["result", "note"] = "note") -> None:
        self.conversation.tell(text, kind)

    async def play(self) -> str:
        policy = self.steering.policy
        while True:
            if news := self.steering.begin_turn():
                self.tell(news)
            turn = await self._ask()
            places = self.conversation.add_turn(turn)
            names = [call.name for call in turn.calls]
            refusal = self.steering.take_reply(names, are_calls_cut=turn.are_calls_cut)
            if not turn.calls:
                return turn.text
            if refusal is None:
                policy.take_results(await self._run_calls(turn, places))
            else:
                for place in places:
                    self.conversation.set_result(place, refusal)

    async def _ask(self) -> ModelTurn:
        limit = self.steering.policy.last_turn_for
        if limit == "turns":
            # Some servers ignore `tool_choice`. Others want the tools that earlier calls name.
            try:
                return await self.models.reply(ChatRequest(self.system_prompt))
            except ProviderError as error:
                if not (error.status in BAD_REQUEST and "tool" in error.message.lower()):
                    raise
        # A budget's last turn keeps the tools, so that the server's cache keeps it cheap.
        tools = self.steering.toolset.schemas(self.steering.session)
        frame = ChatRequest(
            self.system_prompt, tools, is_last=limit is not None, overdraw=limit == "budget"
        )
        return await self.models.reply(frame)

    async def _run_calls(self, turn: ModelTurn, places: range) -> list[FinishedCall]:
        finished = []

        @protected
        async def run(call: ToolCall, place: int, task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            result = await self.steering.call_tool(call.name, call.arguments)
            text = self.steering.fit_to_read(result.text)
            # This API has no flag for an error.
            self.conversation.set_result(place, f"Error: {text}" if result.is_error else text)
            finished.append(FinishedCall(call.name, call.arguments, result))

        async with trio.open_nursery() as nursery:
            for call, place in zip(turn.calls, places, strict=True):
                # Each has a head start on the next, so a last free slot goes to the first asker.
                await nursery.start(run, call, place, name=f"call of {call.name}")
        return finished
