"""What recording costs, how fast replaying is, and that neither grows with the journal.

The official `openai` client asks one request of 6 kB at a time. The provider is a mock with no
delay, in another process. Replaying is compared by the clock, and the rest by this process's CPU.
"""

import itertools
import json
import tempfile
import time

import trio

from benchmarks._instant_provider import REPLY, instant_provider, request
from benchmarks._measure import medians, table
from benchmarks.meter import cost_of_requests
from nursery_guard import open_session
from nursery_guard._metering.journal.identity import Identity
from nursery_guard._metering.journal.journal_file import path_of
from nursery_guard._metering.journal.recording import (
    JournaledRequest,
    Sample,
    StoredReply,
    open_journal,
)
from nursery_guard._metering.prices import Tokens

BATCH = 150


async def fill(path, url, count):
    """Store requests 0 to `count` directly, since asking for them would take minutes."""
    content = json.dumps(REPLY).encode()
    reply = StoredReply(content=content, is_stream=False, tokens=Tokens.of(1500, 100), usd=0.005)
    async with open_journal(path_of(path), to_write=True) as journal, open_session() as root:
        for number in range(count):
            identity = Identity.of(request(number), f"{url}/chat/completions")
            await journal.store(
                JournaledRequest.of(root, Sample(), identity, "openai/gpt-4o"), reply
            )


def main():
    numbers = itertools.count(10**6)

    def new():
        return itertools.islice(numbers, BATCH)

    with instant_provider() as url, tempfile.TemporaryDirectory() as folder:
        cases = {"sent": cost_of_requests(url, new)}
        cases["sent, by the clock"] = cost_of_requests(url, new, clock=time.perf_counter)
        sizes = (10_000, 100_000)
        for size in sizes:
            path = f"{folder}/{size}.journal"
            trio.run(fill, path, url, size)
            stored = range(0, size, size // BATCH)
            cases["recorded", size] = cost_of_requests(url, new, journal=path)
            cases["replayed", size] = cost_of_requests(
                url, stored.__iter__, clock=time.perf_counter, journal=path, offline=True
            )
        cost = medians(cases, rounds=11)
    rows = [
        (
            f"{size:,}",
            f"{cost['recorded', size] / cost['sent']:.2f}",
            f"{cost['replayed', size] / cost['sent, by the clock']:.2f}",
        )
        for size in sizes
    ]
    table(["Stored", "Recording, against the metered client", "Replaying, against asking"], rows)
