"""A map's cost for each item, as the number of items grows a hundredfold.

Each item is one checkpoint, so only the overhead shows. The peer is `aiometer.run_all` on trio,
with the same cap. A figure is CPU time divided by items, and the median of rounds in which the
cases take turns. A small size is repeated within a round, so that each sample has as many items.
The largest size is run once.

The second table is for the shapes in which a loop around `wait_any` is quadratic: a large breadth,
and other children of the parent that stay alive throughout.
"""

import functools
import time

import aiometer
import trio
import trio.lowlevel

from benchmarks._measure import medians, table
from nursery_guard import Limits, open_session, start_subagent
from nursery_guard.patterns import map_subagents

SIZES = (1_000, 10_000, 100_000)
FEWEST_IN_A_SAMPLE = 10_000


async def work(session, item):
    await trio.lowlevel.checkpoint()
    return item


async def idle(session):
    await trio.sleep_forever()


async def by_map(count, breadth, bystanders=0):
    async with open_session(Limits(breadth=breadth, tree=None)) as root:
        for _ in range(bystanders):
            start_subagent(root, idle)
        await trio.lowlevel.checkpoint()
        start = time.process_time()
        results = await map_subagents(root, work, range(count))
        seconds = time.process_time() - start
        root.cancel()
    assert results == list(range(count))
    return seconds


async def by_aiometer(count, breadth):
    calls = [functools.partial(work, None, item) for item in range(count)]
    start = time.process_time()
    results = await aiometer.run_all(calls, max_at_once=breadth)
    seconds = time.process_time() - start
    assert results == list(range(count))
    return seconds


def microseconds_each(run, count, *args):
    repeats = max(1, FEWEST_IN_A_SAMPLE // count)
    seconds = sum(trio.run(run, count, *args) for _ in range(repeats))
    return seconds / repeats / count * 1e6


def case(run, count, *args):
    return functools.partial(microseconds_each, run, count, *args)


def main():
    rows = []
    for breadth in (8, None):
        for count in SIZES:
            cases = {run: case(run, count, breadth) for run in (by_map, by_aiometer)}
            ours, peer = medians(cases, rounds=1 if count == SIZES[-1] else 7).values()
            figures = [f"{ours:.0f}", f"{peer:.0f}", f"{ours / peer:.2f}"]
            rows.append([breadth or "none", f"{count:,}", *figures])
    table(["breadth", "items", "map, µs each", "aiometer, µs each", "of aiometer"], rows)

    count = 10_000
    shapes = {
        "breadth 8": case(by_map, count, 8),
        "breadth 2,000": case(by_map, count, 2_000),
        "breadth 2,008, and 2,000 other children": case(by_map, count, 2_008, 2_000),
    }
    costs = medians(shapes, rounds=3)
    table(
        [f"a map of {count:,} items", "µs each", "of breadth 8"],
        [[name, f"{each:.0f}", f"{each / costs['breadth 8']:.2f}"] for name, each in costs.items()],
    )
