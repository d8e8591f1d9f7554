"""A sweep is a map, in which each subagent opens the tree of one item."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Set
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from nursery_guard import Budget, Limits, RootSession, Session, open_session
from nursery_guard._app.sweeps.pacing import Pacer
from nursery_guard._app.sweeps.tally import Tally
from nursery_guard._metering import as_refusal, name_sample
from nursery_guard._policy.config import within_depth_left
from nursery_guard._util.ids import digest
from nursery_guard._util.interrupts import await_user, protected
from nursery_guard.config import Config
from nursery_guard.patterns import map_subagents


@protected
@attrs.frozen(kw_only=True)
class SweepRun:
    fn: Callable[[Session, Any], Awaitable[object]]
    tallies: list[Tally]
    limits: list[Limits]
    """These two lists have an entry for each item."""
    config: Config
    usd_each: float | None

    async def run(self, top: RootSession) -> None:
        """`top` has the meter, and the cap on the whole sweep."""
        pacer = Pacer(top.budgets, self._new_budget().usd)
        names = list(_sample_names(self.tallies))
        all_names = set(names)

        async def take_turn(_: Session, index: int) -> None:
            tally = self.tallies[index]
            if not await pacer.begin(index, tally):
                return
            began, value, error = trio.current_time(), None, None
            try:
                async with self._open_tree(index, f"{top.id}-{index}") as root:
                    tally.root = root
                    root.observe_nested(tally.count)
                    name_sample(root, names[index], all_names)
                    value = await await_user(_call, self.fn, root, tally.row.item)
            except Exception as raised:
                error = as_refusal(tally.root or top, raised)
            finally:
                tally.end(value, error, trio.current_time() - began)
                pacer.end(tally)

        # A budget that is used up refuses the map too, which leaves those items not started.
        await map_subagents(top, take_turn, range(len(names)), return_exceptions=True)

    def _open_tree(self, index: int, id: str) -> AbstractAsyncContextManager[RootSession]:
        config = self.config
        return open_session(
            within_depth_left(self.limits[index]),
            id=id,
            capacity=config.capacity(),
            budget=self._new_budget(),
            observers=[self.tallies[index].count],
            stale_after=config.stale_after,
            first_heartbeat=config.first_heartbeat,
            stop_grace=config.stop_grace,
        )

    def _new_budget(self) -> Budget:
        """Even with no limit, it shows what the item holds."""
        given = self.config.budget() or Budget()
        usd = given.usd if self.usd_each is None else self.usd_each
        return Budget(usd, given.tokens, given.hard)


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
