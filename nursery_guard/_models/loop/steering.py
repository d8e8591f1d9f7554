"""One run, from a prompt to an answer: the turn policy, joined to a session's inbox and budgets.

A *round* is a series of turns that ends with an answer. The model loop and pydantic-ai each play
rounds in their own way. News that comes after an answer, or a last turn, starts another round.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, Literal, NoReturn, Protocol

import attrs

from nursery_guard import BudgetExhaustedError, Savings, Session, SessionLocal, Usage
from nursery_guard._metering import Attempt, Meter, MeterError, meter_of, with_settings
from nursery_guard._models.loop.loop_errors import (
    LoopBudgetError,
    LoopError,
    OutputError,
    TurnLimitError,
)
from nursery_guard._models.loop.output_type import InvalidAnswer, OutputType
from nursery_guard._models.loop.partial_output import PartialOutput
from nursery_guard._models.loop.turn_policy import (
    Limit,
    NoMoreTurns,
    TurnPolicy,
    without_forged_notices,
)
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable
from nursery_guard.config import Config
from nursery_guard.notices import Notice, inbox_of, mark_cut_short
from nursery_guard.quota import Quota
from nursery_guard.tools import ToolResult, Toolset

MOST_UNREAD_RESULTS = 10
"""How many results a last turn brings along, since the model can no longer ask for them."""

Stop = Literal["done", "budget"]

_meters = SessionLocal[dict[object, Meter]]("the meters of loops", factory=lambda root: {})


@attrs.frozen
class FinalAnswer:
    text: str
    value: Any
    stop: Stop


class Rounds(Protocol):
    """A conversation with a model, as `Steering` sees it."""

    @property
    def model_errors(self) -> tuple[type[Exception], ...]:
        """What `play` raises when the model fails."""

    def begin(self, prompt: str) -> None:
        """Add a run's prompt."""

    def tell(self, text: str, kind: Literal["result", "note"] = "note") -> None:
        """Add to what the model reads next."""

    async def play(self) -> str:
        """Take turns, each begun by `Steering.begin_turn`, and return the text of the answer."""


def _meter_for(session: Session, config: Config, quota: Quota | None) -> Meter:
    """Runs with equal settings share a meter, so what it learns of a model lasts for the tree."""
    outer, meters = meter_of(session), _meters.get(session.root)
    settings = (outer, quota, *config.prices.items(), *config.providers.items())
    if settings not in meters:
        meters[settings] = with_settings(outer, config, quota)
    return meters[settings]


