"""Many subagents alive at once under one root, and then an abort."""

import functools
import time
import tracemalloc

import trio
import trio.testing

from benchmarks._measure import medians, table
from nursery_guard import Limits, open_session, start_subagent

COUNTS = 1_000, 10_000, 100_000


async def idle(session=None):
    await trio.sleep_forever()


async def floor(count, mark):
    async with trio.open_nursery() as nursery:
        mark()
        for _ in range(count):
            nursery.start_soon(idle)
        await trio.testing.wait_all_tasks_blocked()
        mark()
        nursery.cancel_scope.cancel()
    mark()


async def supervised(count, mark):
    async with open_session(Limits(breadth=None, tree=None), stop_grace=600) as root:
        mark()
        for _ in range(count):
            start_subagent(root, idle)
        await trio.testing.wait_all_tasks_blocked()
        mark()
        root.cancel()
    mark()


def between(scenario, count, read, phase):
    marks = []
    trio.run(scenario, count, lambda: marks.append(read()))
    return (marks[phase + 1] - marks[phase]) / count


def memory(scenario, count):
    tracemalloc.start()
    try:
        return between(scenario, count, lambda: tracemalloc.get_traced_memory()[0], 0)
    finally:
        tracemalloc.stop()


def main():
    rows = []
    for count in COUNTS:
        cases = {
            (phase, scenario): functools.partial(between, scenario, count, time.perf_counter, phase)
            for phase in (0, 1)
            for scenario in (supervised, floor)
        }
        seconds = medians(cases, rounds=3 if count > 10_000 else 9)
        pairs = [
            (seconds[phase, supervised] * 1e6, seconds[phase, floor] * 1e6) for phase in (0, 1)
        ]
        pairs.append((memory(supervised, count) / 1000, memory(floor, count) / 1000))
        rows.append([f"{count:,}", *(f"{ours:.1f} ({ours / bare:.2f})" for ours, bare in pairs)])
    table(["Alive", "start, µs each (of the floor)", "abort, µs each", "memory, kB each"], rows)
