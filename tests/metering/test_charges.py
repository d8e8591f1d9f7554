"""What is charged is what the provider bills."""

import json

import anthropic
import httpx2
import openai
import pytest
import trio
from pydantic import TypeAdapter

from nursery_guard import Budget, Usage, events, open_session, spawn_subagent
from nursery_guard.meter import async_client, open_meter
from tests.helpers import of_kind, scheduled
from tests.metering import provider as formats
from tests.metering.helpers import HELLO, URL, claude_on, config_of, gpt_on, post
from tests.metering.provider import Provider

once = scheduled(count=1)


async def chat(provider, stream):
    return await gpt_on(provider).chat.completions.create(
        model="gpt-4o", messages=HELLO, stream=stream
    )


async def responses(provider, stream):
    return await gpt_on(provider).responses.create(model="gpt-4o", input="Hello", stream=stream)


async def messages(provider, stream):
    return await claude_on(provider).messages.create(
        model="claude-sonnet-4-5", messages=HELLO, max_tokens=1000, stream=stream
    )


async def gemini(provider, stream):
    verb = "streamGenerateContent?alt=sse" if stream else "generateContent"
    http = async_client(transport=provider.transport)
    await http.post(f"{URL}/v1beta/models/gemini-2.0-flash:{verb}", json={"contents": HELLO})


async def embeddings(provider, stream):
    await gpt_on(provider).embeddings.create(model="text-embedding-3-small", input="Hello")


@pytest.mark.filterwarnings("ignore:The model .* is deprecated")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [chat, responses, messages, gemini, embeddings])
@once
async def test_each_api_is_charged_what_was_billed(ask, stream):
    async def agent(session):
        reply = await ask(provider, stream)
        if stream and reply is not None:
            assert [event async for event in reply]
        return session.statistics().own

    provider, seen = Provider(), []
    async with open_session(id="r", observers=[seen.append]) as root:
        charged = await spawn_subagent(root, agent)
    assert provider.usd > 0
    assert charged == Usage(pytest.approx(provider.usd), provider.tokens)
    (event,) = of_kind(seen, events.Requested)
    assert (event.session_id, event.status, event.error) == ("r.1", 200, None)
    assert event.usd == pytest.approx(provider.usd)


@pytest.mark.parametrize(
    ("api", "whole_type", "event_type"),
    [
        (formats.chat, openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        (
            formats.responses,
            openai.types.responses.Response,
            openai.types.responses.ResponseStreamEvent,
        ),
        (formats.messages, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (formats.embeddings, openai.types.CreateEmbeddingResponse, None),
    ],
)
def test_the_providers_formats_are_those_of_the_sdks_own_types(api, whole_type, event_type):
    body = {"stream_options": {"include_usage": True}}
    whole, before, delta, after = api(body, "gpt-4o", 7, 3, False)
    assert 7 in whole_type.model_validate(whole).usage.model_dump().values()
    if event_type is not None:
        adapter = TypeAdapter(event_type)
        for event in [*before, delta("word"), *after]:
            assert event == "[DONE]" or adapter.validate_python(event)


@pytest.mark.parametrize("asks", [False, True])
@once
async def test_only_a_caller_that_asked_for_usage_sees_its_chunk(asks):
    options = {"stream_options": {"include_usage": True}} if asks else {}
    async with open_session():
        stream = await gpt_on(Provider()).chat.completions.create(
            model="gpt-4o", messages=HELLO, stream=True, **options
        )
        chunks = [chunk async for chunk in stream]
    assert [chunk.usage is not None for chunk in chunks] == [False] * 5 + [True] * asks


@once
async def test_a_server_that_refuses_stream_options_is_asked_without_them():
    def failure(body):
        if "stream_options" in body:
            return httpx2.Response(400, json={"error": "unknown field stream_options"})
        return None

    provider = Provider(failure=failure)
    async with open_session() as root:
        reply = await post(async_client(transport=provider.transport), stream=True)
    assert reply.text.endswith("data: [DONE]\n\n")
    assert root.statistics().own.usd == pytest.approx(provider.usd, rel=0.05)


@once
async def test_a_stream_stays_a_stream_and_is_a_heartbeat():
    async def agent(session):
        return [trio.current_time() async for _ in await chat(Provider(delay=8), stream=True)]

    async with open_session(stale_after=3) as root:
        assert await spawn_subagent(root, agent) == [2, 4, 6, 8, 8]


def replying(usage, headers=(), model="gpt-4o"):
    choices = [{"message": {"content": "word" * 50}, "finish_reason": "stop"}]
    whole = {"model": model, "choices": choices, "usage": usage}
    return async_client(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=whole, headers=headers))
    )


USED = {"prompt_tokens": 1_000_000, "completion_tokens": 0}


