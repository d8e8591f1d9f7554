"""What the model is told between turns, and when it must stop.

A *round* is one run of the pydantic-ai agent, from a prompt to an output. News that comes after
the output, or a limit that calls for a last turn, starts another round.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

import attrs
from pydantic_ai import AgentRunError, ModelRequestRejectedError

from nursery_guard import BudgetExhaustedError, Session
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable
from nursery_guard.loop import LoopError, TurnLimitError
from nursery_guard.loop._turns import (
    ANSWER_AGAIN,
    FINISH_NOW,
    MOST_FREE_TURNS,
    OUT_OF_BUDGET,
    over_the_cap,
)
from nursery_guard.loop._unread import Unread
from nursery_guard.notices import Notice, inbox_of
from nursery_guard.pydantic_ai._history import KeptMessages
from nursery_guard.tools import ToolResult, Toolset

Play = Callable[[], Awaitable[str]]
"""Plays one round, and returns its output."""


class NoMoreTurns(Exception):
    """Ends a round before the model has answered."""


@protected
@attrs.define(kw_only=True)
class Steering:
    """Steers one run. The round calls the methods that take a session through its portal."""

    session: Session
    toolset: Toolset
    history: KeptMessages
    keys: Keys
    max_turns: int

    is_last: bool = False
    """Whether this round is the last turn, in which the model may call no tool."""
    overdraw: bool = False
    """Whether that turn may go though a soft budget is used up."""

    _has_replied: bool = False
    _turns: int = 0
    _free_turns: set[int] = attrs.Factory(set)
    _last_turn_begun: bool = False
    _latest_news: str = ""
    _unread: Unread = attrs.Factory(Unread)

    async def answer(self, prompt: str, play: Play) -> str:
        """Cancelling this cancels the round, and leaves background work running."""
        history = self.history
        messages, untold = history.messages, list(history.untold)
        self._tell(prompt)
        try:
            return await self._play_until_no_news(play)
        except ModelRequestRejectedError:
            if not self._has_replied:
                # The prompt may be the cause, and would fail the next run too.
                history.messages, history.untold = messages, [*untold, self._latest_news]
            raise
        except NoMoreTurns:
            if not self._budget_is_used_up():
                await self._end_for_turns(play)
        except BudgetExhaustedError as refusal:
            if refusal.budget_of is None:  # a quota's cap allows no last turn
                raise over_the_cap(refusal) from refusal
        return await self._end_for_budget(play)

    async def _play_until_no_news(self, play: Play) -> str:
        while True:
            output = await play()
            # Nothing may be awaited between an empty inbox and the return, or a message could
            # slip in.
            notices = await inbox_of(self.session).receive()
            if not notices:
                return encodable(self.keys.hide(output))
            self._tell(self._news(notices), ANSWER_AGAIN)
            self._make_turn_free()

    # During a round

    def begin_turn(self, session: Session) -> str:
        """Count a turn, and return the news that its request is to carry.

        Raises:
            NoMoreTurns: The model may not be asked again in this round.
        """
        if self.is_last:
            if self._last_turn_begun:
                raise NoMoreTurns
            self._last_turn_begun = True
            return ""
        if self._budget_is_used_up() or self._turns - len(self._free_turns) >= self.max_turns:
            raise NoMoreTurns
        self._turns += 1
        self._latest_news = self._news(inbox_of(session).drain())
        self._tell(self._latest_news)  # in case a cancel comes before it is among the messages
        return self._latest_news

    def note_reply(self) -> None:
        """The model has read all that it was told. This alone is called from the asyncio loop."""
        self._has_replied = True
        self.history.untold = []

    async def call_tool(self, session: Session, name: str, arguments: dict[str, Any]) -> ToolResult:
        result = await self.toolset.call(session, name, arguments)
        if result.waited:
            self._make_turn_free()
        self._unread.note_result(result)
        return result

    def _make_turn_free(self) -> None:
        if len(self._free_turns) < MOST_FREE_TURNS:
            self._free_turns.add(self._turns)

    def _budget_is_used_up(self) -> bool:
        return any(budget.used_up for budget in self.session.budgets)

    def _news(self, notices: list[Notice]) -> str:
        self._unread.note_notices(notices)
        return encodable(self.keys.hide("\n".join(map(str, notices))))

    def _tell(self, *texts: str) -> None:
        self.history.untold += map(encodable, texts)

    # Last turns

    async def _end_for_turns(self, play: Play) -> NoReturn:
        # The limit is the cause, whatever comes of this turn. What it says is kept as partial work.
        with suppress(NoMoreTurns, AgentRunError, BudgetExhaustedError):
            await self._last_turn("You have no turns left.", play)
        most = self.max_turns
        raise TurnLimitError(f"The model was stopped unfinished after {most} of {most} turns.")

    async def _end_for_budget(self, play: Play) -> str:
        if not self._has_replied or any(
            each.hard and each.used_up for each in self.session.budgets
        ):
            raise LoopError(OUT_OF_BUDGET)
        inbox = inbox_of(self.session)
        while inbox.open:
            self._tell(self._news(await inbox.receive()))
        self.overdraw = True
        try:
            output = await self._last_turn("The budget is used up.", play)
        except BudgetExhaustedError as refusal:
            raise over_the_cap(refusal) from refusal
        except NoMoreTurns:
            raise LoopError(OUT_OF_BUDGET) from None
        return encodable(self.keys.hide(output))

    async def _last_turn(self, why: str, play: Play) -> str:
        """A turn without tools, with the results that the model can no longer ask for."""
        self._tell(self._news(inbox_of(self.session).drain()))
        await self._unread.read_out(self.session, self.toolset, self._tell)
        self._tell(f"{why} {FINISH_NOW}")
        self.is_last = True
        return await play()
