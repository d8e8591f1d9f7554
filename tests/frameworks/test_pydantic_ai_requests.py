"""`as_agent`: the gate, retries, charges and signs of life."""

import asyncio
from contextlib import nullcontext

import httpx2
import pydantic_ai as ai
import pytest
import trio
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai.capabilities import ModelFallback, ProcessEventStream
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from nursery_guard import Budget, Capacity, State, Usage, events, start_subagent
from nursery_guard.config import Config, Price
from nursery_guard.journal import JournalError
from nursery_guard.loop import LoopBudgetError
from nursery_guard.meter import MeterError, async_client, open_meter
from nursery_guard.quota import Rate, open_quota
from tests.frameworks.scripts import MODEL, Script, open_tree, task
from tests.metering.provider import Provider
from tests.places.bridge.helpers import Hang

PRICED = Config(prices={MODEL: Price(input=1000, output=10_000)})
"""Each scripted reply costs $0.20."""


def http_error(category, status, **more):
    return ai.ModelHTTPError.for_category(category, status_code=status, model_name="m", **more)


class Overlap:
    """A step that measures how many requests are in flight at once."""

    now = most = 0

    async def __call__(self):
        self.now += 1
        self.most = max(self.most, self.now)
        await asyncio.sleep(0.02)
        self.now -= 1
        return "Done."


async def test_each_request_is_charged_and_reported_at_the_configs_price():
    async with open_tree(config=PRICED) as tree:
        await tree.add(Script(top=["Hello."]))(tree.root, "top")
    [charge], [request] = tree.events(events.Charged), tree.events(events.Requested)
    assert (charge.usd, charge.tokens, charge.model) == (pytest.approx(0.2), 110, MODEL)
    assert (request.model, request.provider, request.status) == (MODEL, "function", 200)
    assert (request.input_tokens, request.output_tokens, request.usd) == (100, 10, charge.usd)


@pytest.mark.parametrize("config", [Config(), PRICED])
async def test_a_cost_that_a_gateway_reports_beats_any_price(config):
    async def reply(messages, info):
        usage = ai.RequestUsage(input_tokens=100, output_tokens=10, cost=0.5)
        return ai.ModelResponse([ai.TextPart("Hello.")], usage=usage)

    async with open_tree(config=config) as tree:
        await tree.add(FunctionModel(reply, model_name="scripted"))(tree.root, "top")
    assert tree.root.statistics().subtree.usd == pytest.approx(0.5)


async def test_a_dollar_budget_refuses_a_model_with_no_price_and_the_work_is_kept():
    script = Script(top=[["Half.", ai.ToolCallPart("delegation_list")]])
    async with open_tree(budget=Budget(usd=5)) as tree:
        with pytest.raises(MeterError, match=f"{MODEL} has no known price") as caught:
            await tree.add(script)(tree.root, "top")
    assert (len(script.requests["top"]), caught.value.partial) == (1, "Half.")


async def test_cache_writes_and_searches_are_priced():
    async def reply(messages, info):
        counts = {"input_tokens": 100_000, "cache_write_tokens": 100_000, "web_searches": 2}
        return ai.ModelResponse([ai.TextPart("Hello.")], usage=ai.RequestUsage(**counts))

    async with open_tree() as tree:
        await tree.add(FunctionModel(reply, model_name="claude-sonnet-4-5"))(tree.root, "top")
    assert tree.root.statistics().subtree.usd == pytest.approx(0.375 + 0.02)


@pytest.mark.parametrize("is_bound", [False, True])
async def test_a_model_on_a_metered_client_is_gated_retried_and_charged_once(is_bound):
    refusals = [httpx2.Response(429, headers={"retry-after": "0.01"})]
    provider = Provider(failure=lambda body: refusals.pop() if refusals else None)
    async with open_tree(budget=Budget(usd=0.1), capacity=Capacity(default=1)) as tree:
        http = async_client(tree.root if is_bound else None, transport=provider.transport)
        client = AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)
        model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
        assert await tree.add(model)(tree.root, "top") == "word" * 100
    assert [each.status for each in tree.events(events.Requested)] == [429, 200]
    assert tree.root.statistics().subtree.usd == pytest.approx(provider.usd)
    assert provider.bodies[-1]["max_completion_tokens"] < 10_000


@pytest.mark.filterwarnings("ignore:Model .* is deprecated")  # newer ones take no budget
@pytest.mark.parametrize(
    "settings",
    [{"anthropic_thinking": {"type": "enabled", "budget_tokens": 10_000}}, {"thinking": "high"}],
)
@pytest.mark.parametrize(("usd", "is_sent"), [(0.08, True), (0.015, False)])
async def test_a_lowered_cap_leaves_room_for_thinking_or_the_budget_refuses(settings, usd, is_sent):
    provider = Provider()
    async with open_tree(budget=Budget(usd=usd, hard=True)) as tree:
        http = async_client(transport=provider.transport)
        client = AsyncAnthropic(base_url="http://127.0.0.1", api_key="none", http_client=http)
        claude = AnthropicModel(
            "claude-sonnet-4-5",
            provider=AnthropicProvider(anthropic_client=client),
            settings=settings,
        )
        with nullcontext() if is_sent else pytest.raises(LoopBudgetError):
            await tree.add(claude)(tree.root, "top")
    assert len(provider.bodies) == is_sent
    for body in provider.bodies:
        assert 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"] < 10_000


