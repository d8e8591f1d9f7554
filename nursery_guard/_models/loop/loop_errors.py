"""The ways in which a loop ends without an answer."""

from nursery_guard import NurseryGuardError


class LoopError(NurseryGuardError):
    """The loop stopped without an answer.

    This class itself is raised when a budget is used up, or when the answer is empty twice.
    """

    partial: str = ""
    """All that the model had said in this run, without its reasoning."""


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
