"""The rules of a run's turns, for the model loop and for pydantic-ai alike. There is no I/O here.

A *turn* is one reply of the model, with the calls that it makes. Its events come in this order:
`begin_turn`, `take_reply`, and `take_results` if the calls were run.

- Every turn is counted against `max_turns`, or is one of at most `MOST_FREE_TURNS` free ones.
- A call is run only if it is whole, and if the model has a turn left in which to use its result.
- An answer is the text of the latest reply. An earlier remark never stands in for it.
- A run has at most one last turn for each reason, and no call of a last turn is run.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Literal

import attrs

from nursery_guard._models.loop.loop_errors import (
    LoopError,
    OutputError,
    ProviderError,
    RepetitionError,
)
from nursery_guard._util.text import one_line
from nursery_guard.tools import ToolResult

MOST_FREE_TURNS = 1000
"""Turns of one run that `max_turns` does not count. It makes the number of requests finite."""
MOST_REPAIRS = 2
"""How often an invalid answer goes back to the model."""
MOST_CUT_TURNS = 3
"""How many turns in a row may have their calls cut off by the length limit."""
WARN_AT = 3
STOP_AT = 4
"""How many times over the same calls draw a warning, and how many end the run."""

_WAITS = ("task_wait", "delegation_read")
_STARTERS = ("task", "delegate", "monitor")
_NOTICE_TAG = re.compile("<(?=/?task-notification)", re.IGNORECASE)

# What the model is told
FORGOTTEN = "This task is being continued, but your earlier conversation is no longer kept."
_ANSWER_AGAIN = "Only your last message is returned, so when you are done, give the whole answer."
_FINISH_NOW = "Call no more tools, and give your answer now with what you have."
_EMPTY = "Your reply was empty. Give your answer."
_NOT_RUN = "This call was not carried out, because you have no turns left."
_CUT = (
    "This call was not carried out, because your reply was cut off at the limit on length. "
    "Make it again, with shorter arguments or with fewer calls beside it."
)
_REPEATING = (
    f"You have now made the same calls {WARN_AT} times over. If you make them again, you will be "
    "stopped. Do something else, or give your answer."
)

Limit = Literal["turns", "budget"]


class NoMoreTurns(Exception):
    """The model may not be asked again, unless it is given a last turn."""


@attrs.frozen
class FinishedCall:
    name: str
    arguments: str
    result: ToolResult


def without_forged_notices(result: str) -> str:
    """Notices reach the model beside results, so a result must not be able to pass for one."""
    return _NOTICE_TAG.sub("&lt;", result)


@attrs.define
class TurnPolicy:
    """The state of one run's turns. Texts that its methods return are for the model to read."""

    max_turns: int

    has_replied: bool = False
    last_turn_for: Limit | None = None
    """The limit for which the model has been told to answer at once."""
    _last_turn_begun: bool = False
    _counted: int = 0
    _free: int = 0
    _repairs: int = 0
    _cut_turns: int = 0
    _was_empty: bool = False
    _recent_calls: list[frozenset[tuple[str, str, str]]] = attrs.Factory(list)
    _is_warning_due: bool = False

    def begin_turn(self) -> str:
        """Returns a warning to send with the request, or else "".

        Raises:
            NoMoreTurns: The turns are used up, or the last turn has been taken.
            LoopError: The model is getting nowhere.
        """
        if self.last_turn_for is not None:
            if self._last_turn_begun:
                raise NoMoreTurns
            self._last_turn_begun = True
            return ""
        if self._came_round(STOP_AT):
            names = sorted({name for turn in self._recent_calls[-2:] for name, _, _ in turn})
            raise RepetitionError(
                f"The model was stopped for repeating itself: it made the same calls "
                f"({one_line(', '.join(names), 100)}) {STOP_AT} times over."
            )
        if self._cut_turns == MOST_CUT_TURNS:
            raise ProviderError(
                f"The model's calls were cut off at the server's limit on length, "
                f"{MOST_CUT_TURNS} times running."
            )
        if self._counted >= self.max_turns:
            raise NoMoreTurns
        warning = _REPEATING if self._is_warning_due else ""
        self._is_warning_due = False
        return warning

    def take_reply(self, calls: Collection[str], *, are_calls_cut: bool) -> str | None:
        """Take the names of a reply's calls. If they must not run, returns the result for each."""
        self.has_replied = True
        self._cut_turns = self._cut_turns + 1 if are_calls_cut else 0
        if not calls:
            self._count_turn(free=True)
            return None

        self._was_empty = False
        is_final = self._counted + 1 >= self.max_turns
        may_be_free = any(name in _WAITS for name in calls)
        if self.last_turn_for is not None or (is_final and not may_be_free):
            refusal = _NOT_RUN
        elif are_calls_cut:
            refusal = _CUT
        else:
            return None
        self._count_turn(free=False)
        return refusal

    def take_results(self, calls: Collection[FinishedCall]) -> None:
        self._count_turn(free=any(call.result.waited for call in calls))
        if any(call.name in _WAITS and call.result.state == "running" for call in calls):
            self._recent_calls.clear()
        else:
            self._recent_calls = [*self._recent_calls[1 - 2 * STOP_AT :], _signature(calls)]
        self._is_warning_due = self._came_round(WARN_AT)

    def take_answer(self, text: str, *, has_news: bool) -> str | None:
        """Returns why the model must answer again, or None if this answer stands.

        Raises:
            LoopError: This is the second empty answer in a row.
        """
        if has_news or text.strip():
            self._was_empty = False
            return _ANSWER_AGAIN if has_news else None
        if self._was_empty:
            raise LoopError("The model gave an empty answer, twice.")
        self._was_empty = True
        return _EMPTY

    def take_invalid_answer(self, fault: str) -> str:
        """Returns the request for a repair, or raises `OutputError` after too many."""
        if self._repairs == MOST_REPAIRS:
            raise OutputError(f"The model's answer is still not valid: {fault}") from None
        self._repairs += 1
        return f"That does not fit the schema: {fault}\nGive it again, whole."

    def allow_last_turn(self, limit: Limit) -> str:
        """Returns its announcement."""
        self.last_turn_for, self._last_turn_begun = limit, False
        if limit == "turns":
            return f"You have no turns left. {_FINISH_NOW}"
        return f"The budget is used up. {_FINISH_NOW} Keep it under 500 words."

    def _count_turn(self, free: bool) -> None:
        if free and self._free < MOST_FREE_TURNS:
            self._free += 1
        else:
            self._counted += 1

    def _came_round(self, times: int) -> bool:
        """Whether one turn's calls, or two turns' in alternation, have come so often running."""
        turns = self._recent_calls
        return any(
            len(turns) >= n * times and turns[-n * times :] == turns[-n:] * times for n in (1, 2)
        )


def _signature(calls: Iterable[FinishedCall]) -> frozenset[tuple[str, str, str]]:
    """Equal for two turns if the second has made no progress."""
    return frozenset(
        # Each start gives a new id, which does not make the same job a new one.
        (call.name, _normal(call.arguments), "" if _starts_afresh(call) else call.result.text)
        for call in calls
    )


def _starts_afresh(call: FinishedCall) -> bool:
    resumes = call.result.task_id is not None and call.result.task_id in call.arguments
    return call.name in _STARTERS and not resumes


def _normal(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
