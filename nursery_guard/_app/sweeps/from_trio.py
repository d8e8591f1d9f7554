"""The code behind `nursery_guard.sweeps.sweep`.

A sweep is a map, in which each subagent opens the tree of one item. The map's own root has the
meter, and the cap on the whole sweep.
"""

import inspect
import json
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Set
from contextlib import nullcontext
from typing import TypeVar

import trio

from nursery_guard import Budget, Limits, Session, open_session
from nursery_guard._app.sweeps.pacing import Pacer
from nursery_guard._app.sweeps.progress import showing_progress
from nursery_guard._app.sweeps.tally import Row, Tally
from nursery_guard._metering import as_refusal, name_sample
from nursery_guard._policy.config import within_depth_left
from nursery_guard._util.checks import check_callable, check_int, check_quantity, check_type
from nursery_guard._util.extras import check_in_trio
from nursery_guard._util.ids import digest
from nursery_guard._util.interrupts import await_user, protected
from nursery_guard.config import Config
from nursery_guard.events import Event
from nursery_guard.meter import open_meter
from nursery_guard.patterns import map_subagents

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
    limits_of = [limits(it.row.item) if callable(limits) else limits for it in tallies]
    for each in limits_of:
        check_type("limits", each, Limits)
    given = config.budget() or Budget()  # even with no limit, it shows what an item holds
    usd_each = given.usd if usd_each is None else usd_each
    names = list(_sample_names(tallies))
    all_names = set(names)

    @protected
    async def take_turn(_: Session, index: int) -> None:
        tally = tallies[index]
        if not await pacer.begin(index, tally):
            return
        began, value, error = trio.current_time(), None, None
        try:
            async with open_session(
                within_depth_left(limits_of[index]),
                id=f"{top.id}-{index}",
                capacity=config.capacity(),
                budget=Budget(usd_each, given.tokens, given.hard),
                observers=[tally.count],
                stale_after=config.stale_after,
                first_heartbeat=config.first_heartbeat,
                stop_grace=config.stop_grace,
            ) as root:
                tally.root = root
                root.observe_nested(tally.count)
                name_sample(root, names[index], all_names)
                value = await await_user(_call, fn, root, tally.row.item)
        except Exception as raised:
            error = as_refusal(tally.root or top, raised)
        finally:
            tally.end(value, error, trio.current_time() - began)
            pacer.end(tally)

    async with (
        open_session(Limits(tree=None, breadth=parallel), budget=total) as top,
        open_meter(top, config, journal=journal, offline=offline),
    ):
        for observer in observers:
            check_callable("each of observers", observer)
            top.observe_nested(observer)
        pacer = Pacer(top.budgets, usd_each)
        with showing_progress(top, tallies) if progress else nullcontext():
            # A budget that is used up refuses the map too, which leaves those items not started.
            await map_subagents(top, take_turn, range(len(tallies)), return_exceptions=True)
    return [tally.row for tally in tallies]


async def _call(fn: Callable[..., object], *args: object) -> object:
    awaitable = fn(*args)
    if not inspect.isawaitable(awaitable):
        raise TypeError(f"fn must be an async function, or in_thread(fn), but it is {fn!r}")
    return await awaitable


def _sample_names(tallies: list[Tally]) -> Iterator[str]:
    """Names that stay the same in a rerun, even if items have been added or moved."""
    seen = Counter[str]()
    for tally in tallies:
        try:
            text = json.dumps(tally.row.item, default=_describe)
        except (TypeError, ValueError):  # it has a key that JSON lacks, or contains itself
            text = _describe(tally.row.item)
        seen[text] += 1
        yield digest(text, seen[text])


def _describe(value: object) -> str:
    """Without a set's order or an object's address, which differ between processes."""
    if isinstance(value, Set):
        return repr(sorted(map(_describe, value)))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
