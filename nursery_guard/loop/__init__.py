"""A model loop for any server that speaks OpenAI's chat completions."""

from nursery_guard.loop._errors import (
    LoopError,
    OutOfBudgetError,
    ProviderError,
    RepetitionError,
    TurnLimitError,
)
from nursery_guard.loop._loop import ModelLoop

__all__ = [
    "LoopError",
    "ModelLoop",
    "OutOfBudgetError",
    "ProviderError",
    "RepetitionError",
    "TurnLimitError",
]
