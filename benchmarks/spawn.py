"""A tree of breadth 8, four levels below the root, each leaf one checkpoint."""

import asyncio
import functools
import time

import aiometer
import anyio
import trio

from benchmarks._measure import medians, table, timed
from nursery_guard import Capacity, Limits, SpawnRefusedError, open_session, start_subagent

BREADTH, LEVELS = 8, 4
TASKS = sum(BREADTH**level for level in range(1, LEVELS + 1))


async def floor(levels):
    if not levels:
        await trio.lowlevel.checkpoint()
        return
    async with trio.open_nursery() as nursery:
        for _ in range(BREADTH):
            nursery.start_soon(floor, levels - 1)


async def nurseries(levels):
    async with trio.open_nursery() as nursery:
        if not levels:
            await trio.lowlevel.checkpoint()
            return
        for _ in range(BREADTH):
            nursery.start_soon(nurseries, levels - 1)


async def by_hand(levels):
    if not levels:
        await trio.lowlevel.checkpoint()
        return
    limiter = trio.CapacityLimiter(BREADTH)

    async def child(scope):
        with scope:
            async with limiter:
                await by_hand(levels - 1)

    async with trio.open_nursery() as nursery:
        for _ in range(BREADTH):
            nursery.start_soon(child, trio.CancelScope())


async def with_anyio(levels):
    if not levels:
        await anyio.lowlevel.checkpoint()
        return
    limiter = anyio.CapacityLimiter(BREADTH)

    async def child(scope):
        with scope:
            async with limiter:
                await with_anyio(levels - 1)

    async with anyio.create_task_group() as group:
        for _ in range(BREADTH):
            group.start_soon(child, anyio.CancelScope())


async def with_aiometer(levels):
    if not levels:
        await trio.lowlevel.checkpoint()
        return
    await aiometer.run_on_each(with_aiometer, [levels - 1] * BREADTH, max_at_once=BREADTH)


async def with_asyncio(levels):
    if not levels:
        await asyncio.sleep(0)
        return
    semaphore = asyncio.Semaphore(BREADTH)

    async def child():
        async with semaphore:
            await with_asyncio(levels - 1)

    async with asyncio.TaskGroup() as group:
        for _ in range(BREADTH):
            group.create_task(child())


async def subagent(session, levels):
    if not levels:
        await trio.lowlevel.checkpoint()
        return
    for _ in range(BREADTH):
        start_subagent(session, subagent, levels - 1)


async def supervised(levels, **options):
    async with open_session(Limits(breadth=BREADTH, tree=None, depth=10), **options) as root:
        await subagent(root, levels)
    assert root.statistics().started == TASKS


async def refusals():
    async with open_session(Limits(breadth=1)) as root:
        start_subagent(root, subagent, 0)
        start = time.perf_counter()
        for _ in range(TASKS):
            try:  # noqa: SIM105 (suppress would be measured too)
                start_subagent(root, subagent, 0)
            except SpawnRefusedError:
                pass
        return time.perf_counter() - start


def main():
    cases = {
        "bare trio nursery (the floor)": timed(trio.run, floor, LEVELS),
        "by hand: limiter and cancel scope": timed(trio.run, by_hand, LEVELS),
        "bare trio, a nursery in every task": timed(trio.run, nurseries, LEVELS),
        "nursery_guard": timed(trio.run, supervised, LEVELS),
        "nursery_guard, with stale_after": timed(
            trio.run, lambda: supervised(LEVELS, stale_after=60)
        ),
        "nursery_guard, queueing for 64 permits": timed(
            trio.run, lambda: supervised(LEVELS, capacity=Capacity(total=64))
        ),
        "anyio on trio": timed(trio.run, with_anyio, LEVELS),
        "aiometer on trio": timed(trio.run, with_aiometer, LEVELS),
        "asyncio, with a semaphore": timed(lambda: asyncio.run(with_asyncio(LEVELS))),
        "nursery_guard, a refusal": functools.partial(trio.run, refusals),
    }
    seconds = medians(cases, rounds=21)
    lowest, usual, *_ = seconds.values()
    table(
        [f"{TASKS:,} tasks", "µs each", "of the floor", "of by hand"],
        [
            [name, f"{each / TASKS * 1e6:.1f}", f"{each / lowest:.2f}", f"{each / usual:.2f}"]
            for name, each in seconds.items()
        ],
    )
