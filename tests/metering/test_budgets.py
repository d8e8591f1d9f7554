"""A budget is not passed."""

import base64
import itertools
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Limits,
    Usage,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.meter import MeterError, async_client, open_meter
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import assert_no_leaks, run_seeded
from tests.helpers import scheduled
from tests.metering.helpers import HELLO, claude_on, config_of, gpt_on, post
from tests.metering.provider import Provider

once = scheduled(count=1)


@pytest.mark.parametrize("cap", [None, 8000])
@pytest.mark.parametrize("kind", ["soft", "hard", "quota"])
@scheduled(count=2)
async def test_forty_long_replies_use_a_budget_and_do_not_pass_it(kind, cap, log):
    async def agent(session):
        await post(http, max_tokens=cap)

    provider = Provider(output=8000, delay=10)
    http = async_client(transport=provider.transport)
    budget = None if kind == "quota" else Budget(usd=2, hard=kind == "hard")
    async with (
        open_quota(usd=2 if kind == "quota" else None) as quota,
        open_session(Limits(breadth=40), budget=budget) as root,
        open_meter(root, quota=quota),
    ):
        for _ in range(40):
            start_subagent(root, agent)
    assert 1.99 <= provider.usd <= 2
    assert provider.peak >= 8
    assert root.statistics().subtree.usd == pytest.approx(provider.usd)
    assert not log.errors()


@once
async def test_no_cap_is_added_to_a_request_that_fits():
    provider = Provider()
    async with open_session(budget=Budget(usd=0.17)):
        await post(async_client(transport=provider.transport))
    assert provider.bodies == [{"model": "gpt-4o", "messages": HELLO}]


@pytest.mark.parametrize(
    ("path", "model", "fields", "lowered"),
    [
        ("/chat/completions", "gpt-4o", {}, lambda body: body["max_completion_tokens"]),
        ("/chat/completions", "gpt-4o", {"max_tokens": 9000}, lambda body: body["max_tokens"]),
        ("/chat/completions", "gpt-4o", {"n": 2}, lambda body: body["max_completion_tokens"] * 2),
        ("/chat/completions", "claude-sonnet-4-5", {}, lambda body: body["max_tokens"]),
        ("/responses", "gpt-4o", {}, lambda body: body["max_output_tokens"]),
        *(
            (
                path,
                "claude-sonnet-4-5",
                {"max_tokens": 9000, "thinking": {"budget_tokens": 8000}},
                lambda body: (
                    body["max_tokens"] * (body["thinking"]["budget_tokens"] < body["max_tokens"])
                ),
            )
            for path in ("/messages", "/chat/completions")
        ),
        (
            "/models/gemini-2.0-flash:generateContent",
            None,
            {},
            lambda body: body["generationConfig"]["maxOutputTokens"],
        ),
    ],
)
@once
async def test_a_request_that_does_not_fit_goes_with_a_cap_that_does(path, model, fields, lowered):
    provider = Provider(output=50_000)
    async with open_session(budget=Budget(tokens=3000)):
        await post(async_client(transport=provider.transport), path, model, **fields)
    assert 2850 < lowered(provider.bodies[0]) < 3000
    assert provider.tokens <= 3000


@once
async def test_the_largest_reply_seen_is_held_for_later_requests_with_no_cap():
    provider, budget = Provider(output=30_000, delay=2), Budget(usd=10)
    http = async_client(transport=provider.transport)
    held = []
    async with open_session(budget=budget) as root:
        for _ in range(2):
            root.start_soon(post, http)
            await trio.sleep(1)
            held.append(budget.held.tokens)
            await trio.sleep(2)
    assert held == [pytest.approx(16_384, abs=80), pytest.approx(30_000, abs=80)]


@once
async def test_an_image_is_held_as_an_image_and_not_as_its_bytes():
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4000).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    budget = Budget(usd=1)
    async with open_session(budget=budget) as root:
        http = async_client(transport=Provider(delay=2).transport)
        root.start_soon(lambda: post(http, messages=[{"content": [part]}], max_tokens=10))
        await trio.sleep(1)
        assert 5000 < budget.held.tokens < 5200


async def ask_gpt(session, provider):
    await gpt_on(provider).chat.completions.create(model="gpt-4o", messages=HELLO)


async def ask_claude(session, provider):
    await claude_on(provider).messages.create(model="gpt-4o", messages=HELLO, max_tokens=1000)


async def ask_in_a_framework(session, provider):
    try:
        (await post(async_client(transport=provider.transport))).raise_for_status()
    except httpx2.HTTPStatusError as error:
        raise ExceptionGroup("the graph failed", [error]) from None


async def ask_in_a_nested_tree(session, provider):
    async with open_session() as inner:
        await ask_gpt(inner, provider)


