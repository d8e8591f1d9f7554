"""The code behind `nursery_guard.aio.sweep`."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from nursery_guard._app.sweeps.tally import Row
from nursery_guard._places import aio
from nursery_guard._places.portals import Placed
from nursery_guard.portals import on_asyncio

Item = TypeVar("Item")


async def sweep(
    fn: Callable[[Any, Item], Awaitable[object]], items: Iterable[Item], **options: Any
) -> list[Row]:
    """Run a sweep from asyncio. It takes the arguments of `nursery_guard.sweeps.sweep`.

    A cancel, or interrupting a notebook's kernel, stops every tree and waits for their cleanup.
    `observers` and a `limits` function are called in the trio thread.

    Args:
        fn: Called as `fn(portal, item)` on this loop, with the `Portal` of the item's root. To run
            it in another place, give `in_thread(fn)` or the like.
        items: Any finite iterable.
        **options: The other arguments of `nursery_guard.sweeps.sweep`.

    Returns:
        A `Row` for every item, in the order of `items`.

    Example:
        ```python
        rows = await aio.sweep(answer, questions, usd=5, journal="answers.journal")
        ```
    """
    # The meter and rich would double the time that importing `aio` takes.
    from nursery_guard._app.sweeps import from_trio

    placed = fn if isinstance(fn, Placed) else on_asyncio(fn)
    return await aio.run(from_trio.sweep, placed, list(items), **options)
