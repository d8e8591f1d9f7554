"""Rates and pauses, with and without a config."""

import asyncio
from contextlib import suppress

import httpx2
import openai
import pytest
import trio

from nursery_guard import Capacity, aio, open_session, start_subagent
from nursery_guard.meter import async_client, open_meter
from nursery_guard.quota import QuotaError
from tests.helpers import scheduled
from tests.metering.helpers import HELLO, URL, config_of, gpt_on, post
from tests.metering.provider import Provider

once = scheduled(count=1)
now = trio.current_time


class Limited:
    """A provider whose bucket refills over a minute, and that says so in its headers."""

    def __init__(self, header, per_minute, seconds_held, says_left, cost=1):
        self.header, self.per_second, self.cost = header, per_minute / 60, cost
        self.size = self.level = self.per_second * seconds_held
        self.says_left, self.time, self.accepted, self.refused = says_left, 0, 0, 0
        self.transport = httpx2.MockTransport(self._answer)

    async def _answer(self, request):
        await trio.sleep(0.01 + 0.007 * (self.accepted % 5))
        self.level = min(self.size, self.level + (now() - self.time) * self.per_second)
        self.time, is_accepted = now(), self.level >= self.cost
        self.level -= self.cost * is_accepted
        headers = {self.header.format("limit"): str(round(self.per_second * 60))}
        if self.says_left:
            headers[self.header.format("remaining")] = str(int(self.level))
        self.accepted += is_accepted
        self.refused += not is_accepted
        await trio.sleep(0.3 * is_accepted)
        return httpx2.Response(200 if is_accepted else 429, headers=headers, json={})


@pytest.mark.parametrize(("seconds_held", "says_left"), [(1, True), (1, False), (20, True)])
@pytest.mark.parametrize(
    ("header", "per_minute", "cost"),
    [
        ("x-ratelimit-{}-requests", 600, 1),
        ("x-ratelimit-{}-tokens", 300_000, 520),
        ("anthropic-ratelimit-requests-{}", 600, 1),
        ("anthropic-ratelimit-input-tokens-{}", 12_000, 20),
    ],
)
@once
async def test_limits_are_learned_from_headers(header, per_minute, cost, seconds_held, says_left):
    async def keep_asking():
        while True:
            await post(http, max_tokens=500)

    provider = Limited(header, per_minute, seconds_held, says_left, cost)
    http = async_client(transport=provider.transport)
    async with open_session() as root:
        for _ in range(8):
            root.start_soon(keep_asking)
        await trio.sleep(15)
        root.cancel()
    assert provider.accepted * cost >= 0.9 * per_minute / 4
    assert provider.refused <= 0.01 * provider.accepted


@once
async def test_a_configured_rate_wins_and_covers_a_bare_name(tmp_path):
    provider = Limited("x-ratelimit-{}-requests", 6, 6000, says_left=False)
    config = config_of(tmp_path, "[rates.openai]\nrequests_per_minute = 60\n")
    async with open_session() as root, open_meter(root, config):
        for _ in range(5):
            await post(async_client(transport=provider.transport))
    assert now() == pytest.approx(4.3, abs=0.1)


@pytest.mark.parametrize("key", ["acme", "acme/small", "small"])
@once
async def test_a_provider_of_the_config_is_known_by_its_address(tmp_path, key):
    text = f'[providers.acme]\nbase_url = "{URL}/v1"\n[rates."{key}"]\nconcurrent = 1\n'
    text += '[prices."acme/small"]\ninput = 0\noutput = 1000\n'
    provider = Provider(delay=1)
    http = async_client(transport=provider.transport)
    async with open_session() as root, open_meter(root, config_of(tmp_path, text)):
        for _ in range(3):
            start_subagent(root, lambda session: post(http, model="small"))
    assert (provider.peak, root.statistics().subtree.usd) == (1, pytest.approx(0.3))


def failing_first(count, **reply):
    times = []

    def failure(body):
        times.append(now())
        return httpx2.Response(429, **reply) if len(times) <= count else None

    return Provider(failure=failure), times


@pytest.mark.parametrize(
    "reply",
    [
        {"headers": {"retry-after": "30"}},
        {"json": {"error": {"message": "Quota exceeded", "details": [{"retryDelay": "30s"}]}}},
    ],
)
@once
async def test_a_429_reaches_its_caller_and_pauses_the_provider_for_everyone(reply):
    provider, times = failing_first(1, **reply)
    http = async_client(transport=provider.transport)
    async with open_session():
        assert (await post(http)).status_code == 429
    async with open_session():
        await post(http, model="claude-sonnet-4-5")
        await post(http, model="gpt-4o-mini")
    assert times == [0, 0, 30]


@once
async def test_an_sdk_that_retries_is_not_stopped_by_its_own_count_of_tries():
    provider, times = failing_first(5)
    async with open_session():
        await gpt_on(provider).chat.completions.create(model="gpt-4o", messages=HELLO)
    assert len(times) == 6


@once
async def test_an_empty_account_is_not_retried():
    provider, times = failing_first(9, json={"error": {"code": "insufficient_quota"}})
    async with open_session():
        with pytest.raises(openai.RateLimitError) as caught:
            await gpt_on(provider).chat.completions.create(model="gpt-4o", messages=HELLO)
    assert (times, caught.value.code) == ([0], "insufficient_quota")


@pytest.mark.parametrize("capacity", [Capacity(), None])
def test_a_pause_outlasts_the_asyncio_block_that_met_it(capacity):
    provider, times = failing_first(1, headers={"retry-after": "60"})
    http = async_client(transport=provider.transport)

    async def main():
        async with aio.open_session(capacity=capacity):
            await post(http)
        for _ in range(3):
            with suppress(TimeoutError):
                async with aio.open_session(capacity=capacity), asyncio.timeout(0.05):
                    await post(http)

    asyncio.run(main())
    assert len(times) == 1
    assert capacity is None or len(capacity._on_resize) == 1


def test_meters_from_one_config_share_its_cap_and_its_pauses_from_run_to_run(tmp_path):
    async def ask():
        async with open_session() as root, open_meter(root, config):
            return (await post(async_client(transport=provider.transport))).status_code

    def run():
        return trio.run(ask, clock=trio.testing.MockClock(autojump_threshold=0))

    config = config_of(tmp_path, "[quota]\nusd = 0.021\n")
    provider, times = failing_first(1, headers={"retry-after": "100"})
    provider.output = 1000
    assert [run() for _ in range(4)] == [429, 200, 200, 402]
    assert times == [0, pytest.approx(100, abs=20), 0]


async def test_a_second_thread_is_told_how_to_share_a_configs_quota(tmp_path):
    async def open_another():
        async with config.open_quota():
            pass

    config = config_of(tmp_path, "[quota]\nusd = 1\n")
    async with config.open_quota():
        with pytest.raises(QuotaError, match=r"give \[quota\] a store"):
            await trio.to_thread.run_sync(trio.run, open_another)


@pytest.mark.parametrize("store", ["", 'store = "quota.db"\n'])
async def test_a_meter_inside_another_charges_their_one_quota_once(tmp_path, store):
    config, provider = config_of(tmp_path, f"[quota]\nusd = 1\n{store}"), Provider()
    async with open_session() as root, open_meter(root, config) as meter:
        async with open_session() as inner, open_meter(inner, config):
            await post(async_client(transport=provider.transport))
        async with open_session():
            await post(async_client(transport=provider.transport))
    async with config.open_quota() as quota:
        assert quota.statistics().spent == pytest.approx(provider.usd)
    assert meter.quota.statistics().spent == pytest.approx(provider.usd)
