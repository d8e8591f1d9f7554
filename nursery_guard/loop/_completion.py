"""What a run of the loop gives back."""

from typing import Any, Generic, Literal, TypeVar

import attrs

from nursery_guard import Usage

T_co = TypeVar("T_co", covariant=True)

Stop = Literal["done", "budget"]


@attrs.frozen(kw_only=True)
class Completion(Generic[T_co]):
    """The result of `ModelLoop.complete`."""

    value: T_co
    """The answer as an instance of the `output` type. With no such type, it is `text`."""
    text: str
    """The model's last message, without its reasoning."""
    messages: list[dict[str, Any]] = attrs.field(repr=False)
    """The transcript in the chat completions format, from the system prompt to the answer.

    It is what the model last saw: earlier runs of the session are in it, and so is any compaction.
    """
    usage: Usage
    """What this call's own requests cost. Subagents are in `session.statistics().subtree`."""
    stop: Stop
    """`"done"`, or `"budget"` if a budget ran out and the model was told to answer at once."""
