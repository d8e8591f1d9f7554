import genai_prices
import pytest
from genai_prices.data import providers
from genai_prices.data_snapshot import DataSnapshot, set_custom_snapshot

from nursery_guard._metering.metered_model import look_up
from nursery_guard._metering.prices import ListedPrice, Tokens, listed_price


@pytest.mark.parametrize("read", [1000, 900_000])
def test_the_quick_sum_agrees_with_genai_prices(read):
    counts = {"input_tokens": read, "output_tokens": 70, "output_reasoning_tokens": 20}
    counts |= {"cache_read_tokens": 300, "cache_write_tokens": 200}
    usage = genai_prices.Usage(**counts)
    for provider in providers:
        for model in provider.models[::3]:
            ours = ListedPrice(provider, model).usd(Tokens(counts), {})
            assert ours == pytest.approx(float(model.calc_price(usage, provider).total_price))


def test_prices_that_a_program_has_fetched_are_not_used():
    set_custom_snapshot(DataSnapshot([], from_auto_update=True))
    try:
        assert listed_price("gpt-4o-2024-11-20").at(1, {}).input == 2.5
    finally:
        set_custom_snapshot(None)


@pytest.mark.parametrize(
    ("model", "url", "name", "priced_by"),
    [
        ("gpt-4o", None, "openai/gpt-4o", "openai"),
        ("openai/gpt-4o", "http://127.0.0.1/v1", "openai/gpt-4o", "openai"),
        ("openai/gpt-4o", "https://openrouter.ai/api/v1", "openrouter/openai/gpt-4o", "openrouter"),
        (
            "claude-sonnet-4-5",
            "https://api.anthropic.com",
            "anthropic/claude-sonnet-4-5",
            "anthropic",
        ),
        ("qwen3", "http://127.0.0.1/v1", "qwen3", None),
        ("acme/small", None, "acme/small", None),
    ],
)
def test_a_model_is_known_by_its_address_or_else_its_name(model, url, name, priced_by):
    found = look_up(model, url, {}, {})
    assert (found.name, found.tariff and found.tariff.provider.id) == (name, priced_by)
