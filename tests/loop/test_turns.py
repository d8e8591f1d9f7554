import sys

import pytest
import trio

from nursery_guard import (
    Capacity,
    Limits,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.config import Config
from nursery_guard.loop import ModelLoop, _conversation
from nursery_guard.notices import parse_notices
from nursery_guard.testing import Call, Hang, Reply, ScriptedModel
from nursery_guard.tools import Toolset
from tests.helpers import of_kind, scheduled
from tests.loop import answer, task, task_id, tree


def contents(request):
    return [message["content"] for message in request.messages[1:]]


@scheduled
async def test_three_levels_share_one_permit_and_the_last_is_offered_no_task():
    model = ScriptedModel(
        {"Lead": [task("Middle"), "top"], "Middle": [task("Leaf"), "middle"], "Leaf": ["leaf"]}
    )
    config = Config(limits=Limits(depth=3))
    assert await answer(model, config=config, capacity=Capacity(total=1)) == "top"
    lead, middle, leaf, middle_again, lead_again = model.requests
    assert [r.body["model"] for r in (lead, middle)] == ["acme/big", "acme/small"]
    assert "task" in middle.tools
    assert "task" not in leaf.tools
    assert "<task_result>leaf<" in middle_again.last
    assert "<task_result>middle<" in lead_again.last


@scheduled(count=1)
async def test_the_system_prompt_has_the_instructions_and_the_place_in_the_tree():
    model = ScriptedModel(["ok"])
    async with open_session() as root:
        toolset = Toolset(root, only=[])
        await ModelLoop(toolset, "m", transport=model).run(root, "Go", instructions="Be brief.")
    assert model.requests[0].messages == [
        {"role": "system", "content": f"Be brief.\n\n{toolset.instructions(root)}"},
        {"role": "user", "content": "Go"},
    ]
    assert "tools" not in model.requests[0].body


@scheduled
async def test_calls_run_at_once_and_their_results_keep_their_order():
    model = ScriptedModel([[Call("nap", {"seconds": n, "word": str(n)}) for n in (3, 1, 2)], "ok"])
    await answer(model)
    assert trio.current_time() == 3
    asked, *results = model.requests[1].messages[2:]
    assert [result["content"] for result in results] == ["3", "1", "2"]
    assert [r["tool_call_id"] for r in results] == [call["id"] for call in asked["tool_calls"]]


@scheduled(count=1)
async def test_malformed_arguments_are_an_error_for_the_model_and_are_not_sent_back():
    model = ScriptedModel([Call("nap", '{"seconds": '), "ok"])
    await answer(model)
    assert model.requests[1].last.startswith("Error: Bad arguments: they are not valid JSON")
    assert model.requests[1].messages[2]["tool_calls"][0]["function"]["arguments"] == "{}"


@scheduled
async def test_a_notice_is_delivered_between_turns():
    lead = [task("Side", background=True), Call("nap", {"seconds": 5}), "done"]
    model = ScriptedModel({"Lead": lead, "Side": [Reply("found", delay=1)]})
    assert await answer(model) == "done"
    notice, complete = parse_notices(model.requests[-1].last)
    assert (notice.summary, complete.type) == ("found", "all-complete")


@scheduled
async def test_an_early_answer_waits_for_background_work_without_a_permit():
    model = ScriptedModel(
        {
            "Lead": [task("Middle"), "ok"],
            "Middle": [task("Side", background=True), "early", "late"],
            "Side": [Reply("found", delay=60)],
        }
    )
    await answer(model, capacity=Capacity(total=1))
    assert "<task_result>late<" in model.requests[-1].last


@scheduled(count=1)
async def test_a_slow_stream_is_not_stale_and_its_text_is_joined_once_a_second():
    seen, model = [], ScriptedModel([Reply("word " * 80, delay=0.125)])
    async with tree(model, observers=[seen.append], stale_after=0.2) as (root, loop):
        assert await spawn_subagent(root, loop.run, "Go") == "word " * 80
    partials = [beat.partial for beat in of_kind(seen, events.Progress) if beat.partial]
    assert [len(text.split()) for text in partials] == [*range(1, 80, 8), 80]


@scheduled
async def test_a_cancel_keeps_all_that_was_said():
    model = ScriptedModel([Reply("First.", [Call("nap")]), Hang("Half of a")])
    async with tree(model) as (root, loop):
        child = start_subagent(root, loop.run, "Go")
        await trio.sleep(5)
        child.cancel()
    assert child.partial == "First.\n\nHalf of a"


@scheduled(count=2)
async def test_a_resumed_task_continues_its_conversation():
    def script(request):
        if request.prompt == "One":
            return f"after {request.last}"
        if len(request.messages) == 4:
            return task("Two", task_id=task_id(request.last))
        return task("One") if request.last == "Lead" else "ok"

    model = ScriptedModel(script)
    await answer(model)
    assert contents(model.requests[-2]) == ["One", "after One", "Two"]


@scheduled
async def test_after_a_cancel_every_call_has_a_result():
    model = ScriptedModel([[Call("nap", {"seconds": 99}), Call("nap")], "ok"])
    async with tree(model) as (root, loop):
        with trio.move_on_after(5):
            await loop.run(root, "One")
        await loop.run(root, "Two")
    *_, stopped, finished, prompt = contents(model.requests[-1])
    assert "stopped before this call" in stopped
    assert (finished, prompt) == ("rested", "Two")


@scheduled(count=1)
async def test_prompts_that_got_no_reply_or_an_empty_one_join_the_next():
    model = ScriptedModel([Hang("so"), "", "ok"])
    async with tree(model) as (root, loop):
        with trio.move_on_after(5):
            await loop.run(root, "One")
        assert await loop.run(root, "Two") == ""
        await loop.run(root, "Three")
    assert contents(model.requests[-1]) == ["One\n\nTwo\n\nThree"]


@scheduled(count=1)
async def test_the_oldest_conversation_is_forgotten_and_its_model_is_told(monkeypatch):
    monkeypatch.setattr(_conversation, "MOST_KEPT", 2)
    model = ScriptedModel(lambda request: "ok")
    async with tree(model) as (root, loop):
        children = []
        for prompt in "abc":
            children.append(start_subagent(root, loop.run, prompt))
            await children[-1].wait()
        for child in children[1], children[0]:
            await resume_subagent(root, child, loop.run, "again").wait()
    kept, lost = model.requests[-2:]
    assert (contents(kept), contents(lost)) == (["b", "ok", "again"], ["again"])
    assert ["no longer kept" in r.messages[0]["content"] for r in (kept, lost)] == [False, True]


@scheduled(count=1)
async def test_a_session_has_one_run_at_a_time():
    async with tree(ScriptedModel([Reply("ok", delay=5)])) as (root, loop):
        root.start_soon(loop.run, root, "One")
        await trio.sleep(1)
        with pytest.raises(RuntimeError, match="already running for session root"):
            await loop.run(root, "Two")


async def test_ctrl_c_in_a_tool_leaves_unwrapped():
    async def interrupted(session):
        """Stand for Ctrl-C."""
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        await answer(ScriptedModel([Call("interrupted")]), tools=[interrupted])


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"model": None}, ValueError, "model must be given"),
        ({"model": ""}, ValueError, "model must not be empty"),
        ({"url": "localhost:8080"}, ValueError, "base_url must be an http"),
        ({"url": "http://me:secret@localhost"}, ValueError, "no user or password in it$"),
        ({"transport": "text"}, TypeError, "transport must be a function"),
    ],
)
async def test_misuse_names_the_argument(options, kind, words):
    with pytest.raises(kind, match=words):
        await answer(**{"transport": ScriptedModel([]), **options})


async def test_only_a_real_server_needs_the_openai_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    assert await answer(ScriptedModel(["ok"])) == "ok"
    with pytest.raises(ImportError, match=r'pip install "\.\[openai\]"'):
        await answer()
