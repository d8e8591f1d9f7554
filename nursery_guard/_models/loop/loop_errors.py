"""The ways in which a loop ends without an answer."""

from collections.abc import Sequence
from typing import Any

from nursery_guard import BudgetExhaustedError, NurseryGuardError, Usage


class LoopError(NurseryGuardError):
    """The loop stopped without an answer.

    This class itself is raised when the answer is empty twice.
    """

    partial: str = ""
    """All that the model had said in this run, without its reasoning."""
    messages: Sequence[dict[str, Any]] = ()
    """The transcript so far, as in a `Completion`. It is empty for a pydantic-ai agent."""
    usage: Usage = Usage()
    """What this run's own requests cost."""


class LoopBudgetError(LoopError, BudgetExhaustedError):
    """A budget or a quota's cap could not pay for the model's answer.

    It has the fields of the `BudgetExhaustedError` that refused the request, which say what was
    short: `unit`, `used`, `limit`, and `budget_of` or `quota`.
    """

    def __init__(self, refusal: BudgetExhaustedError) -> None:
        message = f"The model was stopped, because the budget is used up. {refusal.message}"
        Exception.__init__(self, message)
        vars(self).update(vars(refusal))


class TurnLimitError(LoopError):
    """The model had not finished after `max_turns` turns.

    It was given one more turn, without tools, so `partial` ends with its findings.
    """


class RepetitionError(LoopError):
    """The model went on making the same calls after a warning."""


class OutputError(LoopError):
    """The model's answer did not fit the `output` type, even after it was told of the fault."""


class ProviderError(LoopError):
    """The model gave no whole reply, and neither did any of its fallbacks.

    The message names the last model that was tried, and the innermost cause that its server gave.
    """

    status: int | None = None
    """The HTTP status of the failure, if it had one."""
    code: str | None = None
    """The server's own code for the failure, such as `insufficient_quota`, if it gave one."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ContextError(ProviderError):
    """The request cannot be made to fit the model's context window.

    A prompt that got no reply is taken out of the conversation, so the next run is not affected.
    """
