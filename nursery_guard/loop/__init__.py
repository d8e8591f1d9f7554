"""A model loop for any server that speaks OpenAI's chat completions."""

from nursery_guard._util.exports import publish
from nursery_guard.loop._errors import (
    LoopError,
    ProviderError,
    RepetitionError,
    TurnLimitError,
)
from nursery_guard.loop._loop import ModelLoop

__all__ = [
    "LoopError",
    "ModelLoop",
    "ProviderError",
    "RepetitionError",
    "TurnLimitError",
]

publish(__name__)
