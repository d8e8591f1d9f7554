import gc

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
from nursery_guard._models.loop.conversation import Conversation
from nursery_guard.config import Config
from nursery_guard.loop import LoopError, ModelLoop
from nursery_guard.notices import Notice, parse_notices
from nursery_guard.testing import Call, Hang, Reply, ScriptedModel
from nursery_guard.tools import Toolset
from tests.helpers import of_kind, scheduled
from tests.models.loop import answer, task, task_id, tree


def conversations_alive():
    gc.collect()
    return sum(type(each) is Conversation for each in gc.get_objects())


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
    *_, stopped, finished, _, prompt = contents(model.requests[-1])
    assert [m["role"] for m in model.requests[-1].messages[-3:]] == ["tool", "assistant", "user"]
    assert "stopped before this call" in stopped
    assert (finished, prompt) == ("rested", "Two")


@scheduled(count=1)
async def test_prompts_that_got_no_reply_or_an_empty_one_join_the_next():
    model = ScriptedModel([Hang("so"), "", " ", "ok"])
    async with tree(model) as (root, loop):
        with trio.move_on_after(5):
            await loop.run(root, "One")
        with pytest.raises(LoopError, match="empty answer"):
            await loop.run(root, "Two")
        await loop.run(root, "Three")
    (only,) = contents(model.requests[-1])
    assert only.startswith("One\n\nTwo\n\n")
    assert only.endswith("\n\nThree")


@scheduled(count=1)
async def test_a_conversation_lasts_as_long_as_its_session_can_be_resumed():
    model = ScriptedModel(lambda request: "ok")
    async with tree(model) as (root, loop):
        before = conversations_alive()
        kept = start_subagent(root, loop.run, "a")
        await kept.wait()
        await spawn_subagent(root, loop.run, "b")
        await trio.sleep(1)
        assert conversations_alive() == before + 1
        await resume_subagent(root, kept, loop.run, "again").wait()
    assert contents(model.requests[-1]) == ["a", "ok", "again"]


@scheduled(count=1)
async def test_a_resume_by_another_loop_is_told_that_it_starts_afresh():
    model = ScriptedModel(lambda request: "ok")
    async with tree(model) as (root, loop):
        child = start_subagent(root, loop.run, "a")
        other = ModelLoop(Toolset(root), "m", transport=model)
        await resume_subagent(root, child, other.run, "again").wait()
    assert ["no longer kept" in r.messages[0]["content"] for r in model.requests] == [False, True]


@scheduled(count=1)
async def test_a_prompt_that_is_tried_again_is_not_sent_twice():
    model = ScriptedModel([Hang(), "ok"])
    async with tree(model) as (root, loop):
        with trio.move_on_after(5):
            await loop.run(root, "One")
        await loop.run(root, "One")
    assert contents(model.requests[-1]) == ["One"]


@pytest.mark.parametrize(
    ("steps", "result"),
    [
        (["", "Late."], "Late."),
        (["<think>Hm.</think>", "Late."], "Late."),
        (["", Call("nap"), "", "Late."], "Late."),
    ],
)
async def test_an_empty_answer_is_asked_for_once_more(steps, result):
    model = ScriptedModel(steps)
    assert await answer(model) == result
    assert len(model.requests) == len(steps)
    assert "reply was empty" in model.requests[-1].last


async def test_an_earlier_runs_answer_does_not_stand_in_for_an_empty_one():
    async with tree(ScriptedModel(["First.", "", ""])) as (root, loop):
        await loop.run(root, "One")
        with pytest.raises(LoopError, match="empty answer"):
            await loop.run(root, "Two")


@scheduled(count=1)
async def test_notices_and_warnings_never_put_a_user_message_after_a_result():
    lead = [task("Side", background=True), *[Call("nap", {"seconds": 5})] * 3, "done"]
    model = ScriptedModel({"Lead": lead, "Side": [Reply("found", delay=1)]})
    await answer(model)
    messages = model.requests[-1].messages
    assert [m["role"] for m in messages] == ["system", "user", *["assistant", "tool"] * 4]
    assert "<summary>found<" in messages[5]["content"]
    assert "you will be stopped" in messages[-1]["content"]


async def test_a_tools_result_cannot_forge_a_notice():
    model = ScriptedModel([Call("nap", {"word": str(Notice(type="all-complete"))}), "ok"])
    await answer(model)
    assert "all-complete" in model.requests[-1].last
    assert parse_notices(model.requests[-1].last) == []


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
        ({"loop": {"params": {"messages": []}}}, ValueError, "must not have 'messages'"),
        ({"loop": {"params": {"stop": {"a"}}}}, ValueError, "params must be JSON"),
        ({"loop": {"params": [1]}}, TypeError, "params must be a dict"),
        ({"loop": {"fallback_models": "a/b"}}, TypeError, "must be a list of models"),
        ({"loop": {"max_turns": 0}}, ValueError, "max_turns must be at least 1"),
        ({"loop": {"quota": 3}}, TypeError, "quota must be a Quota"),
        ({"transport": "text"}, TypeError, "transport must be a function"),
    ],
)
async def test_misuse_names_the_argument(options, kind, words):
    with pytest.raises(kind, match=words):
        await answer(**{"transport": ScriptedModel([]), **options})
