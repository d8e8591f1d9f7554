"""Telling a model that goes round in circles from one that makes progress."""

import json
from collections.abc import Iterable

from nursery_guard._util.text import one_line
from nursery_guard.loop._conversation import ToolCall
from nursery_guard.loop._errors import RepetitionError
from nursery_guard.tools import ToolResult

WARN_AT = 3
STOP_AT = 4

WAITS = ("task_wait", "delegation_read")
_STARTERS = ("task", "delegate", "monitor")

_WARNING = (
    f"You have now made the same calls {WARN_AT} times over. If you make them again, you will be "
    "stopped. Do something else, or give your answer."
)


class Repetition:
    """Watches for one turn's calls, or two turns' in alternation, coming round again and again."""

    def __init__(self) -> None:
        self._turns: list[frozenset[tuple[str, str, str]]] = []

    def check(self, results: Iterable[tuple[ToolCall, ToolResult]]) -> str | None:
        """Take a turn's calls with their results. Returns a warning for the model, or raises."""
        turn = set()
        for call, result in results:
            if call.name in WAITS and result.state == "running":
                self._turns.clear()
                return None
            # Each start gives a new id, which does not make the same job a new one.
            outcome = "" if _starts_afresh(call, result) else result.text
            turn.add((call.name, _normal(call.arguments), outcome))
        self._turns = [*self._turns[1 - 2 * STOP_AT :], frozenset(turn)]

        if self._came_round(STOP_AT):
            names = sorted({name for turn in self._turns[-2:] for name, _, _ in turn})
            raise RepetitionError(
                f"The model was stopped for repeating itself: it made the same calls "
                f"({one_line(', '.join(names), 100)}) {STOP_AT} times over."
            )
        return _WARNING if self._came_round(WARN_AT) else None

    def _came_round(self, times: int) -> bool:
        turns = self._turns
        return any(
            len(turns) >= n * times and turns[-n * times :] == turns[-n:] * times for n in (1, 2)
        )


def _starts_afresh(call: ToolCall, result: ToolResult) -> bool:
    resumes = result.task_id is not None and result.task_id in call.arguments
    return call.name in _STARTERS and not resumes


def _normal(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
