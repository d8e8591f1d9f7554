"""pydantic-ai's messages, events and errors, in the terms of the loop's `Requester`.

The requester reads chunks of chat completions. It needs only a reply's words, its size, its usage
and its failure: the reply itself goes back to pydantic-ai untouched.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import pydantic_ai as ai
from pydantic_ai.capabilities.retry_on_model_errors import TRANSIENT_MODEL_ERRORS
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_jsonable_python

from nursery_guard._metering import ATTEMPTS, Failure
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._util.exceptions import leaves
from nursery_guard._util.text import describe

Chunk = dict[str, Any]

_OF_ONE_RUN = {"timestamp", "capability_id", "toolset_id"}

_ROLES = {
    "system-prompt": "system",
    "text": "assistant",
    "thinking": "thinking",
    "tool-call": "call",
    "tool-return": "tool",
}
"""By the kind of a part, for a trace with content."""


def request_like(
    messages: list[ai.ModelMessage], parameters: ModelRequestParameters, **options: bool
) -> ChatRequest:
    """A request of about the same size, for the estimate and the trace. It is never sent."""
    instructions = "".join(part.content for part in parameters.instruction_parts or ())
    tools = [
        {"description": tool.description, "parameters": tool.parameters_json_schema}
        for tool in (*parameters.function_tools, *parameters.output_tools)
    ]
    parts = [part for message in messages for part in message.parts]
    sizes = [
        {
            "role": _ROLES.get(part.part_kind, "user"),
            "content": _text_of(part),
            "images": _images_in(part),
        }
        for part in parts
    ]
    return ChatRequest(instructions, tools, sizes, **options)


def _text_of(part: object) -> str:
    """Files count for nothing, since their bytes say little of their tokens."""
    if isinstance(part, ai.BaseToolCallPart):
        return part.tool_name + part.args_as_json_str()
    if isinstance(part, ai.BaseToolReturnPart):
        return part.model_response_str()
    return "".join(piece for piece in _pieces_of(part) if isinstance(piece, str))


def _images_in(part: object) -> list[Chunk]:
    """Marks that the meter counts as images."""
    kinds = (getattr(piece, "kind", None) for piece in _pieces_of(part))
    return [{"type": "image"} for kind in kinds if kind in ("image-url", "binary")]


def _pieces_of(part: object) -> Sequence[object]:
    content = getattr(part, "content", None)
    return content if isinstance(content, list | tuple) else [content]


def chunks_of_parts(parts: Iterable[ai.ModelResponsePart]) -> list[Chunk]:
    return [_growth(_text_of(part), isinstance(part, ai.TextPart)) for part in parts]


def chunks_of_event(event: ai.ModelResponseStreamEvent) -> list[Chunk]:
    if isinstance(event, ai.PartStartEvent):
        return chunks_of_parts([event.part])
    if not isinstance(event, ai.PartDeltaEvent):
        return []
    delta = event.delta
    if isinstance(delta, ai.ToolCallPartDelta):
        return [_growth(str(delta.args_delta or ""), is_said=False)]
    text = getattr(delta, "content_delta", None) or ""
    return [_growth(text, isinstance(delta, ai.TextPartDelta))]


def _growth(text: str, is_said: bool) -> Chunk:
    """Thinking and calls are signs of life and are paid for, but are no part of partial work."""
    return {"choices": [{"delta": {"content" if is_said else "reasoning": text}}]}


def last_chunk(response: ai.ModelResponse, is_lowered: bool) -> Chunk:
    """A reply that the model or the server cut is left for the agent's own fallbacks to judge."""
    usage, ending = response.usage, "stop"
    has_calls = any(isinstance(part, ai.BaseToolCallPart) for part in response.parts)
    if response.finish_reason == "length" and is_lowered:
        ending = "length"
    elif response.finish_reason == "tool_call" and not has_calls:
        ending = "tool_calls"  # the calls were lost on the way, so the requester asks again
    is_cache_apart = usage.cache_read_tokens > usage.input_tokens
    return {
        "model": response.model_name,
        "service_tier": (response.provider_details or {}).get("service_tier"),
        "choices": [{"finish_reason": ending}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens if is_cache_apart else None,
            "cost": None if usage.cost is None else float(usage.cost),  # as a gateway reported it
        },
    }


def as_data(
    model: str,
    messages: list[ai.ModelMessage],
    settings: ai.ModelSettings,
    parameters: ModelRequestParameters,
) -> dict[str, Any]:
    """A request as a journal knows it, without the times and ids that differ in each run."""

    def lasting(record: object) -> Any:
        if isinstance(record, list):
            return list(map(lasting, record))
        if not isinstance(record, dict):
            return record
        return {key: value for key, value in record.items() if key not in _OF_ONE_RUN}

    parts = [part for message in messages for part in message.parts]
    request = [settings, parameters, {"model": model, "messages": parts}]
    tables = to_jsonable_python(request, bytes_mode="base64", fallback=repr)
    return {name: lasting(value) for table in tables for name, value in table.items()}


def chunk_of_response(response: ai.ModelResponse) -> Chunk:
    """The whole reply, for a journal."""
    whole = ai.ModelMessagesTypeAdapter.dump_json([response], warnings=False)
    return {"pydantic_ai": whole.decode()}


def response_in(chunks: list[Chunk]) -> ai.ModelResponse:
    [response] = ai.ModelMessagesTypeAdapter.validate_json(chunks[-1]["pydantic_ai"])
    assert isinstance(response, ai.ModelResponse)
    return response


def may_pass_later(error: BaseException) -> bool:
    """Whether waiting may mend it, or any error in its group."""
    failures = (Failure.reported(chunk_of_error(each)["error"]) for each in leaves(error))
    return any(failure.kind in ATTEMPTS for failure in failures)


def chunk_of_error(error: BaseException) -> Chunk:
    if not isinstance(error, ai.ModelAPIError):  # `fallback_on` can name any other
        return {"error": {"message": describe(error), "should_retry": False}}
    fields: dict[str, Any] = {
        "message": f"{type(error).__name__}: {error.message}",
        "retry_after": error.retry_after,
    }
    if isinstance(error, ai.ModelHTTPError):
        fields |= {"http_status": error.status_code, "should_retry": error.provider_retry_hint}
    elif not isinstance(error, TRANSIENT_MODEL_ERRORS):
        fields["should_retry"] = False
    if isinstance(error, ai.ModelRateLimitError):
        fields["http_status"] = 429
    if isinstance(error, ai.ModelQuotaExceededError):  # this can come as a 429 too
        fields["should_retry"] = False
    return {"error": fields}
