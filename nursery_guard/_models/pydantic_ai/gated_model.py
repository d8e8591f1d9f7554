"""A pydantic-ai model whose requests are made by the loop's `Requester`.

The requester runs at home. It takes each attempt through the meter, retries and beats. Each
attempt comes back to the asyncio loop to ask the real model.
"""

import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from typing import Any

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
from nursery_guard._metering import CHAT, Attempt, Tokens, events_of
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.outages import Health
from nursery_guard._models.loop.requests import FailedForGood, Requester
from nursery_guard._models.loop.routes import Receive, Route
from nursery_guard._models.loop.steering import Steering
from nursery_guard._models.pydantic_ai import chunks as _chunks
from nursery_guard._models.pydantic_ai.model_facts import (
    can_stream,
    has_fallbacks,
    name_of,
    takes_max_retries,
)
from nursery_guard._models.pydantic_ai.reporting_model import ReportingModel
from nursery_guard._util.exceptions import leaves
from nursery_guard._util.interrupts import protected
from nursery_guard.portals import Portal, on_asyncio


@protected
@attrs.frozen
class Gateway:
    """Home's side of one run's requests."""

    steering: Steering
    unstreamed: set[str] = attrs.Factory(set)
    """The models whose streams cannot be trusted to be whole. Only the asyncio loop uses it."""

    async def ask(
        self, session: Session, route: Route, request: ChatRequest, retries: bool
    ) -> None:
        requester = Requester(
            session=session,
            config=self.steering.toolset.config,
            funds=self.steering.funds,
            route=route,
            partial=self.steering.partial,
            health=Health(),
            has_fallback=False,
            retries=retries,
        )
        await requester.ask(request)


class GatedModel(WrapperModel):
    """Meters its model, or each member of its `FallbackModel`."""

    def __init__(self, wrapped: Model, portal: Portal, gateway: Gateway) -> None:
        super().__init__(wrapped)
        self._portal = portal
        self._gateway = gateway

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        async def ask(*, retries: bool) -> ai.ModelResponse:
            model = _with_members(
                self.wrapped, lambda each: _Member(each, self._portal, self._gateway, retries)
            )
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
                if not _chunks.may_pass_later(error):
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

    def __init__(self, wrapped: Model, portal: Portal, gateway: Gateway, retries: bool) -> None:
        super().__init__(wrapped)
        self._portal = portal
        self._gateway = gateway
        self._retries = retries

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        model, gateway = self.wrapped, self._gateway
        settings: ai.ModelSettings = {**(model.settings or {}), **(model_settings or {})}
        if takes_max_retries(model):
            settings["max_retries"] = 0  # or the client would hide its 429s from the gate
        exchange = _Exchange(
            gateway=gateway,
            model=model,
            messages=messages,
            settings=settings,
            parameters=model_request_parameters,
        )
        route = Route(
            model=name_of(model),
            name=model.model_name,
            url=model.base_url,
            provider=model.system,
            send=exchange.send,
            params={"max_tokens": settings.get("max_tokens"), "stream": can_stream(model)},
            context=None,
            asked=lambda: _chunks.as_data(name_of(model), messages, settings, exchange.parameters),
        )
        overdraw = gateway.steering.policy.last_turn_for == "budget"
        request = _chunks.request_like(messages, model_request_parameters, overdraw)
        try:
            await self._portal.call(gateway.ask, route, request, self._retries)
        except FailedForGood as failed:
            # The agent's own capabilities fall back and compact by the class of the error.
            error = exchange.error or ai.ModelAPIError(model.model_name, failed.error.message)
        else:
            assert exchange.response is not None
            return exchange.response
        raise error


@attrs.define(kw_only=True)
class _Exchange:
    """One request, and what came of its latest attempt."""

    gateway: Gateway
    model: Model
    messages: list[ai.ModelMessage]
    settings: ai.ModelSettings
    parameters: ModelRequestParameters

    response: ai.ModelResponse | None = None
    error: Exception | None = None

    @protected
    async def send(self, attempt: Attempt, receive: Receive) -> None:
        self.response = self.error = None
        if attempt.stored is not None:
            chunks = events_of(attempt.stored.content, attempt.stored.is_stream)
            for chunk in chunks:
                receive(chunk)
            self.response = _chunks.response_in(chunks)
            return
        lowered_cap = CHAT.cap(attempt.body) if attempt.is_lowered else None
        try:
            await on_asyncio(self._ask_model)(self.gateway.steering.session, receive, lowered_cap)
        finally:  # the chunk of an error cancels this
            if self.response is not None:
                attempt.reading.counted = Tokens.counted_in(self.response.usage)
        if self.response is not None and attempt.is_recorded:
            receive(_chunks.chunk_of_response(self.response))

    async def _ask_model(self, portal: Portal, receive: Receive, lowered_cap: int | None) -> None:
        async def report(*chunks: _chunks.Chunk) -> None:
            for chunk in chunks:
                await portal.call(_pass_on, receive, chunk)

        model = ReportingModel(self.model, report, self.gateway.unstreamed)
        settings = self.settings
        if lowered_cap is not None:
            settings = {**settings, "max_tokens": lowered_cap}
        try:
            response = await model.request(self.messages, settings, self.parameters)
        except ai.ModelAPIError as error:
            self.error, last = error, _chunks.chunk_of_error(error)
        else:
            last = _chunks.last_chunk(response, is_lowered=lowered_cap is not None)
        self.response = model.response
        await report(last)


def _pass_on(session: Session, receive: Receive, chunk: _chunks.Chunk) -> None:
    receive(chunk)
