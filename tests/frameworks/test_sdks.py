"""The official SDKs on asyncio, with nothing changed but their HTTP client."""

import asyncio

import pytest

from nursery_guard import Budget, BudgetExhaustedError, aio
from nursery_guard.meter import async_client
from tests.frameworks.recipes import PAGE, run_code
from tests.helpers import doc_examples
from tests.metering.helpers import HELLO
from tests.metering.provider import generate_content

pytestmark = pytest.mark.integration


async def ask_openai(portal, stream):
    from openai import AsyncOpenAI

    gpt = AsyncOpenAI(http_client=async_client())
    return await gpt.chat.completions.create(model="gpt-4o", messages=HELLO, stream=stream)


async def ask_anthropic(portal, stream):
    from anthropic import AsyncAnthropic

    claude = AsyncAnthropic(http_client=async_client())
    asked = {"model": "claude-sonnet-4-5", "max_tokens": 1000, "messages": HELLO}
    return await claude.messages.create(**asked, stream=stream)


async def ask_gemini(portal, stream):
    from google import genai

    client = genai.Client(http_options={"httpx_async_client": async_client()})
    ask = (
        client.aio.models.generate_content_stream if stream else client.aio.models.generate_content
    )
    return await ask(model="gemini-2.0-flash", contents="Hello")


@pytest.mark.filterwarnings("ignore:The model .* is deprecated")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [ask_openai, ask_anthropic, ask_gemini])
def test_it_is_charged_what_was_billed_until_a_typed_refusal(ask, stream, biller):
    budget = Budget(tokens=1000)

    async def agent(portal):
        reply = await ask(portal, stream)
        if stream:
            assert len([piece async for piece in reply]) > 4

    async def main():
        async with aio.open_session(budget=budget) as root:
            while True:
                await root.spawn(agent)

    with pytest.raises(BudgetExhaustedError, match="of 1,000 tokens"):
        asyncio.run(main())
    assert budget.spent.usd == pytest.approx(biller.usd, rel=0.001)
    assert 600 < budget.spent.tokens == biller.tokens <= 1000


def test_the_first_program_of_the_page_prints_two_answers(biller, tmp_path, capsys):
    run_code(doc_examples(PAGE)[0]["code"], tmp_path)
    assert capsys.readouterr().out == f"{['word' * 100] * 2}\n"


def test_the_mocks_gemini_replies_fit_googles_own_types():
    from google.genai import types

    whole, _, delta, [last] = generate_content({}, "gemini-2.0-flash", 7, 3, is_cut=True)
    # These types forbid any field that they do not know.
    assert types.GenerateContentResponse.model_validate(delta("word")).text == "word"
    for reply in map(types.GenerateContentResponse.model_validate, (whole, last)):
        usage = reply.usage_metadata
        assert (usage.prompt_token_count, usage.candidates_token_count) == (7, 3)
        assert reply.candidates[0].finish_reason is types.FinishReason.MAX_TOKENS


def test_geminis_thinking_cache_and_tool_prompts_are_charged_as_its_types_name_them(biller):
    import httpx2
    from google.genai import types

    usage = types.GenerateContentResponseUsageMetadata(
        prompt_token_count=1000,
        cached_content_token_count=600,
        tool_use_prompt_token_count=50,
        candidates_token_count=20,
        thoughts_token_count=300,
        total_token_count=1370,
    )
    whole, *_ = generate_content({}, "gemini-2.0-flash", 0, 20, is_cut=False)
    whole["usageMetadata"] = usage.model_dump(by_alias=True, exclude_none=True)
    biller.failure, budget = lambda body: httpx2.Response(200, json=whole), Budget(usd=1)

    async def main():
        async with aio.open_session(budget=budget) as root:
            await root.spawn(ask_gemini, False)

    asyncio.run(main())
    assert budget.spent.tokens == usage.total_token_count
    assert budget.spent.usd == pytest.approx((450 * 0.1 + 600 * 0.025 + 320 * 0.4) / 1e6)
