"""One run of the loop: from a prompt, turn by turn, to an answer."""

import re
from contextlib import suppress
from typing import Any, NoReturn

import attrs
import trio

from nursery_guard import BudgetExhaustedError, Session
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard.loop._body import ChatRequest
from nursery_guard.loop._completion import Stop
from nursery_guard.loop._conversation import Conversation, ModelTurn, ToolCall
from nursery_guard.loop._errors import LoopError, OutputError, ProviderError, TurnLimitError
from nursery_guard.loop._failures import BAD_REQUEST
from nursery_guard.loop._fallbacks import Models
from nursery_guard.loop._output_type import InvalidAnswer, OutputType
from nursery_guard.loop._repetition import WAITS, Repetition
from nursery_guard.loop._unread import Unread
from nursery_guard.notices import Notice, inbox_of
from nursery_guard.tools import ToolResult, Toolset

MOST_FREE_TURNS = 1000
"""Turns of one run that `max_turns` does not count. It makes the number of requests finite."""
MOST_REPAIRS = 2

FINISH_NOW = "Call no more tools, and give your answer now with what you have."
ANSWER_AGAIN = "Only your last message is returned, so when you are done, give the whole answer."
_EMPTY = "Your reply was empty. Give your answer."
_NOT_RUN = "This call was not carried out, because you have no turns left."
OUT_OF_BUDGET = "The model was stopped, because the budget is used up."

_NOTICE_TAG = re.compile("<(?=/?task-notification)", re.IGNORECASE)


@attrs.frozen
class FinalAnswer:
    text: str
    value: Any
    stop: Stop


