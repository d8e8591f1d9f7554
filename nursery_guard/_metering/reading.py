"""What a reply says of its own usage and cost, gathered from its events as they pass. No I/O."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nursery_guard._metering.apis import Api, Json
from nursery_guard._metering.prices import Tokens, provider_named

# A report beyond these is a server's bug, and would use up any budget.
_MOST_TOKENS = 100_000_000
_MOST_USD = 10_000

_TICKS_PER_USD = 10**10
_TOTALS = {"prompt_tokens", "completion_tokens", "total_tokens"}
_VARIANTS = ("service_tier", "speed")
_COSTS = frozenset({"cost", "estimated_cost", "cost_in_usd_ticks"})
_LABELS = {
    *("type", "role", "id", "status", "signature", "encrypted_content", "thoughtSignature"),
    *("data", "images", "result"),
}
"""The keys in a model's output that hold no text of its own: labels, and media in base64."""


class Reading:
    """One reply, so far."""

    def __init__(self, api: Api, *, keeps_events: bool = False) -> None:
        self.characters = 0
        """How much the model has produced."""
        self.ending: str | None = None
        """As `Api.ending` gives it, once the model has finished."""
        self.error: object = None
        """What the server reported in the middle of a reply, if anything."""
        self.model: str | None = None
        """The server's own name for the model that answered."""
        self.variant: dict[str, str] = {}
        self.counted: Tokens | None = None
        """The usage, if a framework has read the reply in our place."""
        self.events: list[Any] = []
        """Kept only for an observer that wants to know what was said."""
        self._keeps_events = keeps_events
        self._api = api
        self._usage: Json = {}
        self._searches: dict[str, int] = {}
        self._usd: float | None = None

    def add(self, event: Any) -> None:
        """Take in one event. Whatever is malformed in it is left for the caller to find."""
        api = self._api
        if self._keeps_events:
            self.events.append(event)
        try:
            summary = api.summary(event)
            usage = summary.get(api.usage_key)
            if usage and isinstance(usage, dict):
                # Messages reports the input first, and the output at the end.
                self._usage |= {key: value for key, value in usage.items() if value is not None}
                self.variant |= variant_of(summary) | variant_of(usage)
            model = summary.get("model")
            self.model = model if isinstance(model, str) else self.model
            self.error = self.error or summary.get("error")
            self.characters += _characters(api.output(event))
            self.ending = api.ending(event) or self.ending
            if searches := api.searches(event):
                self._searches |= {unit: count for unit, count in searches.items() if count}
        except (AttributeError, LookupError, TypeError):
            pass

    def add_headers(self, headers: Mapping[str, str]) -> None:
        """LiteLLM gives the cost in a header. For a stream it cannot know it yet, and says 0."""
        if cost := headers.get("x-litellm-response-cost"):
            with suppress(ValueError):
                self._usd = usd if 0 < (usd := float(cost)) <= _MOST_USD else None

    def tokens(self) -> Tokens | None:
        """What the server has reported, or None if that is missing or absurd."""
        if self.counted is not None:
            return self.counted
        api, usage = self._api, self._usage
        if api.flavor == "chat":
            usage = _in_openai_form(usage)
            if usage and not any(_has_counts(usage[key]) for key in usage.keys() - _TOTALS):
                return Tokens.of(int(usage["prompt_tokens"]), usage["completion_tokens"])
        try:
            _, used = provider_named(api.maker).extract_usage(
                {api.usage_key: usage}, api_flavor=api.flavor
            )
        except (ValueError, TypeError, ArithmeticError, AttributeError, LookupError):
            return None
        counts = {unit: count for unit, count in vars(used).items() if count}
        if "input_tokens" not in counts or max(counts.values()) > _MOST_TOKENS:
            return None
        return Tokens(self._searches | counts)

    def usd(self) -> float | None:
        """The cost that the server has reported, or None if that is missing or absurd."""
        usage = self._usage
        if _COSTS.isdisjoint(usage):
            return self._usd
        ticks = _number(usage, "cost_in_usd_ticks", _MOST_USD * _TICKS_PER_USD)  # xAI
        if ticks is not None:
            return ticks / _TICKS_PER_USD
        # OpenRouter, Vercel and LiteLLM; Perplexity; DeepInfra.
        for path in ("cost", "cost.total_cost", "estimated_cost"):
            cost = _number(usage, path, _MOST_USD)
            if cost is not None and usage.get("is_byok"):  # then `cost` is only the gateway's fee
                cost += _number(usage, "cost_details.upstream_inference_cost", _MOST_USD) or 0
            if cost is not None:
                return cost
        return self._usd


def variant_of(fields: Json) -> dict[str, str]:
    """The fields of a request or a reply that choose between a model's prices."""
    return {key: fields[key] for key in _VARIANTS if isinstance(fields.get(key), str)}


def _in_openai_form(usage: Json) -> Json:
    """Mend the usage of a server that only resembles OpenAI's."""
    read = _number(usage, "prompt_tokens")
    written = _number(usage, "completion_tokens")
    total = _number(usage, "total_tokens")
    if read is None or read < 1 or (written is None and total is None):
        return {}
    # Some servers leave thinking out of completion_tokens, and that field out when it is 0.
    written = written or 0
    thinking = _number(usage, "completion_tokens_details.reasoning_tokens") or 0
    if thinking > written:
        written += thinking
    mended = usage | {"completion_tokens": int(max(written, (total or 0) - read))}
    cached = _number(usage, "prompt_cache_hit_tokens")  # DeepSeek
    if cached and not _number(usage, "prompt_tokens_details.cached_tokens"):
        mended["prompt_tokens_details"] = {"cached_tokens": int(cached)}
    return mended


def _has_counts(details: object) -> bool:
    return any(details.values()) if isinstance(details, dict) else bool(details)


def _number(usage: Json, path: str, most: int = _MOST_TOKENS) -> float | None:
    key, _, inner = path.partition(".")
    value: Any = usage.get(key)
    if inner:
        value = value.get(inner) if type(value) is dict else None
    return value if type(value) in (int, float) and 0 <= value <= most else None


def _characters(output: object) -> int:
    total, parts = 0, [output]
    for part in parts:
        if type(part) is str:
            total += len(part)
        elif type(part) is list:
            parts += part
        elif type(part) is dict:
            parts += [value for key, value in part.items() if key not in _LABELS]
    return total
