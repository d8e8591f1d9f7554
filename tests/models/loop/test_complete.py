"""What an experiment needs: settings, a typed answer and a transcript."""

import dataclasses
import json
import sys
import typing

import pydantic
import pytest
import trio

from nursery_guard import Budget, Usage, open_session
from nursery_guard.config import Config, ModelConfig
from nursery_guard.loop import ModelLoop, OutputError
from nursery_guard.testing import Call, HttpError, ScriptedModel
from nursery_guard.tools import Toolset
from tests.models.loop import task, tree


@dataclasses.dataclass
class Verdict:
    safe: bool


class VerdictDict(typing.TypedDict):
    safe: bool


class VerdictModel(pydantic.BaseModel):
    safe: bool


async def complete(model, *, budget=None, **options):
    async with tree(model, budget=budget) as (root, loop):
        return await loop.complete(root, "Lead", **options)


async def test_a_completion_has_the_transcript_and_its_own_cost():
    model = ScriptedModel({"Lead": [task("Job"), "ok"], "Job": ["done"]})
    done = await complete(model)
    assert (done.value, done.text, done.stop, done.usage) == ("ok", "ok", "done", Usage(0, 30))
    assert done.messages == [*model.requests[-1].messages, {"role": "assistant", "content": "ok"}]
    assert json.loads(json.dumps(done.messages)) == done.messages


async def test_params_come_from_the_model_called_then_the_loop_then_the_call():
    models = {
        "acme/big": ModelConfig(params={"a": "big", "b": "big", "c": "big"}),
        "acme/small": ModelConfig(params={"d": {"nested": [None]}}),
    }
    model = ScriptedModel([HttpError(401), "ok", "ok"])
    options = {"params": {"b": "loop", "c": "loop"}, "fallback_models": ["acme/small"]}
    async with tree(model, config=Config(models=models), loop=options) as (root, loop):
        await loop.complete(root, "One", params={"c": "call"})
        await loop.run(root, "Two")
    assert [[request.body.get(key) for key in "abcd"] for request in model.requests] == [
        ["big", "loop", "call", None],
        [None, "loop", "call", {"nested": [None]}],
        [None, "loop", "loop", {"nested": [None]}],
    ]


async def test_settings_that_a_server_would_refuse_in_that_request_are_left_out():
    model, params = ScriptedModel(["ok"]), {"tool_choice": "auto", "stream_options": None}
    async with open_session() as root:
        await ModelLoop(Toolset(root, only=[]), "m", transport=model, params=params).run(root, "Go")
    assert set(model.requests[0].body) == {"model", "messages", "stream"}


@pytest.mark.parametrize("output", [Verdict, VerdictDict, VerdictModel])
@pytest.mark.parametrize(
    "text",
    [
        '{"safe": true}',
        'So:\n```json\n{"safe": true}\n```',
        '```JSON\n{"safe": true}\n```',
        '```{"safe": true}```',
    ],
)
async def test_an_answer_takes_the_output_type(output, text):
    model = ScriptedModel([Call("nap"), text])
    done = await complete(model, output=output)
    assert (done.value, done.text) == (output(safe=True), text)
    assert '"safe"' in model.requests[0].messages[0]["content"]


async def test_an_invalid_answer_goes_back_with_its_fault():
    model = ScriptedModel(["Yes.", '{"safe": "perhaps"}', '{"safe": false}'])
    assert (await complete(model, output=Verdict)).value == Verdict(False)
    assert "Invalid JSON" in model.requests[1].last
    assert "safe: Input should be a valid boolean" in model.requests[2].last


async def test_repairs_are_bounded():
    model = ScriptedModel(lambda request: "{}")
    with pytest.raises(OutputError, match="safe: Field required") as caught:
        await complete(model, output=Verdict)
    assert (len(model.requests), caught.value.partial) == (3, "{}\n\n{}\n\n{}")


async def test_an_answer_that_a_budget_cut_short_must_be_valid_too():
    model = ScriptedModel(['{"safe": true}', "Unsure."])
    done = await complete(model, output=Verdict, budget=Budget(tokens=3000))
    assert (done.value, done.stop) == (Verdict(True), "budget")
    with pytest.raises(OutputError, match="budget is used up"):
        await complete(model, output=Verdict, budget=Budget(tokens=3000))


async def test_an_output_type_needs_pydantic_and_not_the_http_client(monkeypatch):
    model = ScriptedModel(['{"safe": true}'])
    monkeypatch.setitem(sys.modules, "httpx2", None)
    assert (await complete(model, output=Verdict)).value.safe
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(ImportError, match="pydantic"):
        await complete(model, output=Verdict)
    assert len(model.requests) == 1


async def test_a_prompt_from_another_thread_is_refused_and_is_not_kept():
    model = ScriptedModel(["First.", "Second."])
    async with tree(model) as (root, loop):
        await loop.run(root, "One")
        with pytest.raises(RuntimeError, match="thread"):
            await trio.to_thread.run_sync(trio.run, loop.run, root, "Stray")
        await loop.run(root, "Two")
    assert model.requests[-1].last == "Two"
