"""What a meter knows of one model: who serves it, its price, and what its replies have shown."""

import json
from collections.abc import AsyncIterator, Mapping

import attrs
import trio

from nursery_guard import Session
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.prices import (
    ConfiguredPrice,
    Tariff,
    Tokens,
    Variant,
    listed_price,
    provider_at,
)
from nursery_guard._util.interrupts import protected_asynccontextmanager
from nursery_guard._util.models import provider_of
from nursery_guard._util.text import one_line
from nursery_guard.config import Price, Provider

UNCAPPED_OUTPUT = 16_384
"""The tokens that are held for a reply with no cap, until a larger one has been seen."""
FEWEST_BYTES_PER_TOKEN = 3
"""English has about four, so this estimates on the high side until denser text has been seen."""

_MOST_SILENT = 2
"""Replies that report no usage show nothing of costs, but must not keep a model free for ever."""
_LARGE_REQUEST = 1_000
"""Tokens. The cost of a smaller request may be mostly a flat fee, which is no markup."""
_MOST_MARKUP_IF_SMALL = 2
_SMALL_PROMPT = 2_000
"""Bytes. In a smaller prompt, the server's own wrapping says more than the text does."""
_USUAL_SHAPE = Price(input=1, output=5, cached_input=0.1)
"""Splits a reported cost between input and output, for a model that has no price."""


@attrs.define(eq=False, kw_only=True)
class MeteredModel:
    name: str
    """As `provider/model`, if its provider is known."""
    provider: str | None
    """Who serves it, if its address says so."""
    tariff: Tariff | None
    largest_output: int = UNCAPPED_OUTPUT
    bytes_per_token: float = FEWEST_BYTES_PER_TOKEN
    silent_replies: int = 0
    """Those that were paid for, but broke off or reported no usage."""
    _markup: float | None = None
    """The most that its server has billed, as a multiple of the price that we have for it."""
    _is_unpriceable: bool = False
    """A whole reply has come with no cost. That matters only if it has no price."""
    _probe: trio.Event | None = None
    """Set when the request that will show whether its server reports costs has ended."""

    @property
    def is_priced(self) -> bool:
        return self.tariff is not None or self._markup is not None

    def price_to_hold(self, input_tokens: int, variant: Variant) -> Price | None:
        """The most that its tokens are expected to cost, or None if nothing is known."""
        if self.tariff is not None:
            price, factor = self.tariff.at(input_tokens, variant), max(1, self._markup or 1)
        elif self._markup is not None:
            price, factor = _USUAL_SHAPE, self._markup
        else:
            return None
        dearest_input = max(price.input, price.cache_write or 0)  # all may be written to the cache
        return Price(dearest_input * factor, price.output * factor)

    def learn_sizes(self, request_bytes: int, tokens: Tokens, choices: int) -> None:
        self.largest_output = max(self.largest_output, tokens.output // choices)
        if request_bytes > _SMALL_PROMPT:
            # No text has more tokens than bytes. Any others came from outside the request.
            with_margin = max(1, 0.9 * request_bytes / tokens.input)
            self.bytes_per_token = min(self.bytes_per_token, with_margin)

    def learn_cost(self, tokens: Tokens, variant: Variant, billed: float | None) -> None:
        """Take in what the server said of a whole reply's cost, which may be nothing."""
        if billed is None:
            self._is_unpriceable = True
            return
        ours = tokens.usd(_USUAL_SHAPE) if self.tariff is None else self.tariff.usd(tokens, variant)
        if self.tariff is not None and tokens.input + tokens.output < _LARGE_REQUEST:
            billed = min(billed, ours * _MOST_MARKUP_IF_SMALL)
        if ours:
            self._markup = max(self._markup or 0, billed / ours)

    @protected_asynccontextmanager
    async def priced_or_alone(self, session: Session, label: str) -> AsyncIterator[None]:
        """Let a request go under a dollar cap. While no price is known, only one goes at a time.

        Raises:
            MeterError: The model has no price, and its server does not report costs.
        """
        while self._probe is not None:
            with session.throttled("price"):
                await self._probe.wait()
        if self.is_priced:
            yield
            return
        if self._is_unpriceable or self.silent_replies >= _MOST_SILENT:
            raise MeterError(
                f"{one_line(label, 100)} has no known price and its server reports no cost, so a "
                "cap in dollars cannot bind it. Check the name, or add these lines to the config, "
                "in dollars per million tokens (0 for a free model):\n"
                f"[prices.{json.dumps(label[:100])}]\ninput = 1.00\noutput = 5.00"
            )
        self._probe = probe = trio.Event()
        try:
            yield
        finally:
            self._probe = None
            probe.set()


def look_up(
    model: str, url: str | None, prices: Mapping[str, Price], providers: Mapping[str, Provider]
) -> MeteredModel:
    """Identify a model by its name, with or without `provider/`, and its server's address."""
    listed_provider = provider_at(url)
    listed = listed_price(model, listed_provider)
    implied = listed.provider.id if listed else None

    if "/" in model and provider_of(model) in providers:
        provider: str | None = provider_of(model)
    else:
        there = [name for name, each in providers.items() if _is_under(url, each.base_url)]
        # Several providers of the config may share one gateway.
        likely = [name for name in there if f"{name}/{model}" in prices or name == implied]
        provider = next(iter(likely + there), listed_provider)

    prefix = provider or (None if "/" in model else implied)
    name = model if prefix is None or model.startswith(f"{prefix}/") else f"{prefix}/{model}"
    names = (model, name, name.partition("/")[2] if prefix or implied else model)
    configured = next((prices[each] for each in names if each in prices), None)
    tariff = listed if configured is None else ConfiguredPrice(configured)
    return MeteredModel(name=name, provider=provider, tariff=tariff)


def _is_under(url: str | None, base_url: str | None) -> bool:
    return bool(url and base_url and f"{url}/".startswith(f"{base_url.rstrip('/')}/"))
