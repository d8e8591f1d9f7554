"""The arguments that map, race and retry share: their types, and their checks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any, TypedDict

from nursery_guard import Budget, Grant
from nursery_guard._util.checks import check_callable


class SpawnOptions(TypedDict, total=False):
    """The options of `spawn_subagent`, except `name`."""

    model: str | None
    timeout: float | None
    stale_after: float | EllipsisType | None
    first_heartbeat: float | EllipsisType | None
    grant: Grant | None
    budget: Budget | None


def check_options(options: Mapping[str, object]) -> None:
    """Check the options' names. Their values are checked by the first start."""
    known = SpawnOptions.__annotations__
    for option in options:
        if option not in known:
            raise TypeError(f"there is no option {option!r}: use name, {', '.join(known)}")


def check_plain_function(name: str, value: Callable[..., object] | None) -> None:
    """Check an optional callback. Nothing would await an async one, so it would never run."""
    if value is None:
        return
    check_callable(name, value)
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{name} must be a plain function, but {value!r} is async")


def check_not_awaitable(name: str, returned: object) -> None:
    """Catch the async callback that only shows itself when called, such as one in a lambda."""
    if inspect.iscoroutine(returned):
        returned.close()
        raise TypeError(f"{name} must be a plain function, but it returned {returned!r}")


def one_argument_each(items: Iterable[Any]) -> Iterator[tuple[Any]]:
    """Turn each item into the arguments of its call, lazily."""
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise TypeError(f"items must be a list or another plain iterable, not {items!r}")
    return zip(items)
