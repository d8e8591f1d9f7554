"""The rules of retrying: which errors, after how long, and with which model."""

import math
import random
from collections.abc import Iterable

import attrs
import trio

from nursery_guard import SpawnRefusedError, SubagentCancelledError
from nursery_guard._util.checks import check_int, check_seconds, check_text
from nursery_guard._util.exceptions import is_a, leaves

_MOST_DOUBLINGS = 32
"""Even a millisecond is then 50 days. Without a bound, the factor would overflow a float."""

_jitter: trio.lowlevel.RunVar[random.Random] = trio.lowlevel.RunVar("jitter")


def _tuple_of_models(models: Iterable[str]) -> tuple[str, ...]:
    if isinstance(models, str) or not isinstance(models, Iterable):
        raise TypeError(f"models must be a list of model names, not {models!r}")
    return tuple(models)


@attrs.frozen
class Retry:
    """When and how a subagent that failed is run again.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range.

    Example:
        ```python
        Retry(4, on=(ConnectionError, SubagentTimeoutError), models=["acme/large"])
        ```
    """

    attempts: int = 3
    """The most runs, the first included."""

    on: type[Exception] | tuple[type[Exception], ...] = attrs.field(default=Exception, kw_only=True)
    """The errors to retry. The default includes `SubagentTimeoutError`.

    An exception group is retried if each of its errors would be. A cancel, or a refusal that
    waiting cannot cure, is never retried.
    """

    delay: float = attrs.field(default=0.5, kw_only=True)
    """Seconds before the second attempt. It doubles each time, and jitter adds up to half."""

    models: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_tuple_of_models)
    """The models of the second attempt, the third and so on. Later attempts stay on the last."""

    def __attrs_post_init__(self) -> None:
        check_int("attempts", self.attempts)
        for kind in self.on if isinstance(self.on, tuple) else (self.on,):
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TypeError(
                    f"on must be an Exception class or a tuple of them, not {self.on!r}"
                )
        check_seconds("delay", self.delay)
        if self.delay == math.inf:
            raise ValueError("delay must be finite")
        for model in self.models:
            check_text("each of models", model)


def should_retry(retry: Retry, error: Exception, attempts_made: int) -> bool:
    """Whether another attempt follows this error."""
    if attempts_made >= retry.attempts:
        return False
    causes = list(leaves(error))
    if any(map(_is_final, causes)):
        return False
    if issubclass(type(error), retry.on):
        return True
    return all(issubclass(type(cause), retry.on) for cause in causes)


def _is_final(error: BaseException) -> bool:
    if is_a(error, SpawnRefusedError):
        return not error.retryable
    return is_a(error, SubagentCancelledError)


def next_delay(retry: Retry, attempts_made: int) -> float:
    """The seconds to let pass before the next attempt."""
    try:
        jitter = _jitter.get()
    except LookupError:
        # Trio's real clock starts at a random time and a virtual clock at 0. So processes differ
        # from each other, and a test repeats itself.
        jitter = random.Random(trio.current_time())
        _jitter.set(jitter)
    doublings = min(attempts_made - 1, _MOST_DOUBLINGS)
    return retry.delay * (1 << doublings) * jitter.uniform(1, 1.5)


def next_model(retry: Retry, attempts_made: int) -> str | None:
    """The model of the next attempt, or None to keep the last attempt's."""
    if attempts_made > len(retry.models):
        return None
    return retry.models[attempts_made - 1]
