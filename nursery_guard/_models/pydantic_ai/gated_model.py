"""A pydantic-ai model whose requests are made by the loop's `Requester`.

The requester runs at home. It holds the gate, retries, beats, charges and emits `Requested`. For
each attempt it calls a transport, which comes back to the asyncio loop to ask the real model.
"""

from collections.abc import AsyncGenerator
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
from pydantic_ai.models.wrapper import WrapperModel

from nursery_guard import Session
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.loop import warn_of_no_price
from nursery_guard._models.loop.outages import Health
from nursery_guard._models.loop.partial_output import PartialOutput
from nursery_guard._models.loop.requests import FailedForGood, Requester
from nursery_guard._models.loop.routes import Receive, Route
from nursery_guard._models.pydantic_ai import chunks as _chunks
from nursery_guard._models.pydantic_ai.model_facts import (
    cost_of,
    name_of,
    price_of,
    takes_max_retries,
)
from nursery_guard._models.pydantic_ai.reporting_model import reporting
from nursery_guard._util.interrupts import protected
from nursery_guard.config import Config
from nursery_guard.portals import Portal, on_asyncio
from nursery_guard.quota import Quota


@protected
@attrs.frozen
class Gateway:
    """Home's side of one run's requests."""

    config: Config
    quota: Quota | None
    partial: PartialOutput
    unstreamed: set[str] = attrs.Factory(set)
    """The models whose streams cannot be trusted to be whole. Only the asyncio loop uses it."""

    async def ask(self, session: Session, route: Route, request: ChatRequest) -> None:
        if route.price is None:
            warn_of_no_price(session, route.model)
        requester = Requester(
            session=session,
            config=self.config,
            quota=self.quota,
            route=route,
            partial=self.partial,
            health=Health(),
            has_fallback=False,
        )
        await requester.ask(request)


class GatedModel(WrapperModel):
    def __init__(self, wrapped: Model, portal: Portal, gateway: Gateway, *, overdraw: bool) -> None:
        super().__init__(wrapped)
        self._portal = portal
        self._gateway = gateway
        self._overdraw = overdraw

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        model, name = self.wrapped, name_of(self.wrapped)
        settings: ai.ModelSettings = {**(model.settings or {}), **(model_settings or {})}
        if takes_max_retries(model):
            settings["max_retries"] = 0  # or the client would hide its 429s from the gate
        price, is_configured = price_of(model, self._gateway.config.prices)
        exchange = _Exchange(
            session=self._gateway.partial.session,
            model=model,
            messages=messages,
            settings=settings,
            parameters=model_request_parameters,
            reports_cost=not is_configured,
            unstreamed=self._gateway.unstreamed,
        )
        route = Route(
            model=name,
            name=model.model_name,
            url=None,
            provider=model.system,
            transport=exchange.attempt,
            params={"max_tokens": settings.get("max_tokens")},
            context=None,
            price=price,
        )
        request = _chunks.request_like(messages, model_request_parameters, self._overdraw)
        try:
            await self._portal.call(self._gateway.ask, route, request)
        except FailedForGood as failed:
            # The agent's own capabilities fall back and compact by the class of the error.
            error = exchange.error or ai.ModelAPIError(model.model_name, failed.error.message)
        else:
            assert exchange.response is not None
            return exchange.response
        raise error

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


@attrs.define(kw_only=True)
class _Exchange:
    """One request, and what came of its latest attempt."""

    session: Session
    model: Model
    messages: list[ai.ModelMessage]
    settings: ai.ModelSettings
    parameters: ModelRequestParameters
    reports_cost: bool
    unstreamed: set[str]

    response: ai.ModelResponse | None = None
    error: Exception | None = None

    @protected
    async def attempt(self, body: dict[str, Any], receive: Receive) -> None:
        """The requester's transport."""
        self.error = None
        await on_asyncio(self._ask_model)(self.session, receive)

    async def _ask_model(self, portal: Portal, receive: Receive) -> None:
        async def report(*chunks: _chunks.Chunk) -> None:
            for chunk in chunks:
                await portal.call(_pass_on, receive, chunk)

        model = reporting(self.model, report, self.unstreamed)
        try:
            response = await model.request(self.messages, self.settings, self.parameters)
        except (ai.ModelAPIError, ai.FallbackExceptionGroup) as error:
            self.error = error
            await report(_chunks.chunk_of_error(error))
        else:
            self.response = response
            usd = cost_of(response) if self.reports_cost else None
            await report(_chunks.last_chunk(response.usage, usd))


def _pass_on(session: Session, receive: Receive, chunk: _chunks.Chunk) -> None:
    receive(chunk)