async def test_without_a_quota_trees_share_the_pool_of_their_capacity():
    overlap, capacity = Overlap(), Capacity(models={MODEL: 1})

    async def one_tree():
        async with open_tree(capacity=capacity) as tree:
            await tree.add(Script(top=[overlap]))(tree.root, "top")

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(one_tree)
    assert overlap.most == 1


async def test_a_quotas_rate_binds_the_requests_and_is_not_held_over_tools():
    overlap = Overlap()
    script = Script(top=[[task("bottom")] * 3, "Done."], bottom=[overlap])
    async with open_quota({"function": Rate(concurrent=1)}) as quota, open_tree() as tree:
        await tree.add(script, quota=quota)(tree.root, "top")
    assert (overlap.most, len(script.requests["bottom"])) == (1, 3)


async def test_a_quotas_cap_allows_no_last_turn():
    script = Script(top=[ai.ToolCallPart("delegation_list")])
    async with (
        open_quota(usd=4) as quota,
        open_tree(config=PRICED, budget=Budget(usd=1000)) as tree,
    ):
        with pytest.raises(LoopBudgetError) as caught:
            await tree.add(script, quota=quota)(tree.root, "top")
    assert caught.value.quota == "default"
    assert {info.model_settings.get("tool_choice") for info in script.infos["top"]} == {None}


async def test_a_429_pauses_the_provider_and_is_asked_again_free_of_charge(monkeypatch):
    script = Script(top=[http_error(ai.ModelRateLimitError, 429, retry_after=0.05), "Hello."])
    pauses, capacity = [], Capacity()
    monkeypatch.setattr(capacity, "pause", lambda *pause: pauses.append(pause))
    async with open_tree(capacity=capacity) as tree:
        assert await tree.add(script, max_turns=1)(tree.root, "top") == "Hello."
    refused, answered = tree.events(events.Requested)
    assert (refused.attempt, refused.status, answered.attempt) == (1, 429, 2)
    assert pauses == [("function", pytest.approx(0.05, abs=0.001))]
    assert tree.root.statistics().subtree.tokens == 110
    assert script.infos["top"][0].model_settings["max_retries"] == 0


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (http_error(ai.ModelServerError, 500, retry_after=0), 5),
        (http_error(ai.ModelQuotaExceededError, 429), 1),
        (http_error(ai.ModelAuthenticationError, 401), 1),
        (ai.ModelAPIError("m", "odd"), 1),
        (ZeroDivisionError(), 1),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_only_what_may_pass_is_retried_and_the_error_comes_out_as_it_is(error, attempts):
    async with open_tree() as tree:
        with pytest.raises(type(error)) as caught:
            await tree.add(Script(top=[error]))(tree.root, "top")
    assert caught.value is error
    assert [bool(each.error) for each in tree.events(events.Requested)] == [True] * attempts


async def test_the_agents_own_fallback_is_gated_under_its_own_name():
    first, second = Script(top=[http_error(ai.ModelQuotaExceededError, 402)]), Script(top=["Hi."])
    backup = FunctionModel(second.model.function, model_name="backup")
    async with open_tree() as tree:
        run = tree.add(ai.Agent(first.model, capabilities=[ModelFallback(backup)]))
        assert await run(tree.root, "top") == "Hi."
    assert [each.model for each in tree.events(events.Requested)] == [MODEL, "function/backup"]


@pytest.mark.parametrize(
    "passing",
    [
        http_error(ai.ModelRateLimitError, 429, retry_after=0.01),
        ai.ModelHTTPError(503, "m", retry_after=0.01),
    ],
)
async def test_a_fallback_model_is_asked_again_if_waiting_may_mend_any_of_its_failures(passing):
    first = Script(top=[http_error(ai.ModelAuthenticationError, 401)])
    second = Script(top=[passing, "Hi."])
    async with open_tree() as tree:
        assert await tree.add(FallbackModel(first.model, second.model))(tree.root, "top") == "Hi."
    assert [each.status for each in tree.events(events.Requested)] == [
        401,
        passing.status_code,
        401,
        200,
    ]


@pytest.mark.parametrize("error", [http_error(ai.ModelAuthenticationError, 401), KeyError("odd")])
async def test_a_fallback_models_lasting_failures_come_out_in_their_group(error):
    models = [Script(top=[error]).model for _ in range(2)]
    async with open_tree() as tree:
        with pytest.raises(ai.FallbackExceptionGroup) as caught:
            await tree.add(FallbackModel(*models, fallback_on=(Exception,)))(tree.root, "top")
    assert caught.value.exceptions == (error, error)
    assert len(tree.events(events.Requested)) == 2


