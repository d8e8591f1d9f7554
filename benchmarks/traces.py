"""What a trace adds to a subagent, and how reading and viewing one scale.

Writing is compared with the same tree under no observer, and reading with `json.loads` of each
line. `view` runs in a process of its own, on two traces of which one is ten times the other. The
time and memory for an empty trace are taken off. The traced trees share three permits, so the
critical chain passes through permit holders. Peak memory needs Linux.
"""

import collections
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from benchmarks._measure import medians, table, timed
from benchmarks.spawn import LEVELS, TASKS, supervised
from nursery_guard import Capacity, Limits, open_session, start_subagent
from nursery_guard.trace import open_trace, read_trace

SIZES = (10_000, 100_000)
# Not getrusage, whose peak for a child includes that of the process which started it.
VIEW = """
import pathlib, re, sys
from nursery_guard._app.cli import main
assert main(["view", *sys.argv[1:]]) == 0
print(re.search(r"VmHWM:(.*)kB", pathlib.Path("/proc/self/status").read_text())[1], file=sys.stderr)
"""


async def traced(path):
    async with open_trace(path) as trace:
        await supervised(LEVELS, observers=[trace])
    assert not trace.lost


def writing(path):
    idle = functools.partial(supervised, LEVELS, observers=[lambda event: None])
    cases = {
        "no observer": timed(trio.run, supervised, LEVELS),
        "an observer that does nothing": timed(trio.run, idle),
        "a trace": timed(trio.run, traced, path),
    }
    seconds = medians(cases, rounds=21)
    table(
        [f"{TASKS:,} subagents", "µs each", "of the first"],
        [
            [name, f"{each / TASKS * 1e6:.1f}", f"{each / seconds['no observer']:.2f}"]
            for name, each in seconds.items()
        ],
    )


async def record(path, size):
    """Teams of eight with a lead each, until the trace has `size` events or a few more."""
    count, capacity = 0, Capacity(total=3)

    def counter(event):
        nonlocal count
        count += 1

    async def worker(session):
        await trio.lowlevel.checkpoint()
        session.charge(usd=0.001, tokens=100)

    async def lead(session):
        for number in range(8):
            start_subagent(session, worker, model=f"acme/{number % 3}")

    async with (
        open_trace(path) as trace,
        open_session(Limits(tree=None), capacity=capacity, observers=[trace, counter]) as root,
    ):
        while count < size:
            await start_subagent(root, lead).result()
    assert not trace.lost


def reading(path, size):
    def parse_only():
        with open(path, encoding="utf-8") as file:
            collections.deque(map(json.loads, file), maxlen=0)

    cases = {
        "json.loads of each line": timed(parse_only),
        "read_trace": timed(lambda: collections.deque(read_trace(path), maxlen=0)),
    }
    seconds = medians(cases, rounds=7)
    floor, _ = seconds.values()
    table(
        [f"{size:,} events", "µs each", "of the first"],
        [
            [name, f"{each / size * 1e6:.1f}", f"{each / floor:.2f}"]
            for name, each in seconds.items()
        ],
    )


def viewing(paths):
    peaks = {}

    def view(options, size):
        command = [sys.executable, "-c", VIEW, paths[size], *options]
        done = subprocess.run(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
        )
        peaks[options, size] = int(done.stderr) * 1024

    forms = [(), ("--json",), ("--html", paths[0].with_name("page.html"))]
    cases = {(form, size): timed(view, form, size) for form in forms for size in paths}
    seconds = medians(cases, rounds=3)
    rows = []
    for form in forms:
        each = {size: (seconds[form, size] - seconds[form, 0]) / size for size in SIZES}
        for size in SIZES:
            rows.append(
                [
                    f"`{' '.join(('view', *form[:1]))}`, {size:,}",
                    f"{seconds[form, size]:.1f}",
                    f"{each[size] * 1e6:.1f}",
                    f"{each[size] / each[SIZES[0]]:.2f}",
                    f"{peaks[form, size] / 1e6:.0f}",
                    f"{(peaks[form, size] - peaks[form, 0]) / size:.0f}",
                ]
            )
    table(["Events", "seconds", "µs each", "of the smaller", "peak MB", "bytes each"], rows)


def main():
    with tempfile.TemporaryDirectory() as folder:
        writing(Path(folder, "tree.jsonl"))
        paths = {size: Path(folder, f"{size}.jsonl") for size in (0, *SIZES)}
        for size, path in paths.items():
            trio.run(record, path, size)
        reading(paths[SIZES[0]], SIZES[0])
        viewing(paths)
