"""What is known of a pydantic-ai model before it is asked."""

import sys

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel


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
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


def _unwrapped(model: Model) -> Model:
    return _unwrapped(model.wrapped) if isinstance(model, WrapperModel) else model


def speaks_chat_completions(model: Model) -> bool:
    """Whether it uses OpenAI's chat API, as the clients for Ollama and most gateways do."""
    module = sys.modules.get("pydantic_ai.models.openai")  # an import would need `openai`
    return module is not None and isinstance(_unwrapped(model), module.OpenAIChatModel)


def takes_max_retries(model: Model) -> bool:
    """A model that ignores that setting warns of it."""
    return "max_retries" not in _unwrapped(model).unsupported_settings


def has_fallbacks(model: Model) -> bool:
    return isinstance(_unwrapped(model), FallbackModel)
