"""Where a model's requests go, under which name and with which key."""

import os
from collections.abc import Mapping

import attrs

from nursery_guard._util.checks import url_fault
from nursery_guard._util.keys import OPENAI_KEY
from nursery_guard._util.models import provider_of
from nursery_guard.config import Provider
from nursery_guard.loop._errors import ProviderError

OPENAI_URL = "https://api.openai.com/v1"


@attrs.frozen
class Endpoint:
    url: str
    key: str | None = attrs.field(repr=False)
    configured: bool
    """It is a provider's from the config, and so gets none of the OPENAI_ variables."""


def read_key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP client would quote it in its error
        raise ProviderError(
            f"The environment variable {variable} has a character that no API key has, "
            "such as a line break."
        )
    return key or None


@attrs.frozen
class Endpoints:
    providers: Mapping[str, Provider]
    base_url: str | None
    own_model: str | None
    """The one that `base_url` was given with. For its provider, that beats the config."""

    def name_of(self, model: str) -> str:
        """What the server calls the model. Many have names with a slash of their own."""
        provider, _, rest = model.partition("/")
        ours = provider in self.providers or (provider == "openai" and self.base_url is None)
        return rest if ours and rest else model

    def provider_for(self, model: str, url: str | None) -> str | None:
        """Who serves the model. A name such as `Qwen/Qwen3-8B` says only who made it."""
        if provider_of(model) in self.providers:
            return provider_of(model)
        return "openai" if url == OPENAI_URL else None

    def endpoint_of(self, model: str) -> Endpoint:
        url = self._url_of(model).rstrip("/")
        there = (p for p in self.providers.values() if (p.base_url or "").rstrip("/") == url)
        provider = self.providers.get(provider_of(model)) or next(there, None)
        variable = OPENAI_KEY if provider is None else provider.api_key_env
        key = None if variable is None else read_key(variable)
        if variable and not key and (provider or url == OPENAI_URL):
            raise ProviderError(
                f"{model} needs an API key, and the environment variable {variable} is not set."
            )
        return Endpoint(url, key, configured=provider is not None)

    def _url_of(self, model: str) -> str:
        name = provider_of(model)
        provider = self.providers.get(name)
        overridden = self.base_url and self.own_model and name == provider_of(self.own_model)
        if provider and provider.base_url and not overridden:
            return provider.base_url
        if self.base_url:
            return self.base_url
        if (provider is None or name == "openai") and (url := os.environ.get("OPENAI_BASE_URL")):
            if fault := url_fault(url):
                raise ProviderError(f"The environment variable OPENAI_BASE_URL {fault}.")
            return url
        if name == "openai" or (name == model and provider is None):
            return OPENAI_URL
        raise ProviderError(
            f"There is no address for {model}. "
            f"Give a base URL, or set base_url under [providers.{name}] in the config."
        )