@pytest.mark.parametrize("ask", [ask_gpt, ask_claude])
@once
async def test_an_sdk_shows_a_refusal_and_does_not_retry_it(ask):
    provider = Provider()
    async with open_session(budget=Budget(usd=0.001)) as root:
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="Budget limit"):
            await ask(root, provider)
    assert (provider.bodies, trio.current_time()) == ([], 0)


@pytest.mark.parametrize("ask", [ask_gpt, ask_claude, ask_in_a_framework, ask_in_a_nested_tree])
@once
async def test_a_refusal_that_ends_a_subagent_reaches_its_parent_typed(ask):
    async with open_session(id="r", budget=Budget(usd=0.001)) as root:
        with pytest.raises(BudgetExhaustedError) as caught:
            await spawn_subagent(root, ask, Provider())
    assert (caught.value.budget_of, caught.value.quota) == ("r", None)


@once
async def test_another_error_after_a_refusal_stays_itself():
    async def agent(session):
        try:
            await ask_gpt(session, Provider())
        except openai.APIStatusError:
            {}["a fault of my own"]

    async with open_session(budget=Budget(usd=0.001)) as root:
        with pytest.raises(KeyError):
            await spawn_subagent(root, agent)


@once
async def test_a_quotas_refusal_names_the_quota():
    async with (
        open_quota(name="lab", usd=0.001) as quota,
        open_session() as root,
        open_meter(root, quota=quota) as meter,
    ):
        with pytest.raises(BudgetExhaustedError) as caught:
            await spawn_subagent(root, ask_gpt, Provider())
    assert (caught.value.quota, meter.quota) == ("lab", quota)


@scheduled(count=2)
async def test_a_model_with_no_price_gets_one_request_under_a_dollar_cap(tmp_path):
    async def agent(session):
        await gpt_on(provider).chat.completions.create(model="qwen3", messages=HELLO)

    provider = Provider(delay=1)
    async with open_session(budget=Budget(usd=50)) as root:
        children = [start_subagent(root, agent) for _ in range(3)]
        errors = []
        for child in children:
            try:
                await child.result()
            except MeterError as error:
                errors.append(str(error))
        assert (len(provider.bodies), len(errors)) == (1, 2)

        lines = errors[0].partition(":\n")[2]
        async with open_meter(root, config_of(tmp_path, lines)):
            await spawn_subagent(root, agent)
    assert root.statistics().subtree.usd > 0


@scheduled(count=2)
async def test_a_model_whose_server_reports_costs_keeps_to_the_budget_with_no_price():
    provider = Provider(output=4000, delay=1, prices={"qwen3": (20, 40)})
    provider.reports_cost = True
    http = async_client(transport=provider.transport)
    async with open_session(budget=Budget(usd=2)) as root:
        for _ in range(20):
            root.start_soon(lambda: post(http, model="qwen3", max_tokens=4000))
    assert 1.9 < provider.usd <= 2
    assert provider.peak > 5


@scheduled(count=2)
async def test_an_open_stream_holds_nobody_up():
    async def agent(session):
        await post(async_client(transport=provider.transport))

    provider = Provider(delay=4)
    async with (
        open_quota({"openai": Rate(concurrent=1)}) as quota,
        open_session() as root,
        open_meter(root, quota=quota),
    ):
        gpt = gpt_on(provider)
        stream = await gpt.chat.completions.create(model="gpt-4o", messages=HELLO, stream=True)
        await spawn_subagent(root, agent)
        assert len([chunk async for chunk in stream]) == 5
    assert (provider.peak, trio.current_time()) == (1, 8)


requests = st.fixed_dictionaries(
    {
        "path": st.sampled_from(["/chat/completions", "/responses", "/messages"]),
        "model": st.sampled_from(["gpt-4o", "claude-sonnet-4-5"]),
        "stream": st.booleans(),
        "cap": st.none() | st.integers(1, 30_000),
        "input": st.integers(0, 20_000),
        "output": st.integers(1, 16_384),
        "fails": st.sampled_from([None, None, None, 429, 500]),
        "patience": st.sampled_from([0, 1, 5, 100]),
    }
)
agents = st.recursive(
    st.fixed_dictionaries({"requests": st.lists(requests, min_size=1, max_size=3)}),
    lambda children: st.fixed_dictionaries(
        {
            "requests": st.lists(requests, max_size=2),
            "children": st.lists(children, max_size=4),
            "usd": st.none() | st.floats(0, 0.5),
            "timeout": st.sampled_from([None, 3, 9]),
            "nested": st.booleans(),
        }
    ),
    max_leaves=10,
)


