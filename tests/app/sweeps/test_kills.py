"""The experiment of docs/experiments.md, killed at random moments and run again."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

from nursery_guard.journal import read_journal
from tests.app.sweeps.squares import LOOP_AGENT, SDK_AGENT, number_in, respond
from tests.metering.provider import Provider

pytestmark = pytest.mark.integration

KILLS = 50 if os.environ.get("NURSERY_GUARD_LONG") else 8
NUMBERS = range(7000, 7024)

# Odd numbers go to the SDK's agent, and even ones to our loop.
PROGRAM = f"""
import json, sys
from nursery_guard import Limits, aio
{SDK_AGENT}
{LOOP_AGENT.replace("def solve", "def solve_on_our_loop")}

async def trial(portal, n):
    answer = await (solve if n % 2 else solve_on_our_loop)(portal, f"What is {{n}} squared?")
    print(n, flush=True)
    return answer.number

rows = asyncio.run(aio.sweep(
    trial, {NUMBERS}, limits=lambda n: Limits(depth=1 + n // 2 % 3),
    usd=5, usd_each=0.5, journal=sys.argv[1], offline="offline" in sys.argv,
))
print(json.dumps([row[:8] for row in rows], default=repr))
"""


def most_in_flight(n):
    """The leaves of that number's tree."""
    return 2 ** (n // 2 % 3)


def run(*arguments, kill_at=None, then_wait=0):
    """Return the lines that the program printed, and how many requests it sent for each number.

    It is killed `then_wait` seconds after request number `kill_at` has arrived. Each run has a
    server of its own, so that a request which arrives late is never counted for the next run.
    """
    is_due = threading.Event()

    def answer(body):
        if len(provider.bodies) >= (kill_at or 0):
            is_due.set()
        time.sleep(0.01)
        return respond(body)

    provider, command = Provider(failure=answer), [sys.executable, "-c", PROGRAM, *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with provider.serve() as url:
        environment |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "made-up"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            try:
                if kill_at is not None:
                    assert is_due.wait(120)
                    time.sleep(then_wait)
                    process.kill()
                output, _ = process.communicate(timeout=120)
            finally:
                process.kill()
    return output.splitlines(), Counter(map(number_in, provider.bodies))


def stored_in(journal):
    entries = read_journal(journal) if journal.exists() else ()
    return Counter(number_in({"messages": entry.messages}) for entry in entries)


def test_it_ends_with_the_same_rows_and_pays_twice_only_for_what_was_in_flight(tmp_path):
    [*_, rows], needed = run(tmp_path / "undisturbed.journal")
    assert [row[3] for row in json.loads(rows)] == ["completed"] * len(NUMBERS)

    chance, kills = random.Random(1), 0
    while kills < KILLS:
        journal = tmp_path / f"{kills}.journal"
        while kills < KILLS and (missing := needed - stored_in(journal)):
            kills += 1
            kill_at, then_wait = (
                chance.randint(1, min(20, missing.total())),
                chance.uniform(0, 0.05),
            )
            lines, sent = run(journal, kill_at=kill_at, then_wait=then_wait)
            assert sent <= missing
            lost = sent - (missing - (needed - stored_in(journal)))
            assert [n for n in lost if lost[n] > most_in_flight(n) or b"%d" % n in lines] == []

        missing = needed - stored_in(journal)
        lines, sent = run(journal)
        assert (lines[-1], sent) == (rows, missing)
        lines, sent = run(journal, "offline")
        assert (lines[-1], sent) == (rows, Counter())
