"""The loop on the meter, against a model that reports what its requests really hold."""

import json
import logging
import pickle
from contextlib import suppress

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Limits,
    Usage,
    events,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.config import Config, Price
from nursery_guard.loop import LoopBudgetError, LoopError, ModelLoop, ProviderError
from nursery_guard.meter import MeterError, open_meter
from nursery_guard.quota import open_quota
from nursery_guard.testing import Call, Hang, HttpError, Reply, ScriptedModel, run_seeded
from nursery_guard.tools import Toolset
from tests.helpers import of_kind, scheduled
from tests.models.loop import answer, chunk, in_turn, task, tree

PRICES = {"acme/big": Price(1, 1), "acme/small": Price(1, 1)}
PRICED = Config(prices=PRICES)


def true_to_size(request, text="", calls=(), output=100):
    return Reply(text, calls, delay=1, usage=(len(json.dumps(request.body)) // 4, output))


def is_last_turn(request):
    return request.body.get("tool_choice") == "none"


def delegating(fan):
    def script(request):
        may_delegate = len(request.messages) == 2 and "task" in request.tools
        calls = [task("Go")] * fan * (may_delegate and not is_last_turn(request))
        return true_to_size(request, "Found.", calls, output=1000)

    return ScriptedModel(script)


# Prices


@pytest.mark.parametrize(("read", "usd"), [(100_000, 0.01255), (400_000, 0.100075)])
async def test_a_listed_model_pays_for_cache_writes_and_for_its_tier(read, usd):
    details = {"prompt_tokens_details": {"cache_write_tokens": read}}
    usage = {"prompt_tokens": read, "completion_tokens": 100, **details}
    transport = in_turn([chunk("stop", content="ok"), {"usage": usage}])
    async with tree(transport, model="gpt-6-luna") as (root, loop):
        assert (await loop.complete(root, "Lead")).usage.usd == pytest.approx(usd)


async def test_a_model_with_no_price_gets_one_request_in_a_tree_with_a_dollar_cap():
    model = ScriptedModel([Reply("Half.", [Call("nap")])])
    config = Config(prices={"other/model": Price(1, 1)})
    async with tree(model, config=config, budget=Budget(usd=5)) as (root, loop):
        with pytest.raises(MeterError, match=r'\[prices."acme/big"\]') as caught:
            await loop.run(root, "Lead")
        toolset = Toolset(root, config=config)
        with pytest.raises(MeterError):
            await ModelLoop(toolset, "acme/big", transport=model).run(root, "Again")
    assert (len(model.requests), caught.value.partial) == (1, "Half.")


async def test_a_meter_around_the_loop_gives_it_prices_and_a_quota():
    async with (
        open_quota() as quota,
        tree(ScriptedModel(["ok"])) as (root, loop),
        open_meter(root, PRICED, quota=quota),
    ):
        done = await loop.complete(root, "Lead")
    assert done.usage.usd == quota.statistics().spent == pytest.approx(15e-6)


async def test_a_request_that_is_abandoned_before_its_reply_costs_its_prompt(autojump_clock):
    async with tree(ScriptedModel([Hang()])) as (root, loop):
        with trio.move_on_after(2):
            await loop.run(root, "word " * 20_000)
    assert root.statistics().own.tokens > 25_000


# Budgets


@pytest.mark.parametrize("params", [{}, {"max_tokens": 8000}], ids=["no cap", "a cap"])
@pytest.mark.parametrize("hard", [False, True])
@scheduled(count=1)
async def test_forty_subagents_with_long_replies_use_a_budget_and_do_not_pass_it(hard, params):
    model = ScriptedModel(lambda request: true_to_size(request, "Text.", output=8000))
    config = Config(limits=Limits(breadth=40, tree=40), prices={"acme/big": Price(2.5, 10)})
    budget, in_flight = Budget(usd=2, hard=hard), [0]

    async def counting(body, receive):
        in_flight.append(in_flight[-1] + 1)
        await model(body, receive)
        in_flight.append(in_flight[-1] - 1)

    async def write(session):
        with suppress(LoopBudgetError):
            await loop.complete(session, "Write", params=params)

    async with tree(counting, config=config, budget=budget) as (root, loop):
        for child in [start_subagent(root, write) for _ in range(40)]:
            await child.wait()
    assert 1.6 <= budget.spent.usd <= 2
    assert max(in_flight) >= 8
    assert budget.held == Usage()


@pytest.mark.parametrize("usd", [0.012, 0.03])
@scheduled(count=2)
async def test_the_last_turns_of_a_deep_tree_are_paid_from_inside_a_soft_budget(usd):
    model, budget = delegating(fan=2), Budget(usd=usd)
    assert await answer(model, config=PRICED, budget=budget) == "Found."
    assert any(map(is_last_turn, model.requests))
    assert budget.spent.usd <= usd


@scheduled(count=1)
async def test_a_stop_by_a_hard_budget_logs_no_traceback(caplog):
    budget = Budget(usd=0.01, hard=True)
    with pytest.raises(LoopBudgetError):
        await answer(delegating(fan=4), config=PRICED, budget=budget)
    assert budget.spent.usd <= 0.01
    assert not [each for each in caplog.records if each.exc_info or each.levelno >= logging.ERROR]


def long_winded():
    def script(request):
        if is_last_turn(request):
            return true_to_size(request, "In short.")
        return true_to_size(request, "At length", output=50_000)

    return ScriptedModel(script)


@scheduled(count=1)
async def test_a_reply_that_a_lowered_cap_cut_leads_to_the_last_turn():
    model, budget = long_winded(), Budget(tokens=20_000)
    async with tree(model, budget=budget) as (root, loop):
        done = await loop.complete(root, "Lead")
    assert (done.text, done.stop) == ("In short.", "budget")
    assert model.requests[1].messages[2]["content"] == "At length"
    assert 5000 < budget.spent.tokens <= 20_000


@scheduled(count=1)
async def test_a_reply_that_its_own_cap_cut_is_the_providers_error():
    with pytest.raises(ProviderError, match="limit on length"):
        await answer(
            long_winded(), budget=Budget(tokens=20_000), loop={"params": {"max_tokens": 9}}
        )


@scheduled(count=1)
async def test_a_last_turn_shortens_the_results_that_it_cannot_pay_for():
    async def read(session):
        """Read a long file."""
        return "word " * 9000

    model, budget = ScriptedModel([Call("read"), "So far."]), Budget(tokens=7000)
    assert await answer(model, tools=[read], budget=budget) == "So far."
    assert "to save room" in model.requests[-1].last


@scheduled(count=1)
async def test_a_budget_too_small_to_keep_anything_back_pays_for_one_answer():
    async with tree(ScriptedModel(["Brief."]), budget=Budget(tokens=3000)) as (root, loop):
        done = await loop.complete(root, "Lead")
    assert (done.text, done.stop) == ("Brief.", "budget")


@scheduled(count=1)
async def test_the_error_says_which_budget_it_was_and_keeps_the_work():
    async with tree(long_winded(), budget=Budget(tokens=10**6)) as (root, loop):
        with pytest.raises(LoopBudgetError) as caught:
            await spawn_subagent(root, loop.run, "Job", budget=Budget(tokens=9000, hard=True))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, LoopError)
    assert isinstance(error, BudgetExhaustedError)
    assert (error.unit, error.limit, error.budget_of, error.quota) == (
        "tokens",
        9000,
        "root.1",
        None,
    )
    assert (error.partial, error.messages[-1]["content"]) == ("At length", "At length")
    assert (error.usage, str(error)) == (root.statistics().subtree, str(caught.value))


@scheduled(count=1)
async def test_the_error_names_a_quotas_cap():
    async with open_quota(usd=0.01) as quota:
        with pytest.raises(LoopBudgetError) as caught:
            await answer(long_winded(), config=PRICED, loop={"quota": quota}, budget=Budget(usd=1))
    assert (caught.value.quota, caught.value.limit) == ("default", 0.01)


# Accounts and replays


@scheduled(count=1)
async def test_a_completion_has_the_cost_of_its_own_subagents_and_no_earlier_ones():
    lead = [[task("Job"), task("Job")], "ok", task("Job"), "ok"]
    async with tree(ScriptedModel({"Lead": lead, "Job": ["done"] * 3})) as (root, loop):
        calls = [await loop.complete(root, "Lead") for _ in range(2)]
    assert [(done.usage.tokens, done.subtree.tokens) for done in calls] == [(30, 60), (30, 45)]


@scheduled(count=1)
async def test_a_flagged_prompt_does_not_take_its_model_from_other_subagents():
    def script(request):
        if request.prompt == "flagged" and request.body["model"] == "acme/big":
            return HttpError(403, "Your input was flagged")
        return "ok"

    seen, options = [], {"fallback_models": ["other/big"]}
    async with tree(ScriptedModel(script), loop=options, observers=[seen.append]) as (root, loop):
        for prompt in ("flagged", "fine"):
            await spawn_subagent(root, loop.run, prompt)
    asked = [each.model for each in of_kind(seen, events.Requested)]
    assert asked == ["acme/big", "other/big", "acme/big"]


def test_a_tree_of_parallel_tasks_makes_the_same_requests_in_any_task_order():
    async def bodies():
        model = delegating(fan=2)
        await answer(model)
        return sorted(json.dumps(request.body) for request in model.requests)

    assert run_seeded(bodies, seed=1) == run_seeded(bodies, seed=2)


def test_requests_are_the_same_in_whatever_order_parallel_calls_end():
    async def bodies(delays):
        async def transport(body, receive):
            sent.append(json.dumps(body))
            if len(body["messages"]) > 2:
                receive(chunk("stop", content="ok"))
                return
            naps = [{"word": word} for word in "abc"]
            functions = [{"name": "wait", "arguments": json.dumps(each)} for each in naps]
            calls = [{"index": n, "function": each} for n, each in enumerate(functions)]  # no ids
            receive(chunk("tool_calls", tool_calls=calls))

        async def wait(session, word: str):
            """Wait."""
            await trio.sleep(delays[word])
            return word

        sent = []
        await answer(transport, tools=[wait])
        return sent

    first = run_seeded(bodies, {"a": 1, "b": 2, "c": 3}, seed=1)
    assert run_seeded(bodies, {"a": 3, "b": 2, "c": 1}, seed=2) == first
    assert len(first) == 2


@scheduled(count=1)
async def test_a_cap_that_the_meter_added_is_halved_until_the_model_takes_it():
    def script(request):
        is_too_large = request.body["max_tokens"] > 4096
        return HttpError(400, "max_tokens is too large") if is_too_large else "Found."

    async with tree(ScriptedModel(script), config=PRICED, budget=Budget(usd=0.02)) as (root, loop):
        assert await loop.run(root, "Lead") == "Found."
