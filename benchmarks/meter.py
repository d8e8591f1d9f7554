"""What the meter adds to a request, in the process and as a relay, and how it learns a limit.

Requests of 6 kB go one at a time to a mock with no delay, in another process. The metered
ones are under a budget in dollars. The relay runs in a process of its own, and its memory
is that process's resident set. LiteLLM's proxy, with no database, is measured only if `litellm` is
on the PATH and loopback is the only network, as under `.ci/sealed`.

For the limit, 16 subagents ask nonstop with no `[rates]`, of a mock that sends OpenAI's headers.
"""

import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import openai
import psutil
import trio

from benchmarks._instant_provider import agents_turn, instant_provider, request, streamed
from benchmarks._measure import medians, table
from benchmarks._metered_provider import Meter, Provider
from nursery_guard import Budget, Limits, open_session, start_subagent
from nursery_guard.meter import async_client, open_meter
from nursery_guard.quota import Rate

RELAY = """
import trio
from nursery_guard import Budget, open_session
from nursery_guard.meter import open_relay

async def main():
    async with open_session(budget=Budget(usd=1000)) as root, open_relay(root) as environment:
        print(environment["OPENAI_BASE_URL"], flush=True)
        await trio.sleep_forever()

trio.run(main)
"""
WARM_UP, SECONDS = 2, 20


def cost_of_requests(
    url, numbers, *, shape=request, metered=True, clock=time.process_time, **options
):
    """A case that gives the seconds for each request of the official client."""

    async def ask(gpt, number):
        reply = await gpt.chat.completions.create(**shape(number))
        if shape is streamed:
            async for _ in reply:
                pass

    async def run():
        http = async_client() if metered else None
        async with (
            openai.AsyncOpenAI(base_url=url, api_key="made-up", http_client=http) as gpt,
            open_session(budget=Budget(usd=1000)) as root,
            open_meter(root, **options),
        ):
            first, *others = numbers()
            await ask(gpt, first)
            start = clock()
            for number in others:
                await ask(gpt, number)
            return (clock() - start) / len(others)

    return lambda: trio.run(run)


def in_the_process(url):
    shapes = {"one message": request, "an agent's turn": agents_turn, "a stream": streamed}
    cases = {
        (name, metered): cost_of_requests(url, lambda: range(60), shape=shape, metered=metered)
        for name, shape in shapes.items()
        for metered in (False, True)
    }
    cpu = medians(cases, rounds=31)
    rows = [
        (
            name,
            f"{cpu[name, False] * 1e3:.2f} ms",
            f"{cpu[name, True] * 1e3:.2f} ms",
            f"{cpu[name, True] / cpu[name, False]:.2f}",
        )
        for name in shapes
    ]
    table(["CPU for a request", "openai on trio", "on async_client()", "Ratio"], rows)


@contextlib.contextmanager
def our_relay(url):
    command, environment = [sys.executable, "-c", RELAY], os.environ | {"OPENAI_BASE_URL": url}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.kill()


@contextlib.contextmanager
def litellm_proxy(url):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    params = {"model": "openai/gpt-4o", "api_base": url, "api_key": "made-up"}
    settings = {"model_list": [{"model_name": "gpt-4o", "litellm_params": params}]}
    environment = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": "sk-made-up"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(settings))
        command = ["litellm", "--config", f"{folder}/config.yaml", "--telemetry", "False"]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | environment, **quiet) as process:
            try:
                while process.poll() is None:
                    with (
                        contextlib.suppress(OSError),
                        socket.create_connection(("127.0.0.1", port)),
                    ):
                        break
                    time.sleep(0.2)
                yield f"http://127.0.0.1:{port}/v1", process.pid
            finally:
                process.kill()


def latency_of(http, url):
    def once(number):
        start = time.perf_counter()
        http.post(f"{url}/chat/completions", json=request(number)).raise_for_status()
        return time.perf_counter() - start

    return lambda: statistics.median(map(once, range(100)))


def as_a_relay(url):
    relays = {"our relay": our_relay}
    is_sealed = [name for name, it in psutil.net_if_stats().items() if it.isup] == ["lo"]
    if shutil.which("litellm") and is_sealed:
        relays["LiteLLM's proxy"] = litellm_proxy
    with contextlib.ExitStack() as stack:
        http = stack.enter_context(httpx2.Client(headers={"Authorization": "Bearer sk-made-up"}))
        running = {name: stack.enter_context(start(url)) for name, start in relays.items()}
        cases = {name: latency_of(http, address) for name, (address, _) in running.items()}
        latency = medians({"": latency_of(http, url), **cases}, rounds=7)
        added = {name: latency[name] - latency[""] for name in running}
        memory = {name: psutil.Process(pid).memory_info().rss for name, (_, pid) in running.items()}
    peer = list(running)[-1]
    rows = [
        (
            name,
            f"{added[name] * 1e3:.1f} ms ({added[name] / added[peer]:.2f})",
            f"{memory[name] / 1e6:.0f} MB ({memory[name] / memory[peer]:.2f})",
        )
        for name in running
    ]
    table(["", "Added latency", "Memory"], rows)


async def keep_asking(session, http, url):
    while True:
        await http.post(f"{url}/chat/completions", json={"model": "gpt-4o", "max_tokens": 500})


async def ask_nonstop(url):
    http = async_client(timeout=None)
    async with open_session(Limits(breadth=16)) as root:
        for _ in range(16):
            start_subagent(root, keep_asking, http, url)
        await trio.sleep(WARM_UP + SECONDS)
        root.cancel()


def with_no_rates():
    rows, provider = [], Provider()
    for limit, rate in {
        "requests": Rate(concurrent=99, requests_per_minute=1200, tokens_per_minute=9e6),
        "tokens": Rate(concurrent=99, requests_per_minute=9e4, tokens_per_minute=600_000),
    }.items():
        meter = provider.meter = Meter(rate, latency=0.2)
        start = time.monotonic() + WARM_UP
        trio.run(ask_nonstop, provider.url)
        share = meter.share_used(limit, start, start + SECONDS)
        rows.append((limit, f"{share:.0%}", f"{meter.refused} of {len(meter.accepted)}"))
    provider.shutdown()
    table(["Binding limit", "Share of it used", "429s"], rows)


def main():
    with instant_provider() as url:
        in_the_process(url)
        as_a_relay(url)
    with_no_rates()
