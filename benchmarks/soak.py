"""A million subagents through one root, with random faults, capacity and clocks."""

import contextlib
import gc
import logging
import random
import sys
import time
from collections import Counter

import trio
import trio.testing

from benchmarks._measure import table
from nursery_guard import (
    Budget,
    Capacity,
    Limits,
    NurseryGuardError,
    SpawnRefusedError,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.testing import assert_no_leaks, detect_deadlock

SUBAGENTS, CHECKS, DRIVERS = 1_000_000, 10, 12
MODELS = "a/small", "a/large", "b/small", None
FAULTS = "raise", "hang", "shield", "cancel", "pause", "monitor", *["none"] * 6


class Fault(Exception):
    pass


async def watch(session):
    await trio.sleep_forever()


async def agent(session, dice):
    with session.reserve(tokens=10):
        await trio.sleep(dice.random())
        session.charge(0.001, 7)
    session.heartbeat("partial")
    for _ in range(dice.choice((0, 0, 1, 3))):
        await launch(session, dice)
    match dice.choice(FAULTS):
        case "raise":
            raise Fault
        case "hang":
            await trio.sleep_forever()
        case "shield":
            with trio.CancelScope(shield=True):
                await trio.sleep(8)
        case "cancel":
            session.cancel()
        case "pause":
            session.capacity.pause(dice.choice("ab"), dice.random())
        case "monitor":
            with contextlib.suppress(SpawnRefusedError):
                start_monitor(session, watch)


async def launch(parent, dice):
    options = {"model": dice.choice(MODELS), "timeout": dice.choice((None, None, 2))}
    with contextlib.suppress(Fault, NurseryGuardError):
        if dice.random() < 0.4:
            with trio.move_on_after(dice.choice((1, 1000))):
                await spawn_subagent(parent, agent, dice, **options)
            return
        child = start_subagent(parent, agent, dice, **options)
        if dice.random() < 0.1:
            child.cancel()
        if dice.random() < 0.1:
            child = resume_subagent(parent, child, agent, dice)
        if parent.depth == 1 or dice.random() < 0.5:
            await child.result()


async def soak(subagents):
    dice, seen, rows = random.Random(0), Counter(), []
    capacity = Capacity(total=8, default=3, providers={"a": 4})

    def count(event):
        seen[event.state if isinstance(event, events.Ended) else type(event).__name__] += 1

    async def drive(until):
        while root.statistics().started < until:
            await launch(root, dice)
            await trio.sleep(0.01)

    limits = Limits(breadth=DRIVERS, tree=None, depth=4, live=24)
    options = {"capacity": capacity, "budget": Budget(usd=1e9), "observers": [count]}
    async with detect_deadlock(), open_session(limits, stale_after=5, **options) as root:
        for check in range(1, CHECKS + 1):
            start, before = time.perf_counter(), root.statistics().started
            async with trio.open_nursery() as nursery:
                for _ in range(DRIVERS):
                    nursery.start_soon(drive, subagents * check // CHECKS)
            for child in root.children:
                await child.wait()
            assert_no_leaks(root)
            gc.collect()
            started = root.statistics().started
            each = (time.perf_counter() - start) / (started - before) * 1e6
            rows.append((started, each, sys.getallocatedblocks()))
    assert_no_leaks(root)
    return rows, seen


def main(subagents=SUBAGENTS):
    logging.disable()  # most of the faults are meant to be logged
    try:
        clock = trio.testing.MockClock(autojump_threshold=0)
        rows, seen = trio.run(soak, subagents, clock=clock)
    finally:
        logging.disable(logging.NOTSET)
    first = rows[0][2]
    table(
        ["Subagents so far", "µs each", "Python's memory blocks", "of the first"],
        [[f"{n:,}", f"{us:.0f}", f"{blocks:,}", f"{blocks / first:.3f}"] for n, us, blocks in rows],
    )
    ends = {state: seen[state] for state in events.State if state.ended}
    assert sum(ends.values()) == seen["Admitted"]
    counts = ends | {"refused": seen["Refused"], "slow to stop": seen["SlowToStop"]}
    print("\n" + ", ".join(f"{number:,} {what}" for what, number in counts.items()))
    print("No slot, permit or reservation was held at any check.")
