"""Conversations that outgrow the context window."""

import itertools
import json
import re

import pytest

from nursery_guard import events, open_session
from nursery_guard.config import Config, ModelConfig
from nursery_guard.loop import ContextError, ModelLoop, ProviderError
from nursery_guard.testing import Call, HttpError, Reply, ScriptedModel
from nursery_guard.tools import Tool, Toolset
from tests.helpers import of_kind, scheduled
from tests.models.loop import answer, chunk, in_turn, tree

WINDOW = 4000
KNOWN = Config(models={"acme/big": ModelConfig(context=WINDOW)})
KNOWN_OR_NOT = pytest.mark.parametrize("config", [KNOWN, Config()], ids=["known", "unknown"])


async def page(session, number: int, length: int = 3000):
    """Read a page."""
    return f"page {number} " + "".join(f"{n:09} " for n in range(length // 10))


def is_for_a_summary(request):
    return "Summarise the transcript" in request.last


def small_server(script, summary="The summary."):
    """A strict server with a small window. It counts the requests that it has `refused`."""

    def check_then_answer(request):
        roles = " ".join(message["role"] for message in request.messages)
        assert re.fullmatch(r"system user( assistant( user|( tool)+))*", roles)
        calls = [call["id"] for m in request.messages for call in m.get("tool_calls", ())]
        assert calls == [m["tool_call_id"] for m in request.messages if m["role"] == "tool"]
        size = len(json.dumps([request.messages, request.body.get("tools")]))
        if size > 4 * WINDOW and request.body["model"] == "acme/big":
            model.refused += 1
            return HttpError(400, "prompt is too long")
        return summary if is_for_a_summary(request) else script(request)

    model = ScriptedModel(check_then_answer)
    model.refused = 0
    return model


def then_ok(steps):
    steps = iter(steps)
    return lambda request: next(steps, "ok")


def chatter(turns):
    return (Reply("word" * 500, [Call("nap", {"word": str(n)})]) for n in range(turns))


@KNOWN_OR_NOT
async def test_old_results_are_shortened_and_the_newest_stays_whole(config):
    seen = []
    model = small_server(then_ok(Call("page", {"number": n}) for n in range(7)))
    assert await answer(model, config=config, tools=[page], observers=[seen.append]) == "ok"
    assert model.requests[-1].last == await page(None, 6)
    assert (model.refused == 0) == (config is KNOWN)
    compactions = of_kind(seen, events.Compacted)
    assert {(each.model, each.method) for each in compactions} == {("acme/big", "shortened")}
    assert all(each.tokens_after < each.tokens_before for each in compactions)


@KNOWN_OR_NOT
async def test_a_batch_of_large_results_is_cut_and_each_can_be_read_on(config):
    def script(request):
        if len(request.messages) == 2:
            return [Call("page", {"number": n, "length": 19_000 if n else 50}) for n in range(8)]
        if len(request.messages) > 11:
            return "ok"
        id, offset = re.search(r'id="(.*)", offset=(\d+)', request.last).groups()
        shown.append(request.last[: int(offset)])
        return Call("delegation_read", {"id": id, "offset": int(offset)})

    model, shown = small_server(script), []
    assert await answer(model, config=config, tools=[page]) == "ok"
    assert (await page(None, 7, 19_000)).startswith(shown[0] + model.requests[-1].last[:200])
    assert model.requests[-1].messages[3]["content"] == await page(None, 0, 50)


async def test_a_cut_result_names_no_tool_that_is_not_there():
    model = small_server(then_ok([Call("page", {"number": 1, "length": 19_000})]))
    async with open_session() as root:
        toolset = Toolset(root, config=KNOWN, tools=[Tool(page, access=())], only=["page"])
        await ModelLoop(toolset, "acme/big", transport=model).run(root, "Go")
    assert model.requests[-1].last.endswith("to save room.")


@KNOWN_OR_NOT
@scheduled(count=1)
async def test_old_turns_give_way_to_a_summary_and_the_recap(config):
    start = Call("delegate", {"agent": "worker", "prompt": "Slow"})
    lead, seen = then_ok([start, *chatter(14)]), []
    model = small_server(lambda r: Reply("found", delay=9) if r.prompt == "Slow" else lead(r))
    async with tree(model, config=config, observers=[seen.append]) as (root, loop):
        done = await loop.complete(root, "Lead")
    assert re.fullmatch(
        r"Lead\n.*The summary\..*Running:.*worker.*", done.messages[1]["content"], re.S
    )
    assert "summarised" in {each.method for each in of_kind(seen, events.Compacted)}
    assert done.usage == root.statistics().own
    assert not any("summary" in str(each.partial) for each in of_kind(seen, events.Progress))
    assert not any(request.tools for request in model.requests if is_for_a_summary(request))


@pytest.mark.parametrize("summary", ["", HttpError(400), "long" * 9999])
async def test_a_poor_summary_does_not_end_the_run(summary):
    model = small_server(then_ok(chatter(14)), summary)
    assert await answer(model, config=KNOWN) == "ok"
    assert any(map(is_for_a_summary, model.requests))
    assert not model.refused


@KNOWN_OR_NOT
async def test_one_turn_that_is_longer_than_the_window_is_summarised_whole(config):
    model = small_server(then_ok([Reply("word" * 5000, [Call("nap")])]))
    assert await answer(model, config=config) == "ok"


@KNOWN_OR_NOT
async def test_many_runs_of_one_session_fit_and_keep_the_latest_prompt(config):
    model = small_server(lambda request: "word" * 500)
    async with tree(model, config=config) as (root, loop):
        for number in range(12):
            await loop.run(root, f"Question {number}")
            assert model.requests[-1].last.startswith(f"Question {number}")


@KNOWN_OR_NOT
async def test_a_prompt_that_can_never_fit_is_an_error_and_leaves_no_trace(config):
    model = small_server(then_ok([Call("page", {"number": 1})]))
    async with tree(model, config=config, tools=[page]) as (root, loop):
        before = await loop.complete(root, "One")
        with pytest.raises(ContextError, match="acme/big"):
            await loop.run(root, "x" * 20_000)
        await loop.run(root, "Two")
    assert model.requests[-1].messages == [*before.messages, {"role": "user", "content": "Two"}]


@pytest.mark.parametrize("status", [400, 403])
async def test_a_prompt_that_was_refused_in_unknown_words_poisons_nothing_either(status):
    model = ScriptedModel([HttpError(status, "E1234"), "ok"])
    async with tree(model) as (root, loop):
        with pytest.raises(ProviderError):
            await loop.run(root, "One")
        await loop.run(root, "Two")
    assert model.requests[-1].last == "Two"


async def test_a_prompt_that_is_too_long_for_one_model_goes_to_the_next():
    model = small_server(lambda request: request.body["model"])
    async with tree(model, config=KNOWN, loop={"fallback_models": ["acme/vast"]}) as (root, loop):
        assert await loop.run(root, "x" * 20_000) == "acme/vast"


@pytest.mark.parametrize(
    "refusal",
    [
        {"error": {"code": "context_length_exceeded", "message": "No."}},
        {"error": {"code": 400, "message": "This model's maximum context length is 8192 tokens."}},
        {"error": {"code": 400, "message": "The input token count (9) exceeds the maximum (8)."}},
        {"error": {"code": 400, "message": "This model's maximum prompt length is 8."}},
        {"error": {"code": 500, "message": "Context size has been exceeded."}},
        {"error": {"code": 400, "message": "Failed", "metadata": {"raw": "prompt is too long"}}},
        {"error": {"code": 400, "message": "It is longer than the maximum model length of 8."}},
        {"error": {"code": 400, "message": "Input prompt (9 tokens) is too long"}},
        {"error": {"code": 400, "message": "max_tokens must be at least 1, got -53."}},
        {"error": {"code": 400, "message": "Input tokens exceed the configured limit of 8."}},
        {"error": {"code": 400, "message": "Range of input length should be [1, 8]"}},
        {"error": {"code": 400, "message": "Invalid 'messages[3].content': string too long."}},
        {"error": {"code": 413}},
        {"error": {"code": 429, "message": "Request too large for big"}},
        chunk("model_length"),
        chunk("length") | {"usage": {"prompt_tokens": 3000, "completion_tokens": WINDOW - 3000}},
    ],
)
async def test_an_overflow_is_known_in_each_servers_words(refusal):
    call = {"function": {"name": "page", "arguments": '{"number": 1}'}}
    transport = in_turn([chunk("stop", tool_calls=[call])], [refusal])
    assert await answer(transport, config=KNOWN, tools=[page]) == "ok"
    _, long, short = (len(body["messages"][-1]["content"]) for body in transport.bodies)
    assert short < long / 2


async def test_a_server_that_finds_everything_too_long_is_not_asked_for_ever():
    steps = itertools.chain(chatter(40), itertools.repeat(HttpError(413)))
    model = ScriptedModel(lambda request: next(steps))
    with pytest.raises(ContextError):
        await answer(model)
    assert len(model.requests) <= 40 + 11


async def test_text_that_the_server_finds_dense_is_compacted_sooner():
    def script(request):
        tokens = len(json.dumps([request.messages, request.body["tools"]])) // 2
        assert tokens < 2 * WINDOW
        number = len(request.messages)
        return Reply(
            calls=[Call("page", {"number": number})] * (number < 20), text="ok", usage=(tokens, 5)
        )

    config = Config(models={"acme/big": ModelConfig(context=2 * WINDOW)})
    assert await answer(ScriptedModel(script), config=config, tools=[page]) == "ok"


async def test_a_server_that_cuts_the_prompt_in_silence_gets_one_that_fits_its_window():
    def script(request):
        tokens = len(json.dumps([request.messages, request.body["tools"]])) // 4
        if len(request.messages) == 2:
            return [Call("page", {"number": n, "length": 19_000}) for n in range(8)]
        return Reply("guess" if tokens > 4096 else "ok", usage=(min(tokens, 4096), 5))

    model = ScriptedModel(script)
    assert await answer(model, tools=[page]) == "ok"
    assert len(model.requests) == 3


@pytest.mark.parametrize(
    "cache",
    [{"cache_read_input_tokens": 30_000}, {"prompt_tokens_details": {"cached_tokens": 30_000}}],
)
async def test_a_count_that_leaves_out_the_cache_is_no_cut(cache):
    usage = {"prompt_tokens": 3000, "completion_tokens": 5, **cache}
    async with tree(in_turn([chunk("stop", content="ok") | {"usage": usage}])) as (root, loop):
        assert await loop.run(root, "word " * 30_000) == "ok"
