"""`as_agent` with pydantic-ai's own clients for Anthropic, Gemini and OpenAI."""

import asyncio

import pydantic_ai as ai
import pytest
import trio

from nursery_guard import Budget, Capacity, events, start_subagent
from tests.frameworks.providers import wait_for
from tests.frameworks.recipes import load
from tests.frameworks.scripts import open_tree
from tests.places.bridge.helpers import LONG

# Dollars per million tokens of input and of output, as pydantic-ai lists them.
PRICES = {
    "anthropic:claude-sonnet-5-5": (2, 10),
    "google:gemini-3.5-flash-lite": (0.30, 2.50),
    "openai:gpt-6-luna": (0.10, 0.50),
}

pytestmark = [
    pytest.mark.integration,
    pytest.mark.parametrize("model", PRICES),
    pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning"),
]


def test_the_recipe_runs_three_levels(model, provider, tmp_path):
    answer = asyncio.run(load("pydantic-ai", tmp_path)["answer"]("Explain the tides.", model))
    assert answer.count("leaf") == 4
    assert sorted(asked.level for asked in provider.asked) == [0] * 2 + [1] * 4 + [2] * 4


async def test_a_429_reaches_the_gate_and_a_reply_costs_its_listed_price(model, provider):
    provider.refusals = [429]
    async with open_tree(capacity=Capacity(), only=[]) as tree:
        assert await tree.add(ai.Agent(model))(tree.root, "Hello.") == "leaf"
    refused, answered = tree.events(events.Requested)
    assert (refused.status, refused.usd, len(provider.asked)) == (429, 0, 2)
    assert answered.waited > 0.6  # by Retry-After, since the pause without it is 0.5 s
    assert (answered.model, answered.provider) == (model.replace(":", "/"), model.split(":")[0])
    to_read, to_write = PRICES[model]
    spent = tree.root.statistics().subtree
    assert (spent.tokens, spent.usd) == (110, pytest.approx((100 * to_read + 10 * to_write) / 1e6))


async def test_a_cancel_closes_the_stream_and_keeps_and_charges_what_came(model, provider):
    provider.hang_at_level = 0
    async with open_tree(only=[]) as tree:
        child = start_subagent(tree.root, tree.add(ai.Agent(model)), "Hello.")
        with trio.fail_after(LONG):
            while child.partial != "leaf":  # noqa: ASYNC110 (no event carries it)
                await trio.sleep(0.01)
        child.cancel()
        await child.wait()
        await trio.to_thread.run_sync(wait_for, provider.hung_up, 1)
    [request] = tree.events(events.Requested)
    assert (request.error, child.partial) == ("cancelled", "leaf")
    assert request.usd > 0


async def test_a_last_turn_forbids_tools_in_the_apis_own_words(model, provider):
    def spend_it_all():
        """Called as the first turn asks for a subagent."""
        tree.root.charge(tokens=100_000)

    async with open_tree(budget=Budget(tokens=100_000)) as tree:
        run = tree.add(ai.Agent(model), budget=spend_it_all)
        assert "udget" in await run(tree.root, "Hello.")
    first, last = [asked.body for asked in provider.asked]
    choice = "toolConfig" if "google" in model else "tool_choice"
    assert "none" in str(last[choice]).lower()
    assert "none" not in str(first.get(choice)).lower()