@protected
@attrs.define(kw_only=True)
class Turns:
    session: Session
    toolset: Toolset
    conversation: Conversation
    models: Models
    keys: Keys
    system_prompt: str
    max_turns: int
    output: OutputType | None

    _counted: int = 0
    _free: int = 0
    _repairs: int = 0
    _begun: bool = False
    _answered: bool = False
    """Whether the model has given an answer, which late news may have reopened."""
    _asking_again: bool = False
    """Whether the last reply was empty, and the model has been told so."""
    _last_said: str = ""
    _unread: Unread = attrs.Factory(Unread)
    _repetition: Repetition = attrs.Factory(Repetition)

    async def take(self) -> FinalAnswer:
        """Cancelling this cancels the request or the calls, and leaves background work running."""
        try:
            return await self._take_turns()
        except BudgetExhaustedError as refusal:
            if refusal.budget_of is None:  # a quota's cap allows no last turn
                raise over_the_cap(refusal) from refusal
        return await self._end_for_budget()

    async def _take_turns(self) -> FinalAnswer:
        while not any(budget.used_up for budget in self.session.budgets):
            if self._counted >= self.max_turns:
                await self._end_for_turns()
            self._deliver(inbox_of(self.session).drain())
            try:
                turn = await self._ask(self._frame())
            except ProviderError:
                if not (self._asking_again and self._answered):
                    raise
                turn = ModelTurn("")  # it has given an answer, and nothing since
            if turn.calls:
                await self._use_tools(turn)
                continue
            answer = await self._take_answer(turn)
            if answer is not None:
                return answer
            self._count_turn(free=True)
        return await self._end_for_budget()

    def _frame(self, *, is_last: bool = False, overdraw: bool = False) -> ChatRequest:
        tools = self.toolset.schemas(self.session)
        return ChatRequest(self.system_prompt, tools, is_last=is_last, overdraw=overdraw)

    async def _ask(self, frame: ChatRequest) -> ModelTurn:
        turn = await self.models.reply(frame)
        self._begun = True
        if turn.text.strip():
            self._last_said = turn.text
        if turn.calls or turn.text.strip():
            self._asking_again = False
        return turn

    def _count_turn(self, free: bool) -> None:
        if free and self._free < MOST_FREE_TURNS:
            self._free += 1
        else:
            self._counted += 1

    def _deliver(self, notices: list[Notice]) -> None:
        self._unread.note_notices(notices)
        if notices:
            self.conversation.tell(self.keys.hide("\n".join(map(str, notices))))

    # A turn without calls

    async def _take_answer(self, turn: ModelTurn) -> FinalAnswer | None:
        """Returns None if the model has been told something that needs another turn."""
        self.conversation.add_turn(turn)
        is_empty = not turn.text.strip()
        self._answered |= not is_empty
        # Nothing may be awaited between an empty inbox and the return, or a message could slip in.
        notices = await inbox_of(self.session).receive()
        if notices:
            self._deliver(notices)
            self.conversation.tell(ANSWER_AGAIN)
            self._asking_again = False
            return None
        if is_empty and not self._asking_again:
            self.conversation.tell(_EMPTY)
            self._asking_again = True
            return None
        if not self._last_said:
            raise LoopError("The model gave an empty answer, twice.")
        try:
            return self._answer("done")
        except InvalidAnswer as fault:
            if self._repairs == MOST_REPAIRS:
                raise OutputError(f"The model's answer is still not valid: {fault}") from None
            self._repairs += 1
            self.conversation.tell(f"That does not fit the schema: {fault}\nGive it again, whole.")
            return None

    def _answer(self, stop: Stop) -> FinalAnswer:
        text = self._last_said
        return FinalAnswer(text, text if self.output is None else self.output.parse(text), stop)

    # A turn with calls

    async def _use_tools(self, turn: ModelTurn) -> None:
        may_be_free = any(call.name in WAITS for call in turn.calls)
        if self._counted + 1 >= self.max_turns and not may_be_free:
            self._decline_calls(turn)
            self._count_turn(free=False)
            return

        results = await self._run_calls(turn)
        self._count_turn(free=any(result.waited for _, result in results))
        warning = self._repetition.check(results)
        if warning is not None:
            self.conversation.tell(warning)

    def _decline_calls(self, turn: ModelTurn) -> None:
        for place in self.conversation.add_turn(turn):
            self.conversation.set_result(place, _NOT_RUN)

    async def _run_calls(self, turn: ModelTurn) -> list[tuple[ToolCall, ToolResult]]:
        results = []

        @protected
        async def run(call: ToolCall, place: int, task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            result = await self.toolset.call(self.session, call.name, call.arguments)
            self.conversation.set_result(place, self._shown(result))
            results.append((call, result))
            self._unread.note_result(result)
            self.session.heartbeat()

        places = self.conversation.add_turn(turn)
        async with trio.open_nursery() as nursery:
            for call, place in zip(turn.calls, places, strict=True):
                # Each has a head start on the next, so a last free slot goes to the first asker.
                await nursery.start(run, call, place, name=f"call of {call.name}")
        return results

    def _shown(self, result: ToolResult) -> str:
        """Notices share a message with results, so a result must not be able to forge one."""
        text = _NOTICE_TAG.sub("&lt;", self.keys.hide(result.text))
        return f"Error: {text}" if result.is_error else text  # this API has no flag for an error

    # Last turns

    async def _end_for_turns(self) -> NoReturn:
        await self._announce_last_turn("You have no turns left.")
        with suppress(ProviderError):  # the limit is the cause, and what was said is kept
            self._decline_calls(await self._ask_without_tools())
        most = self.max_turns
        raise TurnLimitError(f"The model was stopped unfinished after {most} of {most} turns.")

    async def _ask_without_tools(self) -> ModelTurn:
        """Some servers ignore `tool_choice`. Others want the tools that earlier calls name."""
        try:
            return await self._ask(ChatRequest(self.system_prompt))
        except ProviderError as error:
            if not (error.status in BAD_REQUEST and "tool" in error.message.lower()):
                raise
        return await self._ask(self._frame(is_last=True))

    async def _end_for_budget(self) -> FinalAnswer:
        if not self._begun or any(each.hard and each.used_up for each in self.session.budgets):
            raise LoopError(OUT_OF_BUDGET)
        inbox = inbox_of(self.session)
        while inbox.open:
            self._deliver(await inbox.receive())
        await self._announce_last_turn("The budget is used up.")
        try:
            # The tools stay in the request, so that the server's cache keeps this turn cheap.
            turn = await self._ask(self._frame(is_last=True, overdraw=True))
        except BudgetExhaustedError as refusal:
            raise over_the_cap(refusal) from refusal
        self._decline_calls(turn)
        if turn.calls or not self._last_said:
            raise LoopError(OUT_OF_BUDGET)
        try:
            return self._answer("budget")
        except InvalidAnswer as fault:
            raise OutputError(f"{OUT_OF_BUDGET} Its answer is not valid: {fault}") from None

    async def _announce_last_turn(self, why: str) -> None:
        """Tell the model why, and give it the results that it can no longer ask for."""
        self._deliver(inbox_of(self.session).drain())
        await self._unread.read_out(
            self.session, self.toolset, lambda text: self.conversation.tell(text, "result")
        )
        self.conversation.tell(f"{why} {FINISH_NOW}")


def over_the_cap(refusal: BudgetExhaustedError) -> LoopError:
    return LoopError(f"{OUT_OF_BUDGET} {refusal.message}")
