"""Four processes share a provider's limits with no 429s, and the gate costs little.

The busy processes share 32 subagents, which call the official `openai` client nonstop, against a
loopback mock that limits requests, tokens and concurrency. One limit binds in each case. The peer
is that client with its own retries; a request fails when those run out. Behind a quota, its
retries are off. The share of the limit is taken after the first burst has gone.

The cost is that of an empty request, one after another, so with a store it is mostly round trips.
CPU time is this process's. The Valkey rows need `valkey-server` or `redis-server` on the PATH.
"""

import contextlib
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import attrs
import openai
import trio

from benchmarks._measure import table
from benchmarks._metered_provider import Meter, Provider
from nursery_guard import Capacity, Limits, open_session, start_subagent
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard.quota import Rate, open_quota
from tests.policy.quota.servers import Server, server_program

PROCESSES, SUBAGENTS = 4, 32
WARM_UP, SECONDS = 1.5, 5.5
ROOMY = Rate(concurrent=16, requests_per_minute=2400, tokens_per_minute=1_200_000)
CASES = {  # by the limit that binds: the provider's limits, and the seconds of a reply
    "requests": (attrs.evolve(ROOMY, requests_per_minute=1200), 0.2),
    "tokens": (attrs.evolve(ROOMY, tokens_per_minute=600_000), 0.2),
    "concurrency": (attrs.evolve(ROOMY, concurrent=6), 1),
}


@attrs.frozen
class Job:
    url: str
    store: str | None
    """None for the peer, which has no gate."""
    name: str
    rate: Rate
    start: float
    subagents: int


async def work(job):
    """Returns how many requests failed."""
    failures = 0

    async def keep_asking(session, quota):
        nonlocal failures
        sizes = random.Random(session.id)
        await trio.sleep(max(0, job.start - time.monotonic()))
        while True:
            tokens = sizes.randrange(100, 900)
            lease = quota.request(session, "acme/big", tokens=tokens)
            try:
                async with lease if job.store else contextlib.nullcontext():
                    await completions.create(model="big", messages=[], max_tokens=tokens)
                    session.charge(tokens=tokens)
            except openai.RateLimitError:
                failures += 1

    retries = 0 if job.store else openai.DEFAULT_MAX_RETRIES
    async with (
        openai.AsyncOpenAI(base_url=job.url, api_key="none", max_retries=retries) as client,
        open_quota({"acme": job.rate}, store=job.store, name=job.name) as quota,
        open_session(Limits(breadth=SUBAGENTS, tree=SUBAGENTS)) as root,
    ):
        completions = client.chat.completions
        for _ in range(job.subagents):
            start_subagent(root, keep_asking, quota)
        await trio.sleep(max(0, job.start + SECONDS - time.monotonic()))
        root.cancel()
    return failures


def in_a_process(job):
    return trio.run(work, job)


def warm_up(stores, barrier):
    """Imports take a while, and must not be measured."""
    for store in stores:
        open_quota(store=store)
    assert openai.AsyncOpenAI(api_key="none").chat.completions
    barrier.wait()


def contend(pool, provider, limit, store, busy):
    rate, latency = CASES[limit]
    provider.meter = meter = Meter(rate, latency)
    start = time.monotonic() + 0.5
    share_of_work = SUBAGENTS // busy
    jobs = [
        Job(provider.url, store, f"{limit} {busy}", rate, start, share_of_work * (index < busy))
        for index in range(PROCESSES)
    ]
    failures = sum(pool.map(in_a_process, jobs))
    share = meter.share_used(limit, start + WARM_UP, start + SECONDS)
    return [len(meter.accepted), meter.refused, failures, f"{share:.0%}"]


async def cost(store, uses_quota, count):
    """The microseconds of one request: elapsed, and of CPU."""
    rates = {"acme": Rate(concurrent=8, requests_per_minute=1e9, tokens_per_minute=1e12)}
    async with (
        open_quota(rates, store=store, name="cost", usd=1000) as quota,
        open_session(capacity=Capacity()) as root,
    ):
        began = time.perf_counter(), time.process_time()
        for _ in range(count):
            async with QueuedRequest(
                root, "acme/big", [quota._gate] if uses_quota else []
            ).attempt():
                root.charge(usd=0.01, tokens=500)
        elapsed = time.perf_counter() - began[0], time.process_time() - began[1]
    return [f"{seconds / count * 1e6:,.0f}" for seconds in elapsed]


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stores = {"SQLite": str(folder / "quota.db")}
        if server_program():
            stores["Valkey"] = stack.enter_context(Server(folder / "server")).url
        provider = stack.enter_context(Provider())
        stack.callback(provider.shutdown)
        context = multiprocessing.get_context("spawn")
        arguments = list(stores.values()), context.Barrier(PROCESSES)
        pool = stack.enter_context(ProcessPoolExecutor(PROCESSES, context, warm_up, arguments))
        list(pool.map(abs, range(PROCESSES)))

        clients = {"openai's retries": None, **stores}
        cases = [(limit, PROCESSES, name) for limit in CASES for name in clients]
        cases += [("tokens", 1, name) for name in stores]
        rows = [
            [limit, busy, name, *contend(pool, provider, limit, clients[name], busy)]
            for limit, busy, name in cases
        ]
        header = ["Binding limit", "Busy processes", "Gate", "Answers", "429s", "Failed"]
        table([*header, "Share of the limit"], rows)

        costs = [
            ["no quota: a Capacity's pools", *trio.run(cost, None, False, 5000)],
            ["this process", *trio.run(cost, None, True, 5000)],
            *([name, *trio.run(cost, store, True, 500)] for name, store in stores.items()),
        ]
        table(["Store", "µs a request", "µs of CPU"], costs)
