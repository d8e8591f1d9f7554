"""Trees of LangGraph, openai-agents and smolagents agents, as their recipes build them."""

import asyncio
import threading

import pytest

from nursery_guard import Budget, Capacity, Limits, State, aio, events
from nursery_guard.portals import in_thread
from nursery_guard.quota import Rate, open_quota
from tests.frameworks.helpers import until
from tests.frameworks.providers import wait_for
from tests.frameworks.recipes import load
from tests.helpers import of_kind
from tests.places.bridge.helpers import LONG, Hang, other_tasks

pytestmark = pytest.mark.integration

ON_ASYNCIO = ["LangGraph", "openai-agents"]


@pytest.fixture
def agent(framework, provider, tmp_path):
    agent = load(framework, tmp_path)["agent"]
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
def test_three_levels_run_on_one_permit_and_hear_of_the_depth_limit(agent, provider):
    seen = []

    async def main(quota):
        options = {"capacity": Capacity(total=1), "observers": [seen.append]}
        async with aio.open_session(Limits(depth=4), **options) as root:
            return await root.spawn(agent, "Explain the tides.", quota)

    assert "Depth limit" in run(main)
    assert sorted(asked.level for asked in provider.asked) == [0] * 2 + [1] * 4 + [2] * 8
    ends = [end.state for end in of_kind(seen, events.Ended) if "." in end.session_id]
    assert ends == [State.COMPLETED] * 7
    assert len(of_kind(seen, events.Refused)) == 8
    assert [charge.tokens for charge in of_kind(seen, events.Charged)] == [110] * 14
    assert len({beat.session_id for beat in of_kind(seen, events.Progress)}) == 7


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_requests_wait_for_their_rate_and_a_cancel_gives_every_lease_back(agent, provider):
    provider.hang_at_level = 2

    async def main(quota):
        async def one_sent_and_the_rest_in_line():
            in_flight, waiting = await line_of(quota)
            return in_flight == 1 and waiting >= 1

        async with aio.open_session() as root:
            top = await root.start(agent, "Explain the tides.", quota)
            await asyncio.to_thread(wait_for, provider.hanging, 1)
            await until(one_sent_and_the_rest_in_line)
            top.cancel()
            await root.call(id)  # the cancel has arrived
            provider.go_on.set()  # a thread's request cannot be closed
        return await line_of(quota)

    assert run(main, concurrent=1) == (0, 0)
    assert [asked.level for asked in provider.asked].count(2) == 1


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_a_budget_that_is_used_up_lets_no_more_requests_out(agent, provider):
    async def main(quota):
        async with aio.open_session(budget=Budget(tokens=200)) as root:
            with pytest.raises(Exception, match="Budget limit reached: 220 of 200 tokens"):
                await root.spawn(agent, "Explain the tides.", quota)

    run(main)
    assert len(provider.asked) == 2  # of 110 tokens each


@pytest.mark.parametrize("framework", ON_ASYNCIO)
def test_a_cancel_closes_every_request_and_leaves_no_task(agent, provider, log):
    provider.hang_at_level = 2

    async def main(quota):
        before = await other_tasks()
        async with aio.open_session() as root:
            top = await root.start(agent, "Explain the tides.", quota)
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
def test_cancelled_threads_keep_their_slots_and_ask_no_model_again(agent, provider):
    provider.hang_at_level = 2

    async def main(quota):
        async with aio.open_session() as root:
            top = await root.start(agent, "Explain the tides.", quota)
            await asyncio.to_thread(wait_for, provider.hanging, 4)
            top.cancel()
            assert await root.call(lambda session: session.statistics().live) == 7
            provider.go_on.set()
            await top.wait()
            return await root.call(lambda session: session.statistics())

    statistics = run(main)
    assert (statistics.live, statistics.subtree.tokens, len(provider.asked)) == (0, 7 * 110, 7)
    assert [each for each in threading.enumerate() if each.name.startswith("subagent")] == []


def test_the_slot_is_kept_until_the_tools_of_a_cancelled_runner_have_unwound(provider):
    from agents import Agent, Runner, function_tool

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
            assert not cleaned, "openai-agents now waits for its tools, so mend the page"

    async def main(quota):
        async with aio.open_session() as root:
            child = await root.start(agent)
            await hang.started.seen_in_asyncio()
            child.cancel()
            await child.wait()
            assert len(cleaned) == 2

    run(main)
