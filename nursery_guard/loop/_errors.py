"""The ways in which a loop ends without an answer."""

from nursery_guard import NurseryGuardError


class LoopError(NurseryGuardError):
    """The loop stopped early. `partial` is what the model had said by then."""

    partial: str = ""


class TurnLimitError(LoopError):
    """The model had not finished after `max_turns` turns."""


class RepetitionError(LoopError):
    """The model went on making the same calls after a warning."""


class ProviderError(LoopError):
    """The provider gave no whole answer. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
