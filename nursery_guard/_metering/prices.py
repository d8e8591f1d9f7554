"""What tokens cost: by the config's prices, or else by the list that genai-prices bundles.

The list takes a third of a second to import, so it is imported for the first request. Its newer
copy on the network is never used, even if the program has fetched that.
"""

from __future__ import annotations

import functools
from collections.abc import ItemsView, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import attrs

from nursery_guard.config import Price

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, ModelPrice, Provider

Variant = Mapping[str, str]
"""What chooses between the prices of one model, such as `{"service_tier": "priority"}`."""

_PLAIN_UNITS = {
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_5m_tokens",
    "output_reasoning_tokens",
}
"""What a `Price` can price."""
_EXTRAS = {"requests_kcount", "output_reasoning_mtok"}
"""The prices of genai-prices that a `Price` lacks, and that even a plain request may pay."""


@attrs.frozen
class Tokens:
    """What one request used."""

    counts: Mapping[str, Any] = attrs.Factory(dict)
    """By the units of genai-prices, searches among them. A unit that was not used is left out."""

    @classmethod
    def of(cls, input: int = 0, output: int = 0) -> Tokens:
        return cls({"input_tokens": input, "output_tokens": output})

    @classmethod
    def counted_in(cls, usage: object) -> Tokens | None:
        """From an object with genai-prices' units as attributes. None if it counts no input."""
        from genai_prices import Usage

        with suppress(TypeError, ValueError):
            counts = {unit: count for unit, count in vars(Usage.from_raw(usage)).items() if count}
            return cls(counts) if "input_tokens" in counts else None
        return None

    @property
    def input(self) -> int:
        """All of the input, with what was read from the cache and written to it."""
        return int(self.counts.get("input_tokens", 0))

    @property
    def output(self) -> int:
        """All of the output, thinking included."""
        return int(self.counts.get("output_tokens", 0))

    @property
    def cached(self) -> int:
        return min(int(self.counts.get("cache_read_tokens", 0)), self.input)

    def usd(self, price: Price) -> float:
        cached = self.cached
        uncached = self.input - cached
        written = min(int(self.counts.get("cache_write_tokens", 0)), uncached)
        millionths = (
            (uncached - written) * price.input
            + cached * (price.input if price.cached_input is None else price.cached_input)
            + written * (price.input if price.cache_write is None else price.cache_write)
            + self.output * price.output
        )
        return millionths / 1e6


@attrs.frozen
class ConfiguredPrice:
    """A model's `[prices]` table."""

    price: Price
    source = "the config"

    def at(self, input_tokens: int, variant: Variant) -> Price:
        return self.price

    def usd(self, tokens: Tokens, variant: Variant) -> float:
        return tokens.usd(self.price)


@attrs.frozen(eq=False)
class ListedPrice:
    """A model's entry in genai-prices, which may vary with the prompt's length and the hour."""

    provider: Provider
    model: ModelInfo
    source = "genai-prices"
    _flat: Price | None = attrs.field(init=False)
    """Its price, if that is the same for every plain request. Most are."""
    _priced_apart: list[ItemsView[str, object]] = attrs.field(init=False)
    """The variants that have any price of their own."""

    @_priced_apart.default
    def _variants_with_prices(self) -> list[ItemsView[str, object]]:
        return [each.when.items() for each in self.model.price_variants or () if vars(each.prices)]

    @_flat.default
    def _flat_price(self) -> Price | None:
        prices = self.model.prices
        if isinstance(prices, list) or vars(prices).keys() & _EXTRAS:
            return None
        has_tiers = any(hasattr(price, "tiers") for price in vars(prices).values())
        return None if has_tiers else _plain_price(prices, 0)

    def at(self, input_tokens: int, variant: Variant) -> Price:
        """The price of plain text, for a prompt of this length."""
        if self._flat is not None and self._is_standard(variant):
            return self._flat
        return _plain_price(self._now(variant), input_tokens)

    def usd(self, tokens: Tokens, variant: Variant) -> float:
        is_plain = tokens.counts.keys() <= _PLAIN_UNITS
        if is_plain and self._flat is not None and self._is_standard(variant):
            return tokens.usd(self._flat)
        prices = self._now(variant)
        if vars(prices).keys() & _EXTRAS or not is_plain:
            from genai_prices import Usage

            # The general sum takes as long as all the rest of a request's metering.
            with suppress(ValueError):  # the counts contradict each other
                return float(prices.calc_price(Usage(**tokens.counts))["total_price"])
        return tokens.usd(_plain_price(prices, tokens.input))

    def _is_standard(self, variant: Variant) -> bool:
        """OpenAI's every reply names a service tier, which seldom has prices of its own."""
        return not (variant and any(when <= variant.items() for when in self._priced_apart))

    def _now(self, variant: Variant) -> ModelPrice:
        return self.model.get_prices(datetime.now(UTC), dict(variant))


Tariff = ConfiguredPrice | ListedPrice


def _plain_price(prices: ModelPrice, input_tokens: int) -> Price:
    def per_million(key: str) -> float | None:
        price = vars(prices).get(key)
        if price is None or not hasattr(price, "tiers"):
            return None if price is None else float(price)
        reached = [tier.price for tier in price.tiers if input_tokens > tier.start]
        return float(reached[-1] if reached else price.base)

    return Price(
        per_million("input_mtok") or 0,
        per_million("output_mtok") or 0,
        per_million("cache_read_mtok"),
        cache_write=per_million("cache_write_mtok"),
    )


@functools.cache
def _price_list() -> DataSnapshot:
    from genai_prices.data import providers
    from genai_prices.data_snapshot import DataSnapshot

    return DataSnapshot(providers, from_auto_update=False)


def provider_named(id: str) -> Provider:
    """One that is known to be in the list, such as an API's maker."""
    return _price_list().find_provider(None, id, None)


def provider_at(url: str | None) -> str | None:
    """The provider whose address this is, if the list knows it."""
    with suppress(LookupError):
        return None if url is None else _price_list().find_provider(None, None, url).id
    return None


@functools.lru_cache(maxsize=1024)
def listed_price(model: str, served_by: str | None = None) -> ListedPrice | None:
    """Look a model up at the provider that serves it, and else at the one that its name implies.

    Args:
        model: Its name, with or without `provider/` in front.
        served_by: The provider, if its address has shown that.
    """
    prefix, _, rest = model.partition("/")
    bare = model.rpartition("/")[2]
    # The last finds OpenAI's embeddings, whose names imply no provider.
    for provider, name in [
        (served_by, rest if prefix == served_by else model),
        (prefix, rest),
        (None, rest or model),
        (None, bare),
        ("openai", bare),
    ]:
        with suppress(LookupError):
            if name:
                return ListedPrice(*_price_list().find_provider_model(name, None, provider, None))
    return None
