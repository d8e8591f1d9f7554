"""A model loop for servers that speak OpenAI's chat completions."""

from nursery_guard._util.exports import publish
from nursery_guard.loop._errors import (
    ContextError,
    LoopError,
    OutputError,
    ProviderError,
    RepetitionError,
    TurnLimitError,
)
from nursery_guard.loop._loop import Completion, ModelLoop

__all__ = [
    "Completion",
    "ContextError",
    "LoopError",
    "ModelLoop",
    "OutputError",
    "ProviderError",
    "RepetitionError",
    "TurnLimitError",
]

publish(__name__)
