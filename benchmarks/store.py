"""Listing a store reads headers only, and grows linearly."""

import itertools
import string
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchmarks._measure import medians, table, timed
from nursery_guard.store import Delegation, Status, Store

CASES = (1_000, 100_000), (10_000, 100_000), (10_000, 100)


def filled(folder, count, size):
    store, now = Store(folder, project="benchmark", session=f"{count}-{size}"), datetime.now(UTC)
    for words in itertools.islice(itertools.product(string.ascii_lowercase, repeat=3), count):
        texts = dict.fromkeys(["title", "description", "agent", "session"], "some text")
        delegation = Delegation(id="-".join(words), status=Status.COMPLETE, started=now, **texts)
        store.create(delegation, "x" * size)
    assert len(store.list().delegations) == count
    return store


def kilobytes_read(store, count):
    """For each file, by the kernel's own count, where there is one."""
    counters = Path("/proc/self/io")
    if not counters.exists():
        return "unknown"
    before = int(counters.read_text().split()[1])
    store.list()
    return f"{(int(counters.read_text().split()[1]) - before) / count / 1000:.1f}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        stores = {case: filled(folder, *case) for case in CASES}
        seconds = medians({case: timed(store.list) for case, store in stores.items()}, 5)
        each = {case: seconds[case] / case[0] for case in CASES}
        rows = [
            [
                f"{case[0]:,} of {case[1] / 1000:g} kB",
                f"{each[case] * 1e6:.0f}",
                f"{each[case] / each[CASES[0]]:.2f}",
                kilobytes_read(store, case[0]),
            ]
            for case, store in stores.items()
        ]
    table(["Delegations", "µs each", "of the first", "kB read each"], rows)
