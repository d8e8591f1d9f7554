"""A coding agent's answer, put together from what it says, and whether that answer is whole.

- What is said before a call of a tool is a remark, and no part of the answer.
- All else that is said in a turn is. The answers of several turns are joined.
- A piece that was cut is made whole by the next piece, unless a filter cut it.
"""

import enum


class Cause(enum.Enum):
    LENGTH = "a length limit"
    FILTER = "a content filter"
    STREAM = "a broken stream"


class Answer:
    def __init__(self) -> None:
        self._turns: list[str] = []
        self._this_turn = ""
        self._this_turn_cut_by: Cause | None = None
        self._earlier_turn_cut_by: Cause | None = None

    @property
    def text(self) -> str:
        """Of the turns that have ended."""
        return "\n\n".join(filter(None, self._turns))

    @property
    def _cut_by(self) -> Cause | None:
        return self._earlier_turn_cut_by or self._this_turn_cut_by

    @property
    def is_mid_sentence(self) -> bool:
        """After a length limit, the model is asked to go on from the very character."""
        return self._this_turn_cut_by is Cause.LENGTH

    @property
    def fault(self) -> str | None:
        """Why it cannot pass as whole, in words that follow the name of the command."""
        if self._cut_by is not None:
            return f"gave an answer that was cut short by {self._cut_by.value}."
        if self._this_turn or not self.text:
            return "gave no final answer."
        return None

    def add(self, piece: str, *, same_message: bool = False) -> None:
        if not piece.strip() and not (same_message and self._this_turn):
            return
        if self._this_turn and not (same_message or self.is_mid_sentence):
            self._this_turn += "\n\n"
        self._this_turn += piece
        if self._this_turn_cut_by is not Cause.FILTER:
            self._this_turn_cut_by = None

    def cut(self, cause: Cause) -> None:
        if self._this_turn and self._this_turn_cut_by is not Cause.FILTER:
            self._this_turn_cut_by = cause

    def tool_called(self) -> None:
        self._this_turn, self._this_turn_cut_by = "", None

    def end_turn(self) -> None:
        self._turns.append(self._this_turn)
        self._earlier_turn_cut_by = self._cut_by
        self._this_turn, self._this_turn_cut_by = "", None

    def forget_last_turn(self) -> None:
        del self._turns[-1:]