@given(st.lists(agents, max_size=3), st.floats(0, 1), st.sampled_from(["soft", "hard", "quota"]))
def test_no_tree_is_billed_more_than_its_budget_or_leaves_a_hold(plans, usd, kind):
    def failure(body):
        return body["fails"] and httpx2.Response(body["fails"])

    provider = Provider(output=lambda body: body["output"], delay=4, failure=failure)
    http = async_client(transport=provider.transport)
    budgets = [] if kind == "quota" else [Budget(usd=usd, hard=kind == "hard")]

    async def ask(request):
        cap = "max_output_tokens" if request["path"] == "/responses" else "max_tokens"
        fields = request | {cap: request["cap"], "input": "x" * request["input"]}
        with trio.move_on_after(request["patience"]):
            await post(http, **fields)

    async def agent(session, plan):
        for request in plan["requests"]:
            session.start_soon(ask, request)
        if plan.get("nested"):
            async with open_session() as inner:
                start_all(inner, plan["children"])
        else:
            start_all(session, plan.get("children", ()))

    def start_all(session, plans):
        for plan in plans:
            budget = None if plan.get("usd") is None else Budget(usd=plan["usd"])
            budgets.extend(filter(None, [budget]))
            with suppress(BudgetExhaustedError):
                start_subagent(session, agent, plan, budget=budget, timeout=plan.get("timeout"))

    async def main():
        async with (
            open_quota(usd=usd if kind == "quota" else None) as quota,
            open_session(Limits(depth=10), budget=next(iter(budgets), None)) as root,
            open_meter(root, quota=quota),
        ):
            start_all(root, plans)
        assert_no_leaks(root)
        assert (quota.statistics().held, quota.statistics().in_use) == (0, 0)
        return root.statistics().subtree.usd

    charged = run_seeded(main, seed=1)
    assert provider.usd <= charged + 1e-9 <= usd + 2e-9
    assert all(budget.spent.usd <= budget.usd + 1e-9 for budget in budgets)
    assert all(budget.held == Usage() for budget in budgets)
    assert provider.in_flight == 0


@scheduled(count=1)
async def test_a_cap_that_we_add_is_lowered_until_the_model_allows_it():
    refusal = httpx2.Response(400, json={"error": {"message": "max_tokens is too large"}})
    provider = Provider(
        failure=lambda body: refusal if body["max_completion_tokens"] > 4096 else None
    )
    http = async_client(transport=provider.transport)
    async with open_session(budget=Budget(usd=0.1)):
        assert (await post(http)).status_code == 200
        assert (await post(http, max_completion_tokens=20_000)).status_code == 400
    assert len(provider.bodies) == 4


@scheduled(count=1)
async def test_leaving_early_does_not_keep_a_model_with_no_price_free():
    provider = Provider(delay=10)
    http = async_client(transport=provider.transport)
    async with open_session(budget=Budget(usd=5)):
        for _ in range(9):
            with trio.move_on_after(1):
                await post(http, model="unheard-of")
    assert len(provider.bodies) == 2


def answering(*usages):
    replies = itertools.chain(usages, itertools.repeat(usages[-1]))

    def answer(body):
        whole = {"choices": [{"finish_reason": "stop"}], "usage": next(replies)}
        return httpx2.Response(200, json=whole)

    return async_client(transport=Provider(failure=answer).transport)


COSTING = {"prompt_tokens": 10, "completion_tokens": 5, "cost": 0}


@pytest.mark.parametrize(("second", "status"), [(COSTING, 200), (None, 402)])
@once
async def test_a_reply_with_no_usage_leaves_a_model_with_no_price_one_more_request(second, status):
    http = answering(None, second)
    async with open_session(budget=Budget(usd=5)):
        assert [(await post(http, model="m")).status_code for _ in range(3)] == [200, 200, status]


@once
async def test_a_flat_fee_on_a_small_request_is_not_taken_for_a_markup():
    http = answering(COSTING | {"cost": 0.02})
    async with open_session(budget=Budget(usd=1)):
        await post(http)
        assert (await post(http, user="word " * 20_000)).status_code == 200


@scheduled(count=1)
async def test_a_deployment_with_the_name_of_a_free_call_is_charged():
    provider = Provider()
    async with open_session() as root:
        http = async_client(transport=provider.transport)
        await post(http, "/deployments/conversations/chat/completions")
    assert root.statistics().own.usd == pytest.approx(provider.usd)


@pytest.mark.parametrize(
    ("fields", "replies"),
    [
        ({"prompt": ["a", "b", "c"], "n": 2}, 6),
        ({"prompt": [[1, 2], [3]], "best_of": 4}, 8),
        ({"prompt": [1, 2, 3]}, 1),
    ],
)
@scheduled(count=1)
async def test_a_batch_of_completions_holds_each_of_its_replies(fields, replies):
    def answer(request):
        held.append(budget.held.tokens)
        return httpx2.Response(500)

    held, budget = [], Budget(tokens=100_000)
    async with open_session(budget=budget):
        http = async_client(transport=httpx2.MockTransport(answer))
        await post(http, "/v1/completions", max_tokens=1000, **fields)
    assert [tokens // 1000 for tokens in held] == [replies]
