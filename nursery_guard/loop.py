"""A model loop for servers that speak OpenAI's chat completions."""

from nursery_guard._models.loop.loop import Completion, ModelLoop
from nursery_guard._models.loop.loop_errors import (
    ContextError,
    LoopBudgetError,
    LoopError,
    OutputError,
    ProviderError,
    RepetitionError,
    TurnLimitError,
)
from nursery_guard._util.exports import publish

__all__ = [
    "Completion",
    "ContextError",
    "LoopBudgetError",
    "LoopError",
    "ModelLoop",
    "OutputError",
    "ProviderError",
    "RepetitionError",
    "TurnLimitError",
]

publish(__name__)