@pytest.mark.parametrize(
    ("usage", "headers", "usd"),
    [
        (USED, {}, 7),
        (USED | {"prompt_tokens_details": {"cached_tokens": 500_000}}, {}, 4),
        (USED | {"prompt_cache_hit_tokens": 500_000}, {}, 4),
        (USED | {"prompt_tokens_details": {"cache_write_tokens": 500_000}}, {}, 8),
        (USED | {"cost": 0.5}, {}, 0.5),
        (USED | {"cost": 0}, {}, 0),
        (USED | {"cost": {"total_cost": 0.5}}, {}, 0.5),
        (USED | {"estimated_cost": 0.5}, {}, 0.5),
        (USED | {"cost_in_usd_ticks": 5 * 10**9}, {}, 0.5),
        (
            USED | {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            {},
            3,
        ),
        (USED, {"x-litellm-response-cost": "0.5"}, 0.5),
        (USED, {"x-litellm-response-cost": "0"}, 7),
        (USED | {"cost": -1}, {"x-litellm-response-cost": "nan"}, 7),
        (USED | {"cost": 1e300}, {}, 7),
    ],
)
@once
async def test_the_servers_cost_beats_the_configs_price(tmp_path, usage, headers, usd):
    text = '[prices."openai/gpt-4o"]\ninput = 7\noutput = 0\ncached_input = 1\ncache_write = 9\n'
    async with open_session() as root, open_meter(root, config_of(tmp_path, text)):
        await post(replying(usage, headers))
    assert root.statistics().own.usd == pytest.approx(usd)


@pytest.mark.parametrize(
    "usage", [None, {}, "many", {"prompt_tokens": 10**12}, {"prompt_tokens": -1}]
)
@once
async def test_a_reply_with_no_usable_usage_is_estimated(usage):
    async with open_session() as root:
        await post(replying(usage))
    assert 65 < root.statistics().own.tokens < 75


@once
async def test_a_deployment_is_priced_as_the_model_that_answered():
    async with open_session(budget=Budget(usd=100)) as root:
        for _ in range(2):
            await post(replying(USED, model="gpt-4o-2024-08-06"), model="production")
    assert root.statistics().own.usd == pytest.approx(5)


@once
async def test_searches_and_service_tiers_are_charged():
    usage = {"input_tokens": 1_000_000, "output_tokens": 0}
    whole = {"status": "completed", "usage": usage, "output": [{"type": "web_search_call"}] * 3}
    for tier, usd in [("default", 2.5 + 0.03), ("priority", 4.25 + 0.03)]:
        reply = httpx2.Response(200, json=whole | {"service_tier": tier})
        http = async_client(transport=httpx2.MockTransport(lambda _, reply=reply: reply))
        async with open_session() as root:
            await post(http, "/v1/responses")
        assert root.statistics().own.usd == pytest.approx(usd)


@once
async def test_an_unknown_cost_is_marked_as_unknown():
    seen = []
    async with open_session(observers=[seen.append]):
        http = async_client(transport=Provider().transport)
        await post(http, model="qwen3")
        await post(http)
    assert [(each.model, each.unpriced) for each in of_kind(seen, events.Requested)] == [
        ("qwen3", True),
        ("openai/gpt-4o", False),
    ]


@pytest.mark.parametrize("stream", [False, True])
@once
async def test_an_abandoned_request_costs_at_least_what_was_billed(stream):
    provider = Provider(output=1000, delay=8)
    async with open_session() as root:
        with trio.move_on_after(5):
            http = async_client(transport=provider.transport)
            await post(http, stream=stream, max_tokens=1000, user="word " * 20_000)
        assert provider.in_flight == 0
    assert provider.usd <= root.statistics().own.usd <= provider.usd * 1.34


@once
async def test_a_failure_and_a_request_that_never_left_are_free():
    def unreachable(request):
        raise httpx2.ConnectError("no route")

    class Unreachable(httpx2.AsyncBaseTransport):
        async def handle_async_request(self, request):
            unreachable(request)

    down = Provider(
        failure=lambda body: httpx2.Response(500, json={"error": "key sk-made-up-0000"})
    )
    seen = []
    async with open_session(observers=[seen.append]) as root:
        headers = {"Authorization": "Bearer sk-made-up-0000"}
        reply = await post(async_client(transport=down.transport, headers=headers))
        with pytest.raises(httpx2.ConnectError, match="no route"):
            await post(async_client(transport=Unreachable()))
    assert (reply.status_code, reply.json()) == (500, {"error": "key sk-made-up-0000"})
    assert root.statistics().own == Usage()
    assert [event.status for event in of_kind(seen, events.Requested)] == [500, None]
    assert "sk-made-up-0000" not in repr(seen)


@once
async def test_free_calls_pass_through_and_unknown_ones_are_refused_under_a_dollar_cap():
    def echo(request):
        return httpx2.Response(200, json=[request.url.path, request.content.decode()])

    http = async_client(transport=httpx2.MockTransport(echo), base_url=URL)
    async with open_session(budget=Budget(usd=1)):
        assert (await http.get("/v1/models")).json() == ["/v1/models", ""]
        counted = await http.post("/v1/messages/count_tokens", content="{}")
        assert counted.json() == ["/v1/messages/count_tokens", "{}"]
        for path, content in [
            ("/v1/images/generations", '{"model": "gpt-image-1"}'),
            ("/v1/responses", '{"model": "gpt-4o", "background": true}'),
            ("/v1/messages", "[" * 100_000),
        ]:
            refused = await http.post(path, content=content)
            assert refused.status_code == 402
            assert path in refused.json()["error"]["message"]
    seen = []
    async with open_session(budget=Budget(tokens=10), observers=[seen.append]):
        assert (await http.post("/v1/images/generations", content="{}")).is_success
    assert [event.unpriced for event in of_kind(seen, events.Requested)] == [True]


@once
async def test_a_request_goes_out_byte_for_byte_unless_the_meter_must_change_it():
    sent = []

    def record(request):
        sent.append(request.content)
        return httpx2.Response(200, json={})

    content = json.dumps({"model": "gpt-4o", "messages": HELLO}, indent=3).encode()
    async with open_session(budget=Budget(usd=5)):
        http = async_client(transport=httpx2.MockTransport(record))
        await http.post(f"{URL}/v1/chat/completions", content=content)
    assert sent == [content]
