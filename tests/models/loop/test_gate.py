"""Every request goes through the gate."""

from contextlib import suppress

import pytest
import trio

from nursery_guard import Budget, Capacity, open_session
from nursery_guard.config import Config, Price
from nursery_guard.loop import LoopError, ModelLoop, ProviderError
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import Call, HttpError, Reply, ScriptedModel
from nursery_guard.tools import Toolset
from tests.helpers import scheduled
from tests.models.loop import answer, chunk, tree

DIME = Config(prices={"acme/big": Price(10, 50)})
"""For a request of 5,000 tokens in and 1,000 out."""


async def run_trees(count, model, config=DIME, quota=None, **options):
    """The answers of those that have one."""
    answers = []

    async def one():
        async with open_session(**options) as root:
            toolset = Toolset(root, config=config, only=[])
            loop = ModelLoop(toolset, "acme/big", transport=model, quota=quota)
            with suppress(LoopError):
                answers.append(await loop.run(root, "Go"))

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(one)
    return answers


@scheduled(count=1)
async def test_a_shared_capacity_bounds_the_requests_of_roots():
    model = ScriptedModel(lambda request: Reply("ok", delay=1))
    assert len(await run_trees(6, model, capacity=Capacity(providers={"acme": 2}))) == 6
    assert trio.current_time() == 3


@scheduled(count=1)
async def test_a_quotas_rate_bounds_them():
    model = ScriptedModel(lambda request: Reply("ok", delay=1))
    async with open_quota({"acme": Rate(concurrent=3)}) as quota:
        assert len(await run_trees(6, model, quota=quota)) == 6
    assert trio.current_time() == 2


@pytest.mark.parametrize(("hard", "most"), [(True, 1.25), (False, 2.5)])
@scheduled(count=1)
async def test_200_trees_keep_to_one_budget(hard, most):
    def script(request):
        is_last = "budget is used up" in request.last
        return Reply("ok", [] if is_last else [Call("nap")], delay=1, usage=(5000, 1000))

    budget, model = Budget(usd=1, hard=hard), ScriptedModel(script)
    answers = await run_trees(200, model, budget=budget)
    assert 0.8 <= budget.spent.usd <= most
    begun = sum(len(request.messages) == 2 for request in model.requests)
    assert len(answers) == (0 if hard else begun)


@scheduled(count=1)
async def test_a_quotas_cap_allows_no_last_turn():
    model = ScriptedModel(lambda request: Reply("On.", [Call("nap")], usage=(5000, 1000)))
    async with open_quota(usd=0.2) as quota:
        with pytest.raises(LoopError, match="quota") as caught:
            await answer(model, config=DIME, loop={"quota": quota})
    assert (len(model.requests), caught.value.partial) == (2, "On.\n\nOn.")


@scheduled(count=1)
async def test_100_trees_get_through_a_limit_that_nobody_configured():
    allowance, refilled = 5, 0

    def script(request):
        nonlocal allowance, refilled
        allowance = min(5, allowance + 5 * (trio.current_time() - refilled))
        refilled = trio.current_time()
        if allowance < 1:
            return HttpError(429, retry_after=1)
        allowance -= 1
        return "ok"

    model = ScriptedModel(script)
    assert len(await run_trees(100, model)) == 100
    assert trio.current_time() < 60
    assert len(model.requests) < 100 + 200


@scheduled(count=1)
async def test_a_request_that_alone_draws_429s_ends_though_others_pass():
    refused = []

    async def transport(body, receive):
        await trio.sleep(0.01)
        if body["messages"][-1]["content"] == "Unlucky":
            refused.append(body)
            receive({"error": {"code": 429, "retry_after": 0.1}})
        else:
            receive(chunk("stop", content="ok"))

    async def keep_asking():
        while True:
            await answer(transport)

    async with trio.open_nursery() as nursery, tree(transport) as (root, loop):
        nursery.start_soon(keep_asking)
        with pytest.raises(ProviderError, match="429"):
            await loop.run(root, "Unlucky")
        nursery.cancel_scope.cancel()
    assert 8 <= len(refused) <= 32
