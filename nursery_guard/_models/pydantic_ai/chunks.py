"""pydantic-ai's messages, events and errors, in the terms of the loop's `Requester`.

The requester reads chunks of chat completions. It needs only a reply's words, its size, its usage
and its failure: the reply itself goes back to pydantic-ai untouched.
"""

from collections.abc import Iterable
from typing import Any

import pydantic_ai as ai
from pydantic_ai.capabilities.retry_on_model_errors import TRANSIENT_MODEL_ERRORS
from pydantic_ai.models import ModelRequestParameters

from nursery_guard._metering import ATTEMPTS, Failure
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._util.exceptions import leaves
from nursery_guard._util.text import describe

Chunk = dict[str, Any]

START_OVER: Chunk = {"start_over": True}


def request_like(
    messages: list[ai.ModelMessage], parameters: ModelRequestParameters, overdraw: bool
) -> ChatRequest:
    """A request of about the same size, for the estimate. It is never sent."""
    instructions = "".join(part.content for part in parameters.instruction_parts or ())
    tools = [
        {"description": tool.description, "parameters": tool.parameters_json_schema}
        for tool in (*parameters.function_tools, *parameters.output_tools)
    ]
    texts = [{"content": _text_of(part)} for message in messages for part in message.parts]
    return ChatRequest(instructions, tools, texts, overdraw=overdraw, is_exact=False)


def texts_to_read(messages: list[ai.ModelMessage]) -> list[str]:
    """What any server must read of those messages."""
    kinds = (ai.UserPromptPart, ai.TextPart, ai.ToolCallPart, ai.ToolReturnPart)
    parts = [part for message in messages for part in message.parts]
    return [_text_of(part) for part in parts if isinstance(part, kinds)]


def _text_of(part: object) -> str:
    """Files count for nothing, since their bytes say little of their tokens."""
    if isinstance(part, ai.BaseToolCallPart):
        return part.tool_name + part.args_as_json_str()
    if isinstance(part, ai.BaseToolReturnPart):
        return part.model_response_str()
    content = getattr(part, "content", None)
    pieces = content if isinstance(content, list | tuple) else [content]
    return "".join(piece for piece in pieces if isinstance(piece, str))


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


def last_chunk(usage: ai.RequestUsage, usd: float | None) -> Chunk:
    """The reason is always "stop", since the agent's own fallbacks must judge any other first."""
    return {
        "choices": [{"finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
            "completion_tokens": usage.output_tokens,
            "cost": usd,
        },
    }


def chunk_of_error(error: BaseException) -> Chunk:
    """The errors of a `FallbackModel` count as the first of them that waiting may mend."""
    chunks = [_chunk_of_one(each) for each in leaves(error)]
    return min(chunks, key=lambda chunk: Failure.reported(chunk["error"]).kind not in ATTEMPTS)


def _chunk_of_one(error: BaseException) -> Chunk:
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
