from collections import Counter

import pytest
import trio

from nursery_guard import Capacity, Usage, events, start_subagent
from nursery_guard.config import Config, Price, Provider
from nursery_guard.loop import ModelLoop, ProviderError
from nursery_guard.testing import Call, Hang, HttpError, Reply, ScriptedModel
from nursery_guard.tools import Toolset
from tests.helpers import of_kind, scheduled
from tests.models.loop import answer, tree

SPARE = {"fallback_models": ["other/spare"]}


def failing(step, until=float("inf")):
    """The first model gives that step for a while, and any other answers."""

    def script(request):
        is_down = request.body["model"] == "acme/big" and trio.current_time() < until
        return step if is_down else Reply("ok", delay=1)

    return ScriptedModel(script)


def asked(model):
    return Counter(request.body["model"] for request in model.requests)


@scheduled(count=1)
async def test_the_conversation_goes_on_at_the_fallbacks_price():
    model = ScriptedModel([Call("nap"), *[HttpError(500)] * 5, Call("nap"), "ok"])
    seen, config = [], Config(prices={"other/spare": Price(1e5, 0)})
    async with tree(model, config=config, loop=SPARE, observers=[seen.append]) as (root, loop):
        done = await loop.complete(root, "Lead")
    assert (done.usage, model.requests[6].last) == (Usage(2, 45), "rested")
    assert asked(model) == {"acme/big": 6, "other/spare": 2}
    (event,) = of_kind(seen, events.FellBack)
    assert (event.previous, event.model) == ("acme/big", "other/spare")
    assert "after 5 attempts: HTTP 500" in event.error
    assert [each.attempt for each in of_kind(seen, events.Requested)] == [1, 1, 2, 3, 4, 5, 1, 1]


@scheduled(count=2)
async def test_a_fallbacks_requests_are_bound_by_its_own_pool():
    capacity = Capacity(providers={"acme": 8, "other": 2})
    async with tree(failing(HttpError(401)), loop=SPARE, capacity=capacity) as (root, loop):
        for _ in range(8):
            start_subagent(root, loop.run, "Job", model="acme/big")
    assert trio.current_time() == 4


@pytest.mark.parametrize("capacity", [lambda: None, lambda: Capacity(total=1)])
@scheduled(count=3)
async def test_eight_workers_spend_one_set_of_retries_whatever_their_loops(capacity):
    model = failing(HttpError(503))
    async with tree(model, capacity=capacity()) as (root, _):
        loops = [ModelLoop(Toolset(root), "acme/big", transport=model, **SPARE) for _ in range(8)]
        children = [start_subagent(root, loop.run, "Job") for loop in loops]
    assert [child.result_nowait() for child in children] == ["ok"] * 8
    assert asked(model) == {"acme/big": 8 + 4, "other/spare": 8}


@scheduled(count=3)
async def test_a_short_outage_sends_nobody_to_the_fallback():
    model = failing(HttpError(503), until=1)
    async with tree(model, loop=SPARE) as (root, loop):
        for _ in range(8):
            start_subagent(root, loop.run, "Job")
    assert "other/spare" not in asked(model)


@scheduled(count=3)
async def test_when_the_worker_that_retries_is_cancelled_another_takes_over():
    async with tree(failing(HttpError(503)), loop=SPARE) as (root, loop):
        first = start_subagent(root, loop.run, "Job")
        await trio.sleep(0.1)
        second = start_subagent(root, loop.run, "Job")
        await trio.sleep(1)
        first.cancel()
    assert second.result_nowait() == "ok"


@scheduled(count=2)
async def test_a_model_that_is_down_is_probed_once_a_minute_until_it_is_back():
    model, tries = failing(HttpError(503), until=100), []
    async with tree(model, loop=SPARE) as (root, loop):
        await loop.run(root, "Lead")
        for time in (30, 70, 90, 140, 150):
            await trio.sleep_until(time)
            model.requests.clear()
            for child in [start_subagent(root, loop.run, "Job") for _ in range(3)]:
                assert await child.result() == "ok"
            tries.append(asked(model)["acme/big"])
    assert tries == [0, 1, 0, 1, 3]


@pytest.mark.parametrize("refusal", [HttpError(400), HttpError(403, "Your input was flagged")])
@scheduled(count=1)
async def test_one_bad_request_does_not_mark_a_model_as_down(refusal):
    model = ScriptedModel([refusal, "ok", "ok"])
    async with tree(model, loop=SPARE) as (root, loop):
        await loop.run(root, "One")
        await loop.run(root, "Two")
    assert [r.body["model"] for r in model.requests] == ["acme/big", "other/spare", "acme/big"]


@scheduled(count=1)
async def test_the_last_model_is_always_tried_and_its_error_is_raised():
    model = ScriptedModel(lambda request: HttpError(401))
    async with tree(model, loop=SPARE) as (root, loop):
        for _ in range(2):
            with pytest.raises(ProviderError, match=r"^other/spare failed"):
                await loop.run(root, "Lead")
    assert asked(model) == {"acme/big": 1, "other/spare": 2}


async def test_a_model_with_no_key_falls_back_too():
    with ScriptedModel(["ok"]).serve() as url:
        providers = {"acme": Provider(url, "NO_SUCH_KEY"), "other": Provider(f"{url}/")}
        assert await answer(config=Config(providers=providers), loop=SPARE) == "ok"


@pytest.mark.parametrize("steps", [[Hang()], [Hang("so")], [Call("nap"), Hang()]])
@scheduled(count=1)
async def test_a_subagent_leaves_a_silent_model_before_its_own_clock_ends_it(steps):
    clocks = {"stale_after": 10, "first_heartbeat": 30}
    model = ScriptedModel([*steps, steps[-1], Reply("ok", delay=8)])
    async with tree(model, config=Config(**clocks), loop=SPARE, **clocks) as (root, loop):
        assert await start_subagent(root, loop.run, "Job").result() == "ok"
    assert model.requests[-1].body["model"] == "other/spare"
