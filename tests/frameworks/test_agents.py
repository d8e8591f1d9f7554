"""Trees of agents from other frameworks, as their recipes build them."""

import asyncio
import threading

import pytest

from nursery_guard import Budget, BudgetExhaustedError, Capacity, Limits, State, aio, events
from nursery_guard.meter import open_meter
from nursery_guard.portals import in_thread
from nursery_guard.quota import Rate, open_quota
from tests.frameworks.helpers import until
from tests.frameworks.providers import wait_for
from tests.frameworks.recipes import agent_code, run_code
from tests.helpers import of_kind
from tests.places.bridge.helpers import LONG, Hang, other_tasks

pytestmark = pytest.mark.integration

ON_ASYNCIO = ["LangGraph", "openai-agents", "Plain pydantic-ai"]
PROMPT = "Explain the tides."


@pytest.fixture
def agent(framework, offline, tmp_path):
    """It reads its server's address as it is made, so ask for the server first."""
    agent = run_code(agent_code(framework), tmp_path)["agent"]
    return agent if framework in ON_ASYNCIO else in_thread(agent)


def run(main, concurrent=None):
    async def under_a_quota():
        rates = {"openai": Rate(concurrent=concurrent)}
        async with asyncio.timeout(2 * LONG), aio.enter(open_quota(rates)) as quota:
            return await main(quota)

    return asyncio.run(under_a_quota())


async def line_of(quota):
    statistics = (await aio.run(quota.statistics)).rates["openai"]
    return statistics.in_use, statistics.queued


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_three_levels_run_on_one_permit_and_hear_of_the_depth_limit(provider, agent):
    seen = []

    async def main(quota):
        options = {"capacity": Capacity(total=1), "observers": [seen.append]}
        async with aio.open_session(Limits(depth=4), **options) as root:
            return await root.spawn(agent, PROMPT)

    assert "Depth limit" in run(main)
    assert sorted(asked.level for asked in provider.asked) == [0] * 2 + [1] * 4 + [2] * 8
    ends = [end.state for end in of_kind(seen, events.Ended) if "." in end.session_id]
    assert ends == [State.COMPLETED] * 7
    assert len(of_kind(seen, events.Refused)) == 8
    charges = [(charge.tokens, charge.usd) for charge in of_kind(seen, events.Charged)]
    assert charges == [(110, pytest.approx((100 * 2.5 + 10 * 10) / 1e6))] * 14
    assert len({beat.session_id for beat in of_kind(seen, events.Progress)}) == 7


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_requests_wait_for_their_rate_and_a_cancel_gives_every_lease_back(provider, agent):
    provider.hang_at_level = 2

    async def main(quota):
        async def one_sent_and_the_rest_in_line():
            in_flight, waiting = await line_of(quota)
            return in_flight == 1 and waiting >= 1

        async with aio.open_session() as root, root.enter(open_meter, quota=quota):
            top = await root.start(agent, PROMPT)
            await asyncio.to_thread(wait_for, provider.hanging, 1)
            await until(one_sent_and_the_rest_in_line)
            top.cancel()
        return await line_of(quota)

    assert run(main, concurrent=1) == (0, 0)
    assert [asked.level for asked in provider.asked].count(2) == 1


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_it_is_charged_what_was_billed(biller, agent):
    async def main(quota):
        async with aio.open_session() as root:
            await asyncio.gather(root.spawn(agent, PROMPT), root.spawn(agent, PROMPT))
            return await root.call(lambda session: session.statistics().subtree)

    spent = run(main)
    assert (spent.usd, spent.tokens) == (pytest.approx(biller.usd, rel=0.001), biller.tokens)
    assert len(biller.bodies) >= 2


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_a_budget_is_not_passed_and_its_refusal_reaches_the_parent_typed(biller, agent, log):
    async def main(quota):
        async with aio.open_session(budget=Budget(usd=0.02), id="top") as root:
            while True:
                await root.spawn(agent, PROMPT)

    with pytest.raises(BudgetExhaustedError) as caught:
        run(main)
    assert (caught.value.budget_of, caught.value.limit) == ("top", 0.02)
    assert caught.value.spawner_id != "top"
    assert 0.01 < biller.usd <= 0.02
    assert log.errors() == []


@pytest.mark.parametrize("framework", ON_ASYNCIO)
def test_a_cancel_closes_every_request_and_leaves_no_task(provider, agent, log):
    provider.hang_at_level = 2

    async def main(quota):
        before = await other_tasks()
        async with aio.open_session() as root:
            top = await root.start(agent, PROMPT)
            await asyncio.to_thread(wait_for, provider.hanging, 4)
            top.cancel()
            await top.wait()
            assert await root.call(lambda session: session.statistics().live) == 0
            assert await other_tasks() == before
            await asyncio.to_thread(wait_for, provider.hung_up, 4)

    run(main)
    assert len(provider.asked) == 1 + 2 + 4
    assert log.errors() == []


@pytest.mark.parametrize("framework", ["smolagents"])
def test_a_cancel_closes_every_request_of_the_threads_and_leaves_none(provider, agent):
    provider.hang_at_level = 2

    async def main(quota):
        async with aio.open_session() as root:
            top = await root.start(agent, PROMPT)
            await asyncio.to_thread(wait_for, provider.hanging, 4)
            top.cancel()
            await top.wait()
            await asyncio.to_thread(wait_for, provider.hung_up, 4)
            return await root.call(lambda session: session.statistics())

    statistics = run(main)
    assert (statistics.live, len(provider.asked)) == (0, 7)
    assert statistics.subtree.tokens > 7 * 110  # an abandoned request is charged by estimate
    assert [each for each in threading.enumerate() if each.name.startswith("subagent")] == []


def test_the_slot_is_kept_until_the_tools_of_a_cancelled_runner_have_unwound(provider):
    from agents import Agent, Runner, function_tool, set_default_openai_client
    from openai import AsyncOpenAI

    set_default_openai_client(AsyncOpenAI())  # in place of a recipe's, whose server has gone
    hang, cleaned = Hang(), {}

    @function_tool
    async def delegate(job: str) -> str:
        """Never ends, and takes its time to stop."""
        try:
            await hang.in_asyncio()
        finally:
            await asyncio.sleep(0.5)
            cleaned[asyncio.current_task()] = True

    async def agent(portal):
        try:
            await Runner.run(Agent("helper", model="gpt-6-luna", tools=[delegate]), "Go.")
        finally:
            assert not cleaned, "openai-agents waits for its tools itself, so this tests nothing"

    async def main(quota):
        async with aio.open_session() as root:
            child = await root.start(agent)
            await hang.started.seen_in_asyncio()
            child.cancel()
            await child.wait()
            assert len(cleaned) == 2

    run(main)
