"""What a request is expected to cost, from what its caller knows and what earlier ones cost."""

from collections.abc import Callable

import attrs

from nursery_guard import Usage

UNKNOWN = Usage(usd=1, tokens=100_000)
"""What a reply is feared to cost, before any reply of its model has been charged."""
DOUBTS = (1, 1 / 4, 1 / 16, 1 / 64)
"""The share of that fear which is left after each charge. One cheap reply proves little."""
FADE = 0.9
"""How much of the dearest reply is remembered after each later one."""
FIRST_REPLY_TOKENS = 1_000
"""A rate is refilled, unlike a budget, so a plain guess serves until the first charge."""


@attrs.define
class Costs:
    """What the replies of one model have cost lately. The tokens leave out their known input."""

    usd: float = 0
    tokens: float = 0
    samples: int = 0

    @property
    def doubt(self) -> float:
        return DOUBTS[self.samples] if self.samples < len(DOUBTS) else 0


@attrs.frozen
class Estimate:
    """One request's estimate. It sharpens while the request waits, as others are charged."""

    costs: Costs
    input_tokens: int = 0
    usd: float | None = None
    """The caller's own figure for the whole request, which is taken at its word."""
    tokens: int | None = None
    """The same, in tokens."""
    hold: Callable[[], Usage] | None = None
    """The most that it can cost, from a caller that knows the model's price."""

    @property
    def usual_reply(self) -> int:
        return round(self.costs.tokens) if self.costs.samples else FIRST_REPLY_TOKENS

    def to_hold(self) -> Usage:
        """What to set aside in a budget, or under a cap."""
        if self.hold is not None:
            return self.hold()
        costs, usd, tokens = self.costs, self.usd, self.tokens
        if usd is None:
            usd = max(costs.usd, UNKNOWN.usd * costs.doubt)
        if tokens is None:
            tokens = self.input_tokens + round(max(costs.tokens, UNKNOWN.tokens * costs.doubt))
        return Usage(usd, tokens)

    def to_meter(self) -> int:
        """The tokens to count against a rate as the request begins."""
        if self.tokens is not None:
            return self.tokens
        return self.input_tokens + self.usual_reply

    def metered(self, charged: Usage, refund: bool) -> int:
        """The tokens that count in the end. What was only our own guess is always given back."""
        if refund:
            return charged.tokens
        stated = self.input_tokens if self.tokens is None else self.tokens
        return max(charged.tokens, stated)

    def learn(self, charged: Usage) -> None:
        """A request that was charged nothing has probably failed, and teaches nothing."""
        if charged.usd or charged.tokens:
            costs = self.costs
            costs.usd = max(charged.usd, costs.usd * FADE)
            costs.tokens = max(charged.tokens - self.input_tokens, costs.tokens * FADE)
            costs.samples += 1
