"""The limits of one model or provider."""

import math

import attrs

from nursery_guard._util.checks import check_limit, check_type


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and more than 0, not {value}")


@attrs.frozen(kw_only=True)
class Rate:
    """What a provider allows for one model, or for all its models together. `None` is no limit.

    Raises:
        TypeError: A setting has the wrong type.
        ValueError: A number is not finite, or is 0 or less.

    Example:
        ```python
        Rate(concurrent=8, requests_per_minute=500, tokens_per_minute=200_000)
        ```
    """

    concurrent: int | None = None
    """How many requests may be in flight at once."""
    requests_per_minute: float | None = None
    """How many requests may begin in a minute."""
    tokens_per_minute: float | None = None
    """How many tokens may be used in a minute.

    A request counts as its estimate when it begins. If it is charged more, the rest counts too.
    """
    burst: float = 1
    """How many seconds' worth of the two rates may go at once, after a quiet spell.

    A request that is larger than this still passes, and those after it wait for longer.
    """
    refund: bool = False
    """Whether the part of a token estimate that was not charged is given back.

    Set it only if the provider's own meter does so. Anthropic's does, and OpenAI documents none.
    """

    def __attrs_post_init__(self) -> None:
        check_limit("concurrent", self.concurrent)
        for name in ("requests_per_minute", "tokens_per_minute"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        check_positive("burst", self.burst)
        check_type("refund", self.refund, bool)
