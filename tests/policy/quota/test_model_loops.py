"""Many trees, each with a model loop of its own, wired as the docs show."""

import contextlib
import json

import pytest
import trio

from nursery_guard import Budget, Capacity, open_session, spawn_subagent
from nursery_guard.agents import Agent
from nursery_guard.config import Config, Price
from nursery_guard.loop import LoopError, ModelLoop, ProviderError
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import Call, HttpError, Reply, ScriptedModel, assert_no_leaks
from nursery_guard.tools import Tool, Toolset
from tests.helpers import scheduled
from tests.policy.quota.helpers import Meter, assert_idle, in_trees

CONFIG = Config(prices={"acme/big": Price(input=5, output=25)})
TEN_CENTS = (10_000, 2_000)


async def think(session):
    """Do nothing."""
    return "ok"


def loop_of(root, model, quota=None):
    toolset = Toolset(root, config=CONFIG, tools=[Tool(think, access=())])
    loop = ModelLoop(toolset, "acme/big", transport=model, quota=quota)
    toolset.agents.add(Agent("worker", "Works", loop.run))
    return loop


async def answer(root, model, quota=None):
    """The answer, or the error that the loop ended in."""
    try:
        return await loop_of(root, model, quota).run(root, "Lead")
    except LoopError as error:
        return error


def never_finishing():
    """It calls a tool in every turn but one that it is told is its last, at ten cents a turn."""

    def script(request):
        calls = [] if "budget is used up" in request.last else [Call("think")]
        return Reply("So far", calls, delay=1, usage=TEN_CENTS)

    return ScriptedModel(script)


def limited_by(meter):
    def script(request):
        retry_after = meter.admit()
        if retry_after is None:
            return Reply("ok", delay=1)
        return HttpError(429, retry_after=retry_after or None)

    return ScriptedModel(script)


@scheduled(count=2)
async def test_three_trees_under_a_pool_of_two_have_two_requests_in_flight():
    def script(request):
        if request.prompt == "Lead" and len(request.messages) <= 2:
            arguments = {"description": "a job", "prompt": "Work", "subagent_type": "worker"}
            return Reply(calls=[Call("task", arguments)] * 8, delay=0.1)
        return Reply("done", delay=1)

    async def counting(body, receive):
        in_flight.append(in_flight[-1] + 1)
        await model(body, receive)
        in_flight.append(in_flight[-1] - 1)

    async def tree(root):
        result = await answer(root, counting)
        assert root.statistics().started == 8
        return result

    model, in_flight = ScriptedModel(script), [0]
    assert await in_trees(3, tree, capacity=Capacity(providers={"acme": 2})) == ["done"] * 3
    assert (len(model.requests), max(in_flight)) == (30, 2)


@pytest.mark.integration
@pytest.mark.parametrize("hard", [True, False])
@scheduled(count=1)
async def test_two_hundred_trees_keep_to_a_shared_dollar(hard):
    def script(request):
        is_last = "budget is used up" in request.last
        usage = len(json.dumps(request.body)) // 4, 1000 if is_last else 2000
        return Reply("So far", [] if is_last else [Call("think")], delay=1, usage=usage)

    budget, model = Budget(usd=1, hard=hard), ScriptedModel(script)
    results = await in_trees(200, lambda root: answer(root, model), budget=budget)
    assert 0.8 <= budget.spent.usd <= 1
    assert budget.held.usd == 0
    # Each tree whose first turn ran its call had kept back enough for an answer.
    begun = sum(len(request.messages) == 4 for request in model.requests)
    answered = sum(isinstance(result, str) for result in results)
    assert answered == 0 if hard else answered >= begun > 0


@scheduled(count=1)
async def test_a_cap_allows_no_last_turn():
    model = never_finishing()
    async with open_quota(usd=1) as quota:
        results = await in_trees(20, lambda root: answer(root, model, quota))
    assert (len(model.requests), quota.statistics().spent) == (10, 1)
    assert all("the quota 'default'" in error.message for error in results)
    assert_idle(quota)


@scheduled(count=1)
async def test_two_leads_with_three_dollars_each_under_five_get_three_and_two():
    async def lead(session):
        with contextlib.suppress(LoopError):
            await loop.run(session, "Lead")

    model = ScriptedModel(lambda request: Reply(calls=[Call("think")], usage=(100_000, 20_000)))
    shares = [Budget(usd=3, hard=True), Budget(usd=3, hard=True)]
    async with open_session(budget=Budget(usd=5, hard=True)) as root:
        loop = loop_of(root, model)
        for share in shares:
            with contextlib.suppress(Exception):
                await spawn_subagent(root, lead, budget=share)
    assert [share.spent.usd for share in shares] == [3, 2]
    assert_no_leaks(root, *shares)


@pytest.mark.parametrize(
    ("capacity", "burst", "retry_after"),
    [
        (Capacity, 5, True),
        pytest.param(None, 5, False, marks=pytest.mark.integration),
        pytest.param(None, 1, True, marks=pytest.mark.integration),
    ],
)
@scheduled(count=1)
async def test_a_hundred_trees_get_through_a_limit_that_nobody_configured(
    capacity, burst, retry_after
):
    meter = Meter(300, burst, retry_after)
    model = limited_by(meter)
    results = await in_trees(
        100, lambda root: answer(root, model), capacity=capacity and capacity()
    )
    assert results == ["ok"] * 100
    assert trio.current_time() < 60
    assert meter.refused < 200


@scheduled(count=1)
async def test_a_limit_that_is_configured_draws_no_429():
    meter = Meter(300, burst=6)
    model = limited_by(meter)
    async with open_quota({"acme": Rate(requests_per_minute=300)}) as quota:
        results = await in_trees(30, lambda root: answer(root, model, quota))
    assert (results, meter.refused) == (["ok"] * 30, 0)
    assert meter.accepted[-1] == pytest.approx(5)


@scheduled(count=1)
async def test_a_provider_that_refuses_everything_ends_every_tree_in_an_error():
    model = ScriptedModel(lambda request: HttpError(429))
    results = await in_trees(20, lambda root: answer(root, model))
    assert {(type(error), error.status) for error in results} == {(ProviderError, 429)}
    assert trio.current_time() < 120
