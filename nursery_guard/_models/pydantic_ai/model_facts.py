"""What is known of a pydantic-ai model before it is asked."""

import sys
from collections.abc import Mapping
from contextlib import suppress

from pydantic_ai import ModelResponse, RequestUsage
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from nursery_guard.config import Price

_SAMPLE = 1000
"""Tokens. Few enough to be in the first tier of a price that rises with the prompt's length."""


def name_of(model: Model | str) -> str:
    """Its name as `provider/model`, which rates, pools and prices go by."""
    if isinstance(model, str):
        return model.replace(":", "/", 1)
    return f"{model.system}/{model.model_name}"


def can_stream(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        overrides_only_request = (
            type(model).request is not WrapperModel.request
            and type(model).request_stream is WrapperModel.request_stream
        )
        # A stream would go straight past such a wrapper.
        return not overrides_only_request and can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return False  # it would accept a streamed reply without applying its rules
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


def speaks_chat_completions(model: Model) -> bool:
    """Whether it uses OpenAI's chat API, as the clients for Ollama and most gateways do."""
    if isinstance(model, WrapperModel):
        return speaks_chat_completions(model.wrapped)
    module = sys.modules.get("pydantic_ai.models.openai")  # an import would need `openai`
    return module is not None and isinstance(model, module.OpenAIChatModel)


def takes_max_retries(model: Model) -> bool:
    """A model that ignores that setting warns of it."""
    if isinstance(model, WrapperModel):
        return takes_max_retries(model.wrapped)
    return "max_retries" not in model.unsupported_settings


def cost_of(response: ModelResponse) -> float | None:
    """The dollars that a gateway reported, or else those by pydantic-ai's prices, if it has any."""
    if response.usage.cost is not None:
        return float(response.usage.cost)
    with suppress(LookupError, ValueError):
        return float(response.cost().total_price)
    return None


def price_of(model: Model, prices: Mapping[str, Price]) -> tuple[Price | None, bool]:
    """Its price, and whether that is the config's. A `FallbackModel`'s is that of its dearest."""
    own = prices.get(name_of(model))
    if own is not None:
        return own, True
    members = _members(model)
    known = [prices.get(name_of(each)) or _listed_price(each) for each in members]
    dearest = max(filter(None, known), key=lambda price: price.output, default=None)
    return dearest, any(name_of(each) in prices for each in members)


def _members(model: Model) -> list[Model]:
    inner = model
    while isinstance(inner, WrapperModel):
        inner = inner.wrapped
    if isinstance(inner, FallbackModel):
        return [member for each in inner.models for member in _members(each)]
    return [model]


def _listed_price(model: Model) -> Price | None:
    """pydantic-ai's price, for estimates and for replies that are cut short."""

    def cost(usage: RequestUsage) -> float | None:
        return cost_of(
            ModelResponse(
                [],
                usage=usage,
                model_name=model.model_name,
                provider_name=model.system,
                provider_url=model.base_url,
            )
        )

    to_read = cost(RequestUsage(input_tokens=_SAMPLE))
    to_write = cost(RequestUsage(output_tokens=_SAMPLE))
    if to_read is None or to_write is None:
        return None
    return Price(input=to_read * 1e6 / _SAMPLE, output=to_write * 1e6 / _SAMPLE)
