"""The cost of a permit and of a heartbeat, and how long permits idle."""

import functools
import random
import time
from collections import Counter

import trio
import trio.testing

from benchmarks._measure import medians, table
from nursery_guard import Capacity, Limits, open_session, spawn_subagent, start_subagent

TURNS = 20_000


async def handovers(waiters, models):
    """Each task takes the one permit, releases it and queues again at the back."""
    capacity, left, go = Capacity(total=1), TURNS, trio.Event()

    async def take_turns(model):
        nonlocal left
        while True:
            async with capacity.permit(model):
                if not go.is_set():
                    await go.wait()
                left -= 1
                if not left:
                    seconds.append(time.perf_counter() - start)
                    nursery.cancel_scope.cancel()

    seconds = []
    async with trio.open_nursery() as nursery:
        for index in range(waiters + 1):
            nursery.start_soon(take_turns, f"p/{index % models}")
        await trio.testing.wait_all_tasks_blocked()
        start = time.perf_counter()
        go.set()
    return seconds[0] / TURNS


async def heartbeats(stale_after):
    async def beat(session):
        start = time.perf_counter()
        for _ in range(TURNS):
            session.heartbeat()
        return (time.perf_counter() - start) / TURNS

    async with open_session(stale_after=stale_after) as root:
        return await spawn_subagent(root, beat)


async def checkpoints():
    start = time.perf_counter()
    for _ in range(TURNS):
        await trio.lowlevel.checkpoint()
    return (time.perf_counter() - start) / TURNS


POOLS, TOTAL = {"a/x": 1, "b/x": 2, "c/x": 4}, 5


class Workload:
    """A tree that keeps its own record of who wants a permit and who is working."""

    def __init__(self):
        self.wanting, self.working, self.idle = Counter(), Counter(), 0
        self.random = random.Random(0)

    def children(self, levels):
        models = self.random.choices(list(POOLS), k=4 if levels else 0)
        self.wanting.update(models)
        return models

    async def work(self, model):
        self.wanting[model] -= 1
        self.working[model] += 1
        await trio.sleep(self.random.randint(1, 5))
        self.working[model] -= 1

    async def watch(self):
        await trio.sleep(0.5)
        while True:
            usable = any(self.wanting[m] and self.working[m] < POOLS[m] for m in POOLS)
            self.idle += usable and self.working.total() < TOTAL
            await trio.sleep(1)


async def supervised(load):
    async def agent(session, levels):
        if session.model:
            await load.work(session.model)
        for model in load.children(levels):
            start_subagent(session, agent, levels - 1, model=model)
        for child in session.children:
            await child.wait()

    async with open_session(
        Limits(tree=None), capacity=Capacity(total=TOTAL, models=POOLS)
    ) as root:
        await agent(root, 4)


async def semaphores(load):
    total = trio.Semaphore(TOTAL)
    pools = {model: trio.Semaphore(limit) for model, limit in POOLS.items()}

    async def agent(model, levels):
        if model:
            async with total, pools[model]:
                await load.work(model)
        async with trio.open_nursery() as nursery:
            for model in load.children(levels):
                nursery.start_soon(agent, model, levels - 1)

    await agent(None, 4)


async def idle_time(scenario):
    load = Workload()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(load.watch)
        await scenario(load)
        nursery.cancel_scope.cancel()
    return load.idle


def report(heading, cases, rounds):
    seconds = medians(
        {name: functools.partial(trio.run, *case) for name, case in cases.items()}, rounds
    )
    first, *_ = seconds.values()
    rows = [[name, f"{each * 1e6:.2f}", f"{each / first:.2f}"] for name, each in seconds.items()]
    table([heading, "µs", "of the first"], rows)


def main():
    sizes = (100, 1), (100_000, 1), (2_000, 1_000), (100_000, 1_000)
    report("Waiters; models", {f"{w:,}; {m:,}": (handovers, w, m) for w, m in sizes}, 3)
    beats = {
        "a trio checkpoint": (checkpoints,),
        "a heartbeat, no clock": (heartbeats, None),
        "a heartbeat, with stale_after": (heartbeats, 60),
    }
    report("Call", beats, 9)
    rows = [
        [name, trio.run(idle_time, scenario, clock=trio.testing.MockClock(autojump_threshold=0))]
        for name, scenario in {"Capacity": supervised, "nested semaphores": semaphores}.items()
    ]
    table(["340 subagents, 3 models", "seconds idle"], rows)