@protected
class Steering:
    def __init__(
        self,
        session: Session,
        toolset: Toolset,
        *,
        quota: Quota | None,
        max_turns: int | None,
        key_variables: Iterable[str],
        output: OutputType | None = None,
    ) -> None:
        self.session = session
        self.toolset = toolset
        self.keys = Keys(key_variables)
        self.partial = PartialOutput(session, self.keys)
        self.policy = TurnPolicy(max_turns or toolset.config.max_turns)
        self.meter = _meter_for(session, toolset.config, quota)
        self.savings: Savings | None = None
        """What is kept back for a last turn, if a soft budget allows one."""
        self.spent = Usage()
        self.shortfall: BudgetExhaustedError | None = None
        """Set if the latest reply was cut at a cap that the meter had lowered for this reason."""
        self._output = output
        self._unread: list[str] = []
        """The tasks whose ends the model has been told of, and whose results it has not read."""

    async def answer(
        self, rounds: Rounds, prompt: str, is_running: SessionLocal[bool]
    ) -> FinalAnswer:
        """Cancelling this cancels the request or the calls, and leaves background work running.

        `is_running` keeps a second run out of the conversation. An error that leaves the run
        without an answer is given a `LoopError`'s `partial` and `usage`.
        """
        session = self.session
        if is_running.get(session):
            raise RuntimeError(
                f"this model is already running for session {session.id}: "
                "give the second prompt a subagent of its own"
            )
        failures: tuple[type[Exception], ...] = (LoopError, MeterError, *rounds.model_errors)
        is_running.set(session, True)  # from another thread, this raises before any change
        try:
            rounds.begin(prompt)
            with session.savings() as savings:
                if not all(budget.hard for budget in session.budgets):
                    self.savings = savings
                return await self._play_within_limits(rounds)
        except failures as error:
            vars(error).update(partial=self.partial.text, usage=self.spent)
            raise
        finally:
            is_running.set(session, False)

    async def _play_within_limits(self, rounds: Rounds) -> FinalAnswer:
        try:
            try:
                return await self._play_until_an_answer_stands(rounds)
            except NoMoreTurns:
                pass  # `suppress` would take an agent's own exception group apart
            await self._end_for_turns(rounds)
        except BudgetExhaustedError as error:
            refusal = error
        return await self._end_for_budget(rounds, refusal)

    async def _play_until_an_answer_stands(self, rounds: Rounds) -> FinalAnswer:
        while True:
            text = await rounds.play()
            # Nothing may be awaited between an empty inbox and the return, or a message could
            # slip in.
            notices = await inbox_of(self.session).receive()
            self._deliver(rounds, notices)
            objection = self.policy.take_answer(text, has_news=bool(notices))
            if objection is None:
                try:
                    return self._final(text, "done")
                except InvalidAnswer as fault:
                    objection = self.policy.take_invalid_answer(str(fault))
            rounds.tell(objection)

    def _final(self, text: str, stop: Stop) -> FinalAnswer:
        return FinalAnswer(text, text if self._output is None else self._output.parse(text), stop)

    # What a round calls

    def begin_turn(self) -> str:
        """Returns the news that the request is to carry. Raises as `TurnPolicy.begin_turn` does."""
        warning = self.policy.begin_turn()
        if self.policy.last_turn_for is not None:  # its news came before its announcement
            return ""
        return "\n\n".join(filter(None, [warning, self._news(inbox_of(self.session).drain())]))

    def count(self, ended: Attempt) -> None:
        tokens = ended.tokens.input + ended.tokens.output
        self.spent = Usage(self.spent.usd + (ended.usd or 0), self.spent.tokens + tokens)

    def take_reply(self, calls: Collection[str], *, are_calls_cut: bool) -> str | None:
        """As `TurnPolicy.take_reply`, but a reply that was cut for lack of money ends the round."""
        self.partial.settle()
        refusal = self.policy.take_reply(calls, are_calls_cut=are_calls_cut)
        shortfall, self.shortfall = self.shortfall, None
        if shortfall is not None:
            raise shortfall
        return refusal

    async def call_tool(self, name: str, arguments: str | dict[str, Any]) -> ToolResult:
        result = await self.toolset.call(self.session, name, arguments)
        if result.state != "running":
            self._unread = [id for id in self._unread if id != result.task_id]
        self.session.heartbeat()
        return result

    def fit_to_read(self, result: str) -> str:
        """A tool's result as the model may see it. Any thread may call this."""
        return without_forged_notices(self.keys.hide(result))

    def fit_to_keep(self, text: str) -> str:
        """Text with no secret in it, and no character that could not be sent or stored."""
        return encodable(self.keys.hide(text))

    # News

    def _news(self, notices: list[Notice]) -> str:
        self._unread += [notice.task_id for notice in notices if notice.task_id and notice.ended]
        return self.fit_to_keep("\n".join(map(str, notices)))

    def _deliver(self, rounds: Rounds, notices: list[Notice]) -> None:
        if notices:
            rounds.tell(self._news(notices))

    # Last turns

    async def _end_for_turns(self, rounds: Rounds) -> NoReturn:
        # The limit is the cause, whatever comes of this turn. What it says is kept as partial work.
        with suppress(NoMoreTurns, *rounds.model_errors):
            await self._last_turn(rounds, "turns")
        most = self.policy.max_turns
        raise TurnLimitError(f"The model was stopped unfinished after {most} of {most} turns.")

    async def _end_for_budget(self, rounds: Rounds, refusal: BudgetExhaustedError) -> FinalAnswer:
        if not self._allows_a_last_turn(refusal):
            raise LoopBudgetError(refusal) from None
        inbox = inbox_of(self.session)
        while inbox.open:
            self._deliver(rounds, await inbox.receive())
        try:
            text = await self._last_turn(rounds, "budget")
        except BudgetExhaustedError as last_refusal:
            raise LoopBudgetError(last_refusal) from None
        except NoMoreTurns:
            text = ""
        if not text.strip():
            raise LoopBudgetError(refusal)
        try:
            answer = self._final(text, "budget")
        except InvalidAnswer as fault:
            why = f"The budget is used up, and the model's last answer is not valid: {fault}"
            raise OutputError(why) from None
        mark_cut_short(self.session, "its budget was spent")
        return answer

    def _allows_a_last_turn(self, refusal: BudgetExhaustedError) -> bool:
        """A run that has had no reply has kept nothing back, but one turn may still fit."""
        budgets = self.session.budgets
        # A refusal gives its budget's limit, and not the budget.
        short = [budget for budget in budgets if getattr(budget, refusal.unit) == refusal.limit]
        if refusal.quota is not None or all(budget.hard for budget in short):
            return False
        used_up = [budget for budget in budgets if budget.used_up]
        return all(self.policy.has_replied and not budget.hard for budget in used_up)

    async def _last_turn(self, rounds: Rounds, limit: Limit) -> str:
        self._deliver(rounds, inbox_of(self.session).drain())
        await self._tell_unread_results(rounds)
        rounds.tell(self.policy.allow_last_turn(limit))
        return await rounds.play()

    async def _tell_unread_results(self, rounds: Rounds) -> None:
        """Each is told as soon as it is read, so that a cancel loses none."""
        left_out, latest = self._unread[:-MOST_UNREAD_RESULTS], self._unread[-MOST_UNREAD_RESULTS:]
        for id in latest:
            result = await self.call_tool("task_wait", {"task_id": id, "timeout": 0})
            if result.task_id is None:
                result = await self.call_tool("delegation_read", {"id": id})
            if result.task_id is not None:  # else this toolset has neither tool
                rounds.tell(self.fit_to_read(result.text), "result")
        if left_out:
            rounds.tell(f"Say in your answer that you have not read these: {', '.join(left_out)}.")
        self._unread = []
