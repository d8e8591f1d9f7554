"""A pydantic-ai model that reports its reply as it comes, and returns it only if it is whole.

It streams inside `request`, below any `FallbackModel`. So the agent's rules judge each reply just
as they do when nothing is streamed.
"""

from collections.abc import Awaitable, Callable

import pydantic_ai as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel

from nursery_guard._models.loop.cut_prompts import why_prompt_was_cut
from nursery_guard._models.pydantic_ai import chunks
from nursery_guard._models.pydantic_ai.model_facts import (
    can_stream,
    name_of,
    speaks_chat_completions,
)

Report = Callable[..., Awaitable[None]]
"""Takes any number of chunks."""


class ReportingModel(WrapperModel):
    def __init__(self, wrapped: Model, report: Report, unstreamed: set[str]) -> None:
        super().__init__(wrapped)
        self._report = report
        self._unstreamed = unstreamed
        self.response: ai.ModelResponse | None = None
        """The reply, also if it was not whole."""

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        model, name = self.wrapped, name_of(self.wrapped)
        request = (messages, model_settings, model_request_parameters)
        if can_stream(model) and name not in self._unstreamed:
            async with model.request_stream(*request) as stream:
                async for event in stream:
                    await self._report(*chunks.chunks_of_event(event))
            response = self.response = stream.get()
            self._check_stream_is_whole(response)
        else:
            response = self.response = await model.request(*request)
            await self._report(*chunks.chunks_of_parts(response.parts))
            if _has_finish_reason(response):
                self._unstreamed.discard(name)
        self._check_prompt_is_whole(messages, response)
        return response

    def _check_stream_is_whole(self, response: ai.ModelResponse) -> None:
        """A chat stream with no finish reason was cut, or comes from a server that gives none.

        A reply that is not streamed cannot be cut unnoticed, so the next attempt asks for that.
        """
        if speaks_chat_completions(self.wrapped) and not _has_finish_reason(response):
            self._unstreamed.add(name_of(self.wrapped))
        elif response.state != "incomplete":
            return
        raise ai.ModelConnectionError(
            model_name=self.model_name,
            message="the stream ended before the answer did",
            phase="read",
        )

    def _check_prompt_is_whole(
        self, messages: list[ai.ModelMessage], response: ai.ModelResponse
    ) -> None:
        """The other APIs refuse a long prompt, or shorten it because they were asked to."""
        usage = response.usage
        if (
            not speaks_chat_completions(self.wrapped)
            or usage.cache_read_tokens > usage.input_tokens
        ):
            return
        why = why_prompt_was_cut(chunks.texts_to_read(messages), usage.input_tokens)
        if why is not None:
            raise ai.ModelContextWindowExceededError(model_name=self.model_name, message=why)


def _has_finish_reason(response: ai.ModelResponse) -> bool:
    """Whether the server gave one. pydantic-ai fills in "stop" if it did not."""
    is_filled_in = response.finish_reason in ("stop", "tool_call")
    return not is_filled_in or "finish_reason" in (response.provider_details or {})
