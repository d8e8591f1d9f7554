"""The code behind `nursery_guard.sweeps.sweep`: its arguments, and the tree around the items."""

import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from typing import TypeVar

from nursery_guard import Budget, Limits, Session, open_session
from nursery_guard._app.sweeps.progress import showing_progress
from nursery_guard._app.sweeps.running import SweepRun
from nursery_guard._app.sweeps.tally import Row, Tally
from nursery_guard._util.checks import check_callable, check_int, check_quantity, check_type
from nursery_guard._util.extras import check_in_trio
from nursery_guard.config import Config
from nursery_guard.events import Event
from nursery_guard.meter import open_meter

Item = TypeVar("Item")


async def sweep(
    fn: Callable[[Session, Item], Awaitable[object]],
    items: Iterable[Item],
    *,
    config: Config = Config(),  # noqa: B008 (it is frozen)
    limits: Limits | Callable[[Item], Limits] | None = None,
    parallel: int = 8,
    usd: float | None = None,
    usd_each: float | None = None,
    journal: str | os.PathLike[str] | None = None,
    offline: bool = False,
    observers: Iterable[Callable[[Event], object]] = (),
    progress: bool = True,
) -> list[Row]:
    """Run `fn(session, item)` for each item, as the root of a tree of its own.

    One item's failure or spent budget touches no other. A tree or host that `fn` opens is under
    the same meter, journal and budgets.

    A cancel or Ctrl-C stops every tree, waits for their cleanup, and returns no rows. With a
    journal, a rerun gets the replies that had finished for free.

    Args:
        fn: An async function. What it returns or raises goes into the item's row.
        items: Any finite iterable. All are taken before the first begins, and they begin in order.
        config: Its limits, capacity and budget apply to each tree apart. Its prices, rates and
            quota apply to all together.
        limits: The limits of each tree in place of the config's, or a function that gives them
            for an item.
        parallel: The most items that run at once.
        usd: The most dollars for the whole sweep, replayed ones included. An item begins only if
            what is left should pay for it and for all that have begun. So fewer run at once near
            the cap, and the rest are not started. Without `usd_each`, the first item runs alone,
            to show what one costs.
        usd_each: The most dollars for each item, in place of the config's.
        journal: A file that keeps each finished reply, as for `open_meter`. Among equal requests,
            each item gets the reply that it had before.
        offline: Whether to send nothing. A request that is not stored then fails its item.
        observers: Each is called with every event of each item's tree, and of the trees inside it.
        progress: Whether to show a line of progress, in a terminal or a notebook.

    Returns:
        A `Row` for every item, in the order of `items`.

    Raises:
        JournalError: The journal cannot be opened.
        QuotaError: The quota's store cannot be used.

    Example:
        ```python
        rows = await sweep(answer, questions, usd=5, journal="answers.journal")
        table = pandas.DataFrame(rows)
        ```
    """
    check_in_trio("sweep", "nursery_guard.aio.sweep")
    check_callable("fn", fn)
    check_type("config", config, Config)
    check_int("parallel", parallel)
    if usd_each is not None:
        check_quantity("usd_each", usd_each)
    total = None if usd is None else Budget(usd)
    tallies = [Tally(Row(item), total.usd if total else None) for item in items]
    limits = config.limits if limits is None else limits
    run = SweepRun(
        fn=fn,
        tallies=tallies,
        limits=[limits(it.row.item) if callable(limits) else limits for it in tallies],
        config=config,
        usd_each=usd_each,
    )
    for each in run.limits:
        check_type("limits", each, Limits)

    async with (
        open_session(Limits(tree=None, breadth=parallel), budget=total) as top,
        open_meter(top, config, journal=journal, offline=offline),
    ):
        for observer in observers:
            check_callable("each of observers", observer)
            top.observe_nested(observer)
        with showing_progress(top, tallies) if progress else nullcontext():
            await run.run(top)
    return [tally.row for tally in tallies]
