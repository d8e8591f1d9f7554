"""A tree in another thread or process is under the meter of the session around it."""

import functools
import itertools

import httpx2
import pytest
import trio

from nursery_guard import Budget, open_session, spawn_subagent, start_subagent
from nursery_guard.journal import read_journal
from nursery_guard.meter import open_meter
from nursery_guard.portals import in_process, in_thread
from nursery_guard.quota import Rate, open_quota
from nursery_guard.sweeps import sweep
from tests.metering.far_code import ask_in_a_host, ask_in_a_tree, ask_in_an_asyncio_tree
from tests.metering.helpers import config_of
from tests.metering.provider import Provider

PRICES = dict.fromkeys(["gpt-4o", "openai/gpt-4o"], (2.5, 10))


def two_places_deep(portal, url):
    async def main():
        async with open_session() as root:
            return await spawn_subagent(root, in_thread(ask_in_a_tree), url)

    return trio.run(main)


async def in_a_plain_thread(session, url, **fields):
    return await trio.to_thread.run_sync(functools.partial(ask_in_a_tree, None, url, **fields))


TREES = [
    in_thread(ask_in_a_tree),
    in_thread(ask_in_a_host),
    in_thread(two_places_deep),
    *(
        pytest.param(in_process(fn), marks=pytest.mark.integration)
        for fn in (ask_in_a_tree, ask_in_an_asyncio_tree, ask_in_a_host)
    ),
]


@pytest.fixture
def provider():
    sizes = itertools.count(100)
    provider = Provider(output=lambda body: next(sizes), prices=PRICES)
    with provider.serve() as provider.url:
        yield provider


@pytest.mark.parametrize("tree", TREES)
async def test_its_replies_are_stored_and_offline_it_sends_nothing(provider, tmp_path, tree):
    async def run(items, **options):
        def fn(session, item):
            return tree(session, provider.url)

        rows = await sweep(fn, items, journal=tmp_path / "journal", parallel=1, **options)
        return {row.item: (row.value or row.error, row.usd) for row in rows}

    first, again = await run("ab"), await run("cba", offline=True)
    assert first["a"] != first["b"]
    assert again == first | {"c": (again["c"][0], 0)}
    assert "This run is offline" in str(again["c"])
    assert len(provider.bodies) == len(list(read_journal(tmp_path / "journal"))) == 2


@pytest.mark.parametrize("tree", TREES)
async def test_it_keeps_to_the_quota_and_the_prices(provider, tmp_path, tree):
    config = config_of(tmp_path, '[prices."openai/gpt-4o"]\ninput = 0\noutput = 1000')
    provider.delay = 0.05
    async with (
        open_quota({"openai": Rate(concurrent=1)}, usd=100) as quota,
        open_session() as root,
        open_meter(root, config, quota=quota),
    ):
        for _ in range(2):
            start_subagent(root, tree, provider.url)
    statistics = quota.statistics()
    assert (provider.peak, statistics.in_use, statistics.held) == (1, 0, 0)
    assert statistics.spent == root.statistics().subtree.usd == pytest.approx(0.201)


async def test_the_quotas_cap_shortens_its_reply_and_then_refuses_it(provider):
    provider.output = 5000
    async with open_quota(usd=0.01) as quota, open_session() as root, open_meter(root, quota=quota):
        cut = await spawn_subagent(root, in_thread(ask_in_a_tree), provider.url)
        refused = await spawn_subagent(root, in_thread(ask_in_a_tree), provider.url)
    assert (cut[0], refused[0]) == (200, 402)
    assert "the quota 'default'" in refused[1]
    assert 0.009 < provider.usd <= 0.01


async def test_its_429_pauses_the_quota(provider):
    provider.failure = lambda body: httpx2.Response(429, headers={"retry-after": "60"})
    async with open_quota() as quota, open_session() as root, open_meter(root, quota=quota):
        await spawn_subagent(root, in_thread(ask_in_a_tree), provider.url)
        assert quota.statistics().paused == {"openai"}


async def test_a_stop_gives_its_lease_back_and_charges_the_quota(provider):
    provider.delay = 3600
    async with open_quota() as quota, open_session() as root, open_meter(root, quota=quota):
        child = start_subagent(root, in_thread(ask_in_a_tree), provider.url)
        while not provider.bodies:  # noqa: ASYNC110 (the server is in another thread)
            await trio.sleep(0.01)
        child.cancel()
    assert (child.state, quota.statistics().in_use) == ("cancelled", 0)
    assert quota.statistics().spent == pytest.approx(root.statistics().subtree.usd)
    assert quota.statistics().spent >= provider.usd


@pytest.mark.parametrize("store", ["", 'store = "quota.db"'])
async def test_a_host_with_the_same_config_charges_their_one_quota_once(provider, tmp_path, store):
    config = config_of(tmp_path, f"[quota]\nusd = 1\n{store}")
    async with open_session() as root, open_meter(root, config):
        await spawn_subagent(root, in_thread(ask_in_a_host), provider.url, config)
    async with config.open_quota() as quota:
        assert quota.statistics().spent == pytest.approx(provider.usd)


@pytest.mark.parametrize("is_placed", [True, False])
async def test_an_outer_cap_in_dollars_refuses_what_has_no_price(provider, is_placed):
    placed = in_thread(functools.partial(ask_in_a_tree, background=True))
    tree = placed if is_placed else functools.partial(in_a_plain_thread, background=True)
    async with open_session(budget=Budget(usd=1)) as root:
        _, text = await spawn_subagent(root, tree, provider.url)
    assert ("cannot price" in text, provider.bodies) == (True, [])


async def test_a_plain_thread_has_the_prices_and_is_refused_under_a_journal(provider, tmp_path):
    config = config_of(tmp_path, "[prices.gpt-4o]\ninput = 0\noutput = 1000")
    async with open_session() as root, open_meter(root, config):
        await in_a_plain_thread(root, provider.url)
        async with open_meter(root, journal=tmp_path / "journal"):
            status, text = await in_a_plain_thread(root, provider.url)
    assert (status, "in_thread" in text, len(provider.bodies)) == (402, True, 1)
    assert root.statistics().subtree.usd == pytest.approx(0.1)