@pytest.mark.parametrize("wrap", [lambda model: model, WrapperModel], ids=["bare", "wrapped"])
async def test_each_member_of_a_fallback_model_pays_its_own_price_for_a_rejected_reply_too(wrap):
    def is_bad(response: ai.ModelResponse):
        return response.text == "Bad."

    backup = FunctionModel(Script(top=["Good."]).model.function, model_name="backup")
    model = wrap(FallbackModel(Script(top=["Bad."]).model, backup, fallback_on=is_bad))
    config = Config(prices={**PRICED.prices, "function/backup": Price(100, 1000)})
    async with open_tree(config=config) as tree:
        assert await tree.add(model)(tree.root, "top") == "Good."
    charges = [(each.model, each.usd) for each in tree.events(events.Charged)]
    assert charges == [(MODEL, 0.2), ("function/backup", 0.02)]


async def test_a_refusal_is_ours_even_if_a_fallback_model_catches_it():
    model = FallbackModel(Script().model, Script().model, fallback_on=(Exception,))
    async with open_tree(budget=Budget(tokens=10)) as tree:
        with pytest.raises(LoopBudgetError):
            await tree.add(model)(tree.root, "top")


async def test_a_fallback_model_is_charged_by_its_members_prices_in_the_config():
    backup = FunctionModel(Script(top=["Unused."]).model.function, model_name="backup")
    async with open_tree(config=PRICED) as tree:
        await tree.add(FallbackModel(Script(top=["Hi."]).model, backup))(tree.root, "top")
    assert tree.root.statistics().subtree.usd == pytest.approx(0.2)


async def test_a_stream_is_a_sign_of_life_and_what_came_before_a_cancel_is_kept_and_paid_for():
    hang = Hang()

    async def stream(messages, info):
        for word in ("The ", "moon ", "pulls"):
            yield word
        await hang.in_asyncio()

    model = FunctionModel(stream_function=stream, model_name="scripted")
    async with open_tree(config=PRICED) as tree:
        child = start_subagent(tree.root, tree.add(model), "Why tides?")
        await hang.started.seen_in_trio()
        assert tree.events(events.Progress)
        child.cancel()
        await child.wait()
    assert (child.state, child.partial, hang.cleaned) == (State.CANCELLED, "The moon pulls", True)
    [request] = tree.events(events.Requested)
    assert (request.error, request.output_tokens) == ("cancelled", 5)
    assert tree.root.statistics().subtree.usd == pytest.approx(request.input_tokens / 1000 + 0.05)


async def test_the_agents_own_event_handler_gets_the_reply():
    heard = []

    async def listen(ctx, stream):
        async for event in stream:
            if isinstance(event, ai.PartEndEvent):
                heard.append(event.part.content)

    agent = ai.Agent(Script(top=["Hello."]).model, capabilities=[ProcessEventStream(listen)])
    async with open_tree() as tree:
        assert await tree.add(agent)(tree.root, "top") == "Hello."
    assert (heard, len(tree.events(events.Requested))) == (["Hello."], 1)


async def test_a_wrapper_that_knows_nothing_of_streams_is_not_bypassed():
    class Cached(WrapperModel):
        async def request(self, *args):
            return ai.ModelResponse([ai.TextPart("From the cache.")])

    async def stream(messages, info):
        yield "From the model."

    async with open_tree() as tree:
        run = tree.add(Cached(FunctionModel(stream_function=stream)))
        assert await run(tree.root, "top") == "From the cache."


async def test_pydantic_ais_own_timeout_closes_the_request():
    hang = Hang()
    agent = ai.Agent(Script(top=[hang.in_asyncio]).model, model_settings={"request_timeout": 0.1})
    async with open_tree() as tree:
        with pytest.raises(ai.exceptions.ModelRequestTimeout):
            await tree.add(agent)(tree.root, "top")
        assert hang.started.is_set() == hang.cleaning.is_set()


@pytest.mark.integration
async def test_a_silent_model_is_asked_twice():
    script = Script(top=[lambda: asyncio.Event().wait()])
    async with open_tree(config=Config(stale_after=0.01)) as tree:
        with pytest.raises(ai.ModelAPIError, match="after 2 attempts: it sent nothing"):
            await tree.add(script)(tree.root, "top")


async def test_an_observer_that_wants_content_is_told_each_part_once():
    def observer(event):
        if isinstance(event, events.Said) and event.role != "system":
            said.append(event.role)

    said, observer.wants_content = [], True
    script = Script(top=[["Half.", ai.ToolCallPart("delegation_list")], "Done."])
    async with open_tree() as tree:
        with tree.root.observe(observer):
            await tree.add(script)(tree.root, "top")
    assert said == ["user", "assistant", "tool_call", "tool_result", "assistant"]


async def test_a_journal_replays_an_agents_tree_with_no_request(tmp_path):
    async def answer(script, prompt, **options):
        async with open_tree() as tree, open_meter(tree.root, journal=tmp_path / "j", **options):
            said = await tree.add(script)(tree.root, prompt)
        return said, tree.root.statistics().subtree

    first = await answer(Script(top=[task("leaf"), "Done."], leaf=["Found."]), "top")
    assert await answer(Script(), "top", offline=True) == first == ("Done.", Usage(0, 330))
    with pytest.raises(JournalError, match="top again"):
        await answer(Script(), "top again", offline=True)
