"""The choice of address, name and key. Nothing here makes a request."""

import pytest

from nursery_guard._models.loop.endpoints import OPENAI_URL, Endpoints
from nursery_guard.config import Provider
from nursery_guard.loop import ProviderError

ACME, LOCAL, GIVEN, PROXY = (
    f"http://127.0.0.1/{name}" for name in ("acme", "local", "given", "proxy")
)
PROVIDERS = {
    "acme": Provider(ACME, "ACME_KEY"),
    "local": Provider(LOCAL),
    "homeless": Provider(None, "ACME_KEY"),
    "proxy": Provider(PROXY, "OPENAI_API_KEY"),
}


@pytest.fixture(autouse=True)
def _keys(monkeypatch, _own_environment):
    monkeypatch.setenv("ACME_KEY", "acme's")
    monkeypatch.setenv("OPENAI_API_KEY", "openai's")
    monkeypatch.setenv("MY_KEY", "mine")


def route(model, base_url=None, own_model=None, api_key_env=None):
    endpoints = Endpoints(PROVIDERS, base_url, own_model, api_key_env)
    endpoint = endpoints.endpoint_of(model)
    return endpoint.url, endpoints.name_of(model), endpoint.key


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        (["acme/org/big"], (ACME, "org/big", "acme's")),
        (["acme/big", GIVEN, "other/big"], (ACME, "big", "acme's")),
        (["acme/small", GIVEN, "acme/big"], (GIVEN, "small", "acme's")),
        (["local/big"], (LOCAL, "big", None)),
        (["homeless/big", GIVEN], (GIVEN, "big", "acme's")),
        (["openai/big"], (OPENAI_URL, "big", "openai's")),
        (["big"], (OPENAI_URL, "big", "openai's")),
        (["openai/big", GIVEN], (GIVEN, "openai/big", None)),
        (["big", f"{OPENAI_URL}/"], (OPENAI_URL, "big", "openai's")),
        (["big", GIVEN, "big", "MY_KEY"], (GIVEN, "big", "mine")),
        (["big", GIVEN, "big", "OPENAI_API_KEY"], (GIVEN, "big", "openai's")),
        (["big", None, "big", "MY_KEY"], (OPENAI_URL, "big", "mine")),
        (["big", None, "acme/big", "MY_KEY"], (OPENAI_URL, "big", "openai's")),
        (["acme/big", GIVEN, "big", "MY_KEY"], (ACME, "big", "acme's")),
        (["acme/big", GIVEN, "acme/big", "MY_KEY"], (GIVEN, "big", "mine")),
        (["proxy/big"], (PROXY, "big", "openai's")),
        (["proxy/big", GIVEN, "proxy/big"], (GIVEN, "big", None)),
        (["org/big", f"{LOCAL}/"], (LOCAL, "org/big", None)),
        (["org/big", ACME], (ACME, "org/big", "acme's")),
    ],
)
def test_a_model_has_an_address_a_name_and_a_key(given, chosen):
    assert route(*given) == chosen


def test_the_key_of_openai_goes_to_the_address_that_stands_in_for_it(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{GIVEN}/")
    assert route("big") == route("big", GIVEN) == (GIVEN, "big", "openai's")
    assert route("big", f"{GIVEN}/other") == (f"{GIVEN}/other", "big", None)


def test_a_named_variable_must_be_set():
    with pytest.raises(ProviderError, match="NO_SUCH_KEY is not set"):
        route("big", GIVEN, "big", "NO_SUCH_KEY")


def test_a_server_of_ones_own_needs_no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("OPENAI_BASE_URL", GIVEN)
    assert route("org/big") == route("org/big", GIVEN) == (GIVEN, "org/big", None)


@pytest.mark.parametrize(
    ("model", "variable", "value", "words"),
    [
        ("acme/big", "ACME_KEY", " ", "ACME_KEY is not set"),
        ("acme/big", "ACME_KEY", "secret\nsecret", "ACME_KEY has a character"),
        ("acme/big", "ACME_KEY", "“secret”", "ACME_KEY has a character"),
        ("openai/big", "OPENAI_API_KEY", "", "OPENAI_API_KEY is not set"),
        ("amce/big", "OPENAI_BASE_URL", "", r"no address .* \[providers.amce\]"),
        ("homeless/big", "OPENAI_BASE_URL", GIVEN, "no address"),
        ("big", "OPENAI_BASE_URL", "http://me:secret@127.0.0.1", "OPENAI_BASE_URL must be"),
    ],
)
def test_what_is_missing_is_named(model, variable, value, words, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ProviderError, match=words) as caught:
        route(model)
    assert "secret" not in str(caught.value)
