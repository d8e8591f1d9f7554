"""A process whose subagents spend a shared dollar, and print when each request begins and ends.

Arguments: the store, how many subagents, the seconds of a request, the lease, and by how many
seconds to set this process's wall clock wrong. It starts when its input is closed.
"""

import contextlib
import logging
import sys
import time

import trio

from nursery_guard import BudgetExhaustedError, open_session, start_subagent
from nursery_guard.quota import Rate, open_quota

RATES = {"acme": Rate(concurrent=2)}


async def spend(session, quota, seconds):
    with contextlib.suppress(BudgetExhaustedError):
        while True:
            async with quota.request(session, "acme/big", usd=0.05):
                print("began", time.monotonic(), flush=True)
                await trio.sleep(seconds)
                session.charge(usd=0.05)
                print("ended", time.monotonic(), flush=True)


async def main(store, subagents, seconds, lease):
    async with open_quota(RATES, store=store, usd=1, lease=lease) as quota, open_session() as root:
        for _ in range(subagents):
            start_subagent(root, spend, quota, seconds)


if __name__ == "__main__":
    store, (subagents, seconds, lease, skew) = sys.argv[1], map(float, sys.argv[2:])
    real_time = time.time
    time.time = lambda: real_time() + skew
    logging.basicConfig(format="%(levelname)s %(name)s %(message)s")
    open_quota(store=store)  # imports the store's client, which takes a while
    print("ready", flush=True)
    sys.stdin.read()
    trio.run(main, store, int(subagents), seconds, lease)
