"""A pydantic-ai model whose requests are made by the loop's `Requester`.

The requester runs at home. It takes each attempt through the meter, retries and beats. Each
attempt comes back to the asyncio loop to ask the real model.

The streaming happens inside a member's `request`, below any `FallbackModel`. So the agent's rules
judge each reply just as they do when nothing is streamed.
"""

import copy
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal

import attrs
import pydantic_ai as ai
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from nursery_guard import NurseryGuardError, Session
from nursery_guard._metering import (
    BAD_REQUEST,
    CHAT,
    LEAST_THINKING,
    Attempt,
    FailureKind,
    Tokens,
    events_of,
)
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.requests import FailedForGood, Requester
from nursery_guard._models.loop.routes import Receive, Route
from nursery_guard._models.loop.steering import Steering
from nursery_guard._models.pydantic_ai import chunks
from nursery_guard._models.pydantic_ai.model_facts import (
    can_stream,
    has_fallbacks,
    name_of,
    speaks_chat_completions,
    takes_max_retries,
)
from nursery_guard._util.exceptions import leaves
from nursery_guard._util.interrupts import protected
from nursery_guard.portals import Portal, on_asyncio

Unstreamed = dict[str, Literal["refused", "no finish reason"]]
"""The models that a run asks without a stream, and why. Only the asyncio loop uses it."""

_ABOUT_STREAMS = re.compile(r"\bstream", re.IGNORECASE)


class GatedModel(WrapperModel):
    """Meters its model, or each member of its `FallbackModel`."""

    def __init__(
        self, wrapped: Model, portal: Portal, steering: Steering, unstreamed: Unstreamed
    ) -> None:
        super().__init__(wrapped)
        self.portal = portal
        self.steering = steering
        self.unstreamed = unstreamed

    def streams(self, member: Model) -> bool:
        return can_stream(member) and name_of(member) not in self.unstreamed

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        async def ask(*, retries: bool) -> ai.ModelResponse:
            model = _with_members(self.wrapped, lambda each: _Member(each, self, retries))
            try:
                return await model.request(messages, model_settings, model_request_parameters)
            except ai.FallbackExceptionGroup as group:  # `fallback_on` may have caught a refusal
                ours = (each for each in leaves(group) if isinstance(each, NurseryGuardError))
                error = next(ours, group)
            raise error

        if has_fallbacks(self.wrapped):
            try:
                return await ask(retries=False)  # the next member may answer with no wait
            except (ai.ModelAPIError, ai.FallbackExceptionGroup) as error:
                if not chunks.may_pass_later(error):
                    raise
        return await ask(retries=True)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: ai.RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """Replay the whole reply, since the events of a failed attempt could not be taken back."""
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


def _with_members(model: Model, wrap: Callable[[Model], Model]) -> Model:
    """A stand-in in which each real model is wrapped. The model itself is not changed."""
    if not has_fallbacks(model):
        return wrap(model)
    stand_in = copy.copy(model)
    if isinstance(stand_in, FallbackModel):
        stand_in.models = [_with_members(member, wrap) for member in stand_in.models]
    elif isinstance(stand_in, WrapperModel):
        stand_in.wrapped = _with_members(stand_in.wrapped, wrap)
    return stand_in


class _Member(WrapperModel):
    """A model with a name and a price of its own."""

    def __init__(self, wrapped: Model, gated: GatedModel, retries: bool) -> None:
        super().__init__(wrapped)
        self._gated = gated
        self._retries = retries

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        model, gated = self.wrapped, self._gated
        settings: ai.ModelSettings = {**(model.settings or {}), **(model_settings or {})}
        if takes_max_retries(model):
            settings["max_retries"] = 0  # or the client would hide its 429s from the gate
        exchange = _Exchange(gated, model, messages, settings, model_request_parameters)
        route = Route(
            model=name_of(model),
            name=model.model_name,
            url=model.base_url,
            provider=model.system,
            send=exchange.send,
            params={
                "max_tokens": settings.get("max_tokens"),
                "thinking": _thinking_of(model, settings),
                "stream": gated.streams(model),
            },
            context=None,
            asked=lambda: chunks.as_data(name_of(model), messages, settings, exchange.parameters),
        )
        request = chunks.request_like(
            messages,
            model_request_parameters,
            overdraw=gated.steering.policy.last_turn_for == "budget",
            may_be_cut=speaks_chat_completions(model),
        )
        requester = Requester(gated.steering, route, retries=self._retries)
        try:
            await gated.portal.call(_ask, requester, request)
        except FailedForGood as failed:
            # The agent's own capabilities fall back and compact by the class of the error.
            is_overflow = failed.kind is FailureKind.OVERFLOW
            kind = ai.ModelContextWindowExceededError if is_overflow else ai.ModelAPIError
            error = exchange.error or kind(model.model_name, failed.error.message)
        else:
            assert exchange.response is not None
            return exchange.response
        raise error


