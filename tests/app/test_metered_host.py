"""A host is a meter."""

from contextlib import suppress
from dataclasses import dataclass

import pytest
import trio

from nursery_guard import open_session
from nursery_guard.config import Config, Price, load_config
from nursery_guard.host import open_host
from nursery_guard.loop import LoopBudgetError
from nursery_guard.meter import async_client, open_meter
from nursery_guard.testing import Call, Reply, ScriptedModel
from tests.metering.provider import Provider

PRICED = Config(prices={"acme/small": Price(1, 1)})


@pytest.fixture
def capped(tmp_path):
    file = tmp_path / "c.toml"
    file.write_text('quota.usd = 0.1\nprices."acme/small" = { input = 1, output = 1 }')
    return load_config(file)


async def test_a_client_in_its_tree_gets_its_prices(tmp_path):
    provider = Provider(prices={"acme/small": (1, 1)})
    async with open_host(PRICED, model="acme/small", store=tmp_path) as host:
        client = async_client(transport=provider.transport)
        await client.post("http://127.0.0.1/v1/chat/completions", json={"model": "acme/small"})
    assert host.root.statistics().subtree.usd == pytest.approx(provider.usd)
    assert provider.usd > 0


async def test_hosts_from_one_config_share_its_quota(capped, tmp_path, autojump_clock):
    model, spent = ScriptedModel(lambda _: Reply("ok", delay=1, usage=(100, 14_900))), []

    async def ask():
        async with open_host(capped, model="acme/small", transport=model, store=tmp_path) as host:
            with suppress(LoopBudgetError):
                await host.run("Question")
        spent.append(host.root.statistics().subtree.usd)

    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(ask)
    assert 0.08 < sum(spent) <= 0.1


@pytest.mark.parametrize("has_the_same_config", [False, True])
async def test_a_host_in_a_metered_session_counts_once_in_its_quota(
    has_the_same_config, capped, tmp_path
):
    config, model = capped if has_the_same_config else Config(), ScriptedModel(["ok"])
    async with (
        open_session() as root,
        open_meter(root, capped) as meter,
        open_host(config, model="acme/small", transport=model, store=tmp_path) as host,
    ):
        await host.run("Question")
    assert meter.quota.statistics().spent == pytest.approx(15e-6)


async def test_complete_gives_a_typed_answer_and_the_whole_cost(tmp_path):
    @dataclass
    class Verdict:
        safe: bool

    job = Call("task", {"description": "a job", "prompt": "Look", "subagent_type": "general"})
    model = ScriptedModel([job, "Looked.", '{"safe": true}'])
    async with open_host(model="acme/small", transport=model, store=tmp_path) as host:
        done = await host.complete("Is it safe?", output=Verdict)
    assert (done.value, done.usage.tokens, done.subtree.tokens) == (Verdict(True), 30, 45)
