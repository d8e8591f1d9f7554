"""What the guardian adds to a command: `run_command` beside `trio.run_process`, both on `true`.

Each runs the program 40 times, one after another, in turns. The time is the median for one run, and
the CPU time is the mean, of this process and its children together.
"""

import os
import statistics
import time
from functools import partial

import trio

from nursery_guard import open_session
from nursery_guard.commands import run_command

RUNS = 40


def cpu_seconds():
    return sum(os.times()[:4])


async def measure():
    async with open_session() as root:
        ways = {
            "trio.run_process": partial(trio.run_process, ["true"], stdin=b"", capture_stdout=True),
            "run_command": partial(run_command, root, "", ["true"]),
        }
        times = {name: [] for name in ways}
        cpu = dict.fromkeys(ways, 0)
        for _ in range(RUNS):
            for name, run in ways.items():
                began, cpu_before = time.perf_counter(), cpu_seconds()
                await run()
                times[name].append(time.perf_counter() - began)
                cpu[name] += cpu_seconds() - cpu_before
    peer = statistics.median(times["trio.run_process"])
    for name in ways:
        median = statistics.median(times[name])
        print(
            f"{name:18}{median * 1000:6.1f} ms  {median / peer:5.1f}x"
            f"{cpu[name] / RUNS * 1000:7.1f} ms of CPU"
        )


def main():
    trio.run(measure)
