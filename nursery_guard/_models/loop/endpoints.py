"""Where a model's requests go, under which name and with which key.

An `OPENAI_` variable goes to OpenAI or to `OPENAI_BASE_URL`. It goes to another address only if
the user has named it together with that address.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

import attrs

from nursery_guard._models.loop.loop_errors import ProviderError
from nursery_guard._util.checks import url_fault
from nursery_guard._util.keys import OPENAI_KEY
from nursery_guard._util.models import provider_of
from nursery_guard.config import Provider

OPENAI_URL = "https://api.openai.com/v1"


@attrs.frozen
class Endpoint:
    url: str
    key: str | None = attrs.field(repr=False)
    is_openai: bool
    """Whether it gets the headers that the other `OPENAI_` variables set."""
    key_advice: str
    """What to tell the user if the server answers 401."""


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
    api_key_env: str | None = None
    """The variable with the key for the loop's own server."""

    def name_of(self, model: str) -> str:
        """What the server calls the model. Many have names with a slash of their own."""
        provider, _, rest = model.partition("/")
        ours = provider in self.providers or (provider == "openai" and self.base_url is None)
        return rest if ours and rest else model

    def endpoint_of(self, model: str) -> Endpoint:
        url = self._url_of(model).rstrip("/")
        there = (p for p in self.providers.values() if (p.base_url or "").rstrip("/") == url)
        provider = self.providers.get(provider_of(model)) or next(there, None)
        is_openai = provider is None and _is_openai(url)

        variable = None
        if self.api_key_env is not None and url == self._own_url():
            variable = self.api_key_env
        elif provider is not None:
            variable = _variable_of(provider, url)
        elif is_openai:
            variable = OPENAI_KEY

        key = None if variable is None else read_key(variable)
        # A local server behind OPENAI_BASE_URL may need no key.
        is_optional = is_openai and variable == OPENAI_KEY and url != OPENAI_URL
        if variable and not key and not is_optional:
            raise ProviderError(
                f"{model} needs an API key, and the environment variable {variable} is not set."
            )
        return Endpoint(url, key, is_openai, _key_advice(variable, key))

    def _own_url(self) -> str | None:
        """The loop's `base_url`, or else the address of its own model."""
        with suppress(ProviderError):  # that model has no address, which matters only to its runs
            return (self.base_url or self._url_of(self.own_model or "openai")).rstrip("/")
        return None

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


def _is_openai(url: str) -> bool:
    return url in (OPENAI_URL, os.environ.get("OPENAI_BASE_URL", "").rstrip("/"))


def _variable_of(provider: Provider, url: str) -> str | None:
    """A provider's key follows it to the loop's `base_url`, unless that key is OpenAI's."""
    variable = provider.api_key_env
    is_its_own_address = url == (provider.base_url or "").rstrip("/")
    if variable and variable.startswith("OPENAI_") and not (is_its_own_address or _is_openai(url)):
        return None
    return variable


def _key_advice(variable: str | None, key: str | None) -> str:
    if key is not None:
        return f"The key that was sent is the one in {variable}."
    if variable is not None:
        return f"No key was sent, because {variable} is not set."
    return (
        f"No key was sent: {OPENAI_KEY} goes only to OpenAI or to OPENAI_BASE_URL. Name the "
        "variable that holds this server's key with api_key_env or --api-key-env."
    )
