"""Trees of LangGraph, openai-agents and smolagents agents, as their recipes build them."""

import asyncio
import threading

import pytest

from nursery_guard import Capacity, Limits, State, aio, events
from nursery_guard.portals import in_thread
from tests.bridge.helpers import LONG, Hang, other_tasks
from tests.frameworks.providers import wait_for
from tests.frameworks.recipes import load
from tests.helpers import of_kind

pytestmark = pytest.mark.integration

ON_ASYNCIO = ["LangGraph", "openai-agents"]


@pytest.fixture
def agent(framework, provider, tmp_path):
    agent = load(framework, tmp_path)["agent"]
    return agent if framework in ON_ASYNCIO else in_thread(agent)


def run(main):
    return asyncio.run(asyncio.wait_for(main(), 2 * LONG))


@pytest.mark.parametrize("framework", [*ON_ASYNCIO, "smolagents"])
def test_three_levels_run_on_one_permit_and_hear_of_the_depth_limit(agent, provider):
    seen = []

    async def main():
        options = {"capacity": Capacity(total=1), "observers": [seen.append]}
        async with aio.open_session(Limits(depth=4), **options) as root:
            return await root.spawn(agent, "Explain the tides.")

    assert "Depth limit" in run(main)
    assert sorted(asked.level for asked in provider.asked) == [0] * 2 + [1] * 4 + [2] * 8
    ends = [end.state for end in of_kind(seen, events.Ended) if "." in end.session_id]
    assert ends == [State.COMPLETED] * 7
    assert len(of_kind(seen, events.Refused)) == 8
    assert [charge.tokens for charge in of_kind(seen, events.Charged)] == [110] * 14
    assert len({beat.session_id for beat in of_kind(seen, events.Progress)}) == 7


@pytest.mark.parametrize("framework", ON_ASYNCIO)
def test_a_cancel_closes_every_request_and_leaves_no_task(agent, provider, log):
    provider.hang_at_level = 2

    async def main():
        before = await other_tasks()
        async with aio.open_session() as root:
            top = await root.start(agent, "Explain the tides.")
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

    async def main():
        async with aio.open_session() as root:
            top = await root.start(agent, "Explain the tides.")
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

    async def main():
        async with aio.open_session() as root:
            child = await root.start(agent)
            await hang.started.seen_in_asyncio()
            child.cancel()
            await child.wait()
            assert len(cleaned) == 2

    run(main)
