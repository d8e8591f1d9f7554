"""Whether each reader's time is linear in its input, for the worst shapes that we could craft."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

from benchmarks._hostile import SHAPES
from benchmarks._measure import medians, table
from nursery_guard import NurseryGuardError
from nursery_guard._app import cli
from nursery_guard._delegation.approval.appeals import split_description, split_prompt
from nursery_guard._policy.config.agent_folders import read_agents
from nursery_guard._policy.config.agent_yaml import MAX_LENGTH
from nursery_guard.approval import requested_limits
from nursery_guard.config import load_config
from nursery_guard.notices import parse_notices
from nursery_guard.plan import parse_plan
from nursery_guard.store import Store

MB = 1_000_000


def delegation(path):
    store = Store(path.parents[2], project="p", session="s")
    store.list()
    store.read(path.stem)


def view(path):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        for options in [], ["--json"], ["--html", str(path.with_suffix(".html"))]:
            cli.main(["view", str(path), *options])


def of_text(*readers):
    return lambda path: [read(path.read_text(encoding="utf-8")) for read in readers]


# Each reader, its file, and its size limit if that is below 10 MB.
READERS = {
    "TOML config": (load_config, "c.toml", MB),
    "JSON config": (load_config, "c.json", MB),
    "agent's front matter": (lambda path: read_agents(path, ()), "a.md", MAX_LENGTH),
    "plan": (of_text(lambda text: parse_plan(text, set())), "plan.md", MB),
    "delegation": (delegation, "a-b-c.md", None),
    "notices": (of_text(parse_notices), "text", None),
    "limits, reasons": (of_text(requested_limits, split_prompt, split_description), "text", None),
    "view, 3 forms": (view, "t.jsonl", None),
}


def nanoseconds_a_byte(read, path, shape, size, rounds=1):
    def attempt():
        start = time.process_time()
        with contextlib.suppress(NurseryGuardError):
            read(path)
        return time.process_time() - start

    written = path.write_bytes(shape(size - 1000).encode())
    return medians({"": attempt}, rounds)[""] / written * 1e9


def row(name, folder):
    """Of the shapes at the larger size: the slowest, and the one whose cost a byte grew most."""
    read, file, limit = READERS[name]
    path, large, shapes = folder / file, limit or 10 * MB, SHAPES[name]
    costs = {
        label: (
            nanoseconds_a_byte(read, path, shape, large // 10, rounds=3),
            nanoseconds_a_byte(read, path, shape, large),
        )
        for label, shape in shapes.items()
    }
    slowest = max(costs, key=lambda label: costs[label][1])
    first, second = costs[slowest]
    growth = max(second / first for first, second in costs.values())
    refusal = limit and nanoseconds_a_byte(read, path, shapes[slowest], 10 * MB) * 10
    return [
        name,
        f"{slowest} (of {len(shapes)})",
        f"{large / MB:g} MB",
        *(f"{first:,.0f}", f"{second:,.0f}", f"{second / first:.2f}", f"{growth:.2f}"),
        f"refused in {refusal:.1f} ms" if limit else f"{second / 100:.1f} s",
    ]


def main():
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "p", "s")).mkdir(parents=True)
        rows = [row(name, folder) for name in READERS]
    header = "reader|slowest shape|size|ns/byte, a tenth|ns/byte|ratio|highest ratio|10 MB"
    table(header.split("|"), rows)