@attrs.define
class _Exchange:
    """One request, and what came of its latest attempt."""

    gated: GatedModel
    model: Model
    messages: list[ai.ModelMessage]
    settings: ai.ModelSettings
    parameters: ModelRequestParameters

    response: ai.ModelResponse | None = None
    """The reply, also if it was not whole."""
    error: Exception | None = None

    @protected
    async def send(self, attempt: Attempt, receive: Receive) -> None:
        self.response = self.error = None
        if attempt.stored is not None:
            stored = events_of(attempt.stored.content, attempt.stored.is_stream)
            for chunk in stored:
                receive(chunk)
            self.response = chunks.response_in(stored)
            return
        lowered = attempt.body if attempt.is_lowered else None
        try:
            await on_asyncio(self._ask_model)(self.gated.steering.session, receive, lowered)
        finally:  # the chunk of an error cancels this
            if self.response is not None:
                attempt.reading.counted = Tokens.counted_in(self.response.usage)
        if self.response is not None and attempt.is_recorded:
            receive(chunks.chunk_of_response(self.response))

    async def _ask_model(
        self, portal: Portal, receive: Receive, lowered: dict[str, Any] | None
    ) -> None:
        """`lowered` is the stand-in request, if the meter has lowered its cap."""

        async def report(news: list[chunks.Chunk]) -> None:
            for chunk in news:
                await portal.call(_pass_on, receive, chunk)

        settings: Any = self.settings
        if lowered is not None:
            settings = settings | {"max_tokens": CHAT.cap(lowered)}
            if settings.get("anthropic_thinking"):
                settings["anthropic_thinking"] = lowered["thinking"]
        try:
            response = await self._get_reply(settings, report)
        except ai.ModelAPIError as error:
            self.error, last = error, chunks.chunk_of_error(error)
        else:
            last = chunks.last_chunk(response, is_lowered=lowered is not None)
        await report([last])

    async def _get_reply(
        self, settings: ai.ModelSettings, report: Callable[[list[chunks.Chunk]], Awaitable[None]]
    ) -> ai.ModelResponse:
        model, name, unstreamed = self.model, name_of(self.model), self.gated.unstreamed
        request = (self.messages, settings, self.parameters)
        if self.gated.streams(model):
            try:
                async with model.request_stream(*request) as stream:
                    async for event in stream:
                        await report(chunks.chunks_of_event(event))
            except ai.ModelHTTPError as error:
                is_about_streams = _ABOUT_STREAMS.search(str(error.body))
                if not (error.status_code in BAD_REQUEST and is_about_streams):
                    raise
                unstreamed[name] = "refused"  # the stream was our wish, and not the agent's
            else:
                self.response = stream.get()
                self._check_stream_is_whole(self.response)
                return self.response
        self.response = await model.request(*request)
        await report(chunks.chunks_of_parts(self.response.parts))
        if unstreamed.get(name) == "no finish reason" and _has_finish_reason(self.response):
            del unstreamed[name]
        return self.response

    def _check_stream_is_whole(self, response: ai.ModelResponse) -> None:
        """A chat stream with no finish reason was cut, or comes from a server that gives none.

        A reply that is not streamed cannot be cut unnoticed, so the next attempt asks for that.
        """
        if speaks_chat_completions(self.model) and not _has_finish_reason(response):
            self.gated.unstreamed[name_of(self.model)] = "no finish reason"
        elif response.state != "incomplete":
            return
        raise ai.ModelConnectionError(
            model_name=self.model.model_name,
            message="the stream ended before the answer did",
            phase="read",
        )


def _thinking_of(model: Model, settings: ai.ModelSettings) -> object:
    """What a lowered cap must leave room for. pydantic-ai fits its own `thinking` to the cap."""
    is_unified = model.system == "anthropic" and settings.get("thinking")
    least = {"budget_tokens": LEAST_THINKING} if is_unified else None
    return settings.get("anthropic_thinking") or least


def _has_finish_reason(response: ai.ModelResponse) -> bool:
    """Whether the server gave one. pydantic-ai fills in "stop" if it did not."""
    is_filled_in = response.finish_reason in ("stop", "tool_call")
    return not is_filled_in or "finish_reason" in (response.provider_details or {})


# What runs at home


@protected
async def _ask(session: Session, requester: Requester, request: ChatRequest) -> None:
    await requester.ask(request)


def _pass_on(session: Session, receive: Receive, chunk: chunks.Chunk) -> None:
    receive(chunk)
