"""One run of the loop: from a prompt, turn by turn, to an answer."""

import attrs
import trio

from nursery_guard import Session
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable
from nursery_guard.loop._conversation import Conversation
from nursery_guard.loop._errors import LoopError, TurnLimitError
from nursery_guard.loop._repetition import Repetition
from nursery_guard.loop._requests import Asker
from nursery_guard.loop._stream import ToolCall
from nursery_guard.notices import Notice, inbox_of
from nursery_guard.tools import Toolset

_WRAP_UP = "The budget is used up. Call no more tools, and give your answer now with what you have."
_ANSWER_AGAIN = "Only your last message is returned, so when you are done, give the whole answer."
_LAST_RESULTS = 10
_OUT_OF_BUDGET = "The model was stopped, because the budget is used up."


@attrs.frozen
class Turns:
    session: Session
    toolset: Toolset
    conversation: Conversation
    asker: Asker
    keys: Keys
    system_prompt: str
    unread: list[str] = attrs.Factory(list)
    """The ids in notices that no call has named since."""

    async def take(self) -> str:
        """Cancelling this cancels the request or the calls, and leaves background work running."""
        inbox, budget, repetition = inbox_of(self.session), self.session.budget, Repetition()
        most, turns, answer = self.toolset.config.max_turns, 0, ""
        if budget is not None and budget.used_up:
            raise LoopError(_OUT_OF_BUDGET)
        while budget is None or not budget.used_up:
            self._deliver(inbox.drain())
            text, calls = await self._ask()
            places = self.conversation.add_reply(text, calls)
            if calls:
                if (turns := turns + 1) == most:  # nobody would read their results
                    raise TurnLimitError(
                        f"The model was stopped unfinished after {most} of {most} turns."
                    )
                if warning := repetition.check(await self._run(calls, places)):
                    self.conversation.tell(warning)
                continue
            # Waiting costs no turn. It is bounded all the same, by the work that turns started.
            answer = text if text.strip() else answer
            if not (notices := await inbox.receive()):
                return answer
            self._deliver(notices)
            self.conversation.tell(_ANSWER_AGAIN)
        if budget.hard:
            raise LoopError(_OUT_OF_BUDGET)
        return await self._wrap_up()

    async def _wrap_up(self) -> str:
        """One last turn, with the results that it can no longer ask for."""
        while notices := await inbox_of(self.session).receive():
            self._deliver(notices)
        for id in self.unread[-_LAST_RESULTS:]:
            result = await self.toolset.call(self.session, "delegation_read", {"id": id})
            if result.text.startswith("<task "):  # else this toolset lacks the tool
                self.conversation.tell(result.text)
        self.conversation.tell(_WRAP_UP)
        text, calls = await self._ask(last=True)
        self.conversation.add_reply(text, calls)
        if calls:
            raise LoopError(_OUT_OF_BUDGET)
        return text

    async def _ask(self, last: bool = False) -> tuple[str, list[ToolCall]]:
        system = {"role": "system", "content": encodable(self.system_prompt)}
        request: dict[str, object] = {"messages": [system, *self.conversation.messages]}
        if tools := self.toolset.schemas(self.session):  # servers refuse an empty list
            request |= {"tools": tools, "tool_choice": "none"} if last else {"tools": tools}
        stream, hide = await self.asker.ask(**request), self.keys.hide
        calls = [ToolCall(c.id, hide(c.name), hide(c.arguments)) for c in stream.calls()]
        return hide(stream.text()), calls

    async def _run(self, calls: list[ToolCall], places: list[int]) -> list[tuple[ToolCall, str]]:
        results = []

        async def run(call: ToolCall, place: int, task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            result = await self.toolset.call(self.session, call.name, call.arguments)
            # This API has no flag for an error.
            text = ("Error: " if result.is_error else "") + self.keys.hide(result.text)
            self.conversation.set_result(place, text)
            results.append((call, text))
            self.unread[:] = [id for id in self.unread if id not in call.arguments]
            self.session.heartbeat()

        async with trio.open_nursery() as nursery:
            for call, place in zip(calls, places, strict=True):
                # Each has a head start on the next, so a last free slot goes to the first asker.
                await nursery.start(run, call, place, name=f"call of {call.name}")
        return results

    def _deliver(self, notices: list[Notice]) -> None:
        self.unread.extend(notice.task_id for notice in notices if notice.task_id)
        if notices:
            self.conversation.tell(self.keys.hide("\n".join(map(str, notices))))
