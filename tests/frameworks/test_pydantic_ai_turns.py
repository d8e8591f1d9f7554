"""`as_agent`: its tools, what its model is told, and how its runs end."""

import asyncio
import dataclasses
import itertools
import random
import signal
import threading

import pydantic_ai as ai
import pytest
import trio

from nursery_guard import (
    Budget,
    Capacity,
    Limits,
    State,
    aio,
    events,
    open_session,
    resume_subagent,
    start_subagent,
)
from nursery_guard.agents import Agent
from nursery_guard.loop import LoopError, TurnLimitError
from nursery_guard.notices import inbox_of, send
from nursery_guard.pydantic_ai import as_agent
from nursery_guard.tools import Tool, Toolset
from tests.frameworks.scripts import MODEL, Script, open_tree, task, texts
from tests.places.bridge.helpers import Flag, Hang

LIST = ai.ToolCallPart("delegation_list", {})


def after(flag, step):
    async def wait():
        await flag.seen_in_asyncio()
        return step

    return wait


def raising(flag, step):
    def set_it():
        flag.set()
        return step() if callable(step) else step

    return set_it


async def test_three_levels_run_on_one_permit():
    script = Script(
        top=[[task("middle"), task("bottom")], "Both pull."],
        middle=[task("bottom"), "It pulls."],
        bottom=["Gravity."],
    )
    async with open_tree(Limits(depth=3), capacity=Capacity(total=1)) as tree:
        assert await tree.add(script)(tree.root, "top") == "Both pull."
    assert "It pulls." in script.told("top")
    assert "Gravity." in script.told("middle")
    assert "level 2 of 3" in script.infos["middle"][0].instructions
    assert {"task" in {tool.name for tool in i.function_tools} for i in script.infos["bottom"]} == {
        True,
        False,
    }
    assert tree.root.statistics().subtree.tokens == 6 * 110


def test_under_an_asyncio_host_the_model_runs_on_the_hosts_loop():
    threads = set()

    def note_the_thread():
        threads.add(threading.current_thread())
        return "Gravity."

    script = Script(top=[task("bottom"), "Done."], bottom=[note_the_thread])

    async def main():
        async with aio.open_session() as root:
            toolset = await root.call(Toolset)
            helper = as_agent(ai.Agent(script.model), toolset, name="helper")
            toolset.agents.add(helper)
            answer = await root.call(helper.run, "top")
        return answer, asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(main()) == ("Done.", set())
    assert threads == {threading.current_thread()}


async def test_a_trio_host_without_a_bridge_is_told_to_open_one():
    async with open_session() as root:
        helper = as_agent(ai.Agent(Script().model), Toolset(root), name="helper")
        with pytest.raises(RuntimeError, match=r"pydantic-ai needs .* open_bridge\(\)"):
            await helper.run(root, "top")


async def test_it_takes_its_name_description_and_model_from_the_agent():
    async with open_session() as root:
        toolset = Toolset(root)
    agent = ai.Agent(Script().model, name="critic", description="Finds faults.")
    critic = as_agent(agent, toolset, access={"read"}, timeout=5)
    assert (critic.name, critic.description, critic.model) == ("critic", "Finds faults.", MODEL)
    assert (critic.access, critic.timeout) == ({"read"}, 5)
    deferred = ai.Agent("anthropic:claude-x", defer_model_check=True)
    assert as_agent(deferred, toolset, name="a").model == "anthropic/claude-x"
    with pytest.raises(ValueError, match="name must be given"):
        as_agent(deferred, toolset)
    with pytest.raises(TypeError, match=r"must be a pydantic_ai\.Agent"):
        as_agent("anthropic:claude-x", toolset)
    with pytest.raises(ValueError, match="max_turns"):
        as_agent(agent, toolset, max_turns=0)


async def test_tools_are_offered_by_access_beside_the_agents_own():
    async def erase(session):
        """Erase everything."""

    async def port(ctx: ai.RunContext[str]) -> str:
        return ctx.deps

    script = Script(top=[task("bottom"), "Done."], bottom=[ai.ToolCallPart("port"), "Found."])
    agent = ai.Agent(script.model, tools=[port], deps_type=str, instructions="Be brief.")
    async with open_tree(tools=[Tool(erase, access={"write"})]) as tree:
        await tree.add(agent, access={"read"}, deps="Brest")(tree.root, "top")
    assert script.offered("top") - script.offered("bottom") >= {"erase"}
    assert script.told("bottom") == "Brest"
    assert "Be brief." in script.infos["bottom"][0].instructions


async def test_refusals_and_bad_arguments_go_back_to_the_model():
    bad = [ai.ToolCallPart("task", "{not json")] * 3
    script = Script(top=[task("bottom"), *bad, task("bottom"), "Done."], bottom=["Gravity."])
    async with open_tree(Limits(tree=1)) as tree:
        assert await tree.add(script)(tree.root, "top") == "Done."
    [refusal] = script.requests["top"][-1][-1].parts
    assert refusal.outcome == "failed"
    assert "limit" in refusal.content


async def test_a_typed_output_is_returned_as_json():
    @dataclasses.dataclass
    class Verdict:
        safe: bool

    script = Script(top=[ai.ToolCallPart("final_result", {"safe": True})])
    async with open_tree() as tree:
        run = tree.add(ai.Agent(script.model, output_type=Verdict))
        assert await run(tree.root, "top") == '{"safe":true}'
        assert await run(tree.root, "Sure?") == '{"safe":true}'


async def test_a_key_is_hidden_in_the_answer(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "made-up-key-12345")
    async with open_tree() as tree:
        run = tree.add(Script(top=["It is made-up-key-12345."]))
        assert await run(tree.root, "top") == "It is [API key]."


# Notices and messages


async def test_background_work_is_waited_for_and_announced_once():
    waiting = Flag()
    script = Script(
        top=[task("bottom", background=True), raising(waiting, "Waiting."), "It is gravity."],
        bottom=[after(waiting, "Gravity.")],
    )
    async with open_tree() as tree:
        assert await tree.add(script)(tree.root, "top") == "It is gravity."
    assert "Gravity." in script.told("top")
    assert "".join(texts(script.requests["top"][-1])).count("all-complete") == 1


@pytest.mark.parametrize("step", [LIST, "Too early."], ids=["between turns", "in the last reply"])
async def test_messages_arrive_once_and_in_order(step):
    asked, sent = Flag(), Flag()
    script = Script(bottom=[raising(asked, after(sent, step)), LIST, "As you wish."])
    async with open_tree() as tree:
        child = start_subagent(tree.root, tree.add(script), "bottom")
        await asked.seen_in_trio()
        send(child, "First this.")
        send(child, "Then that.")
        sent.set()
        assert await child.result() == "As you wish."
        assert inbox_of(tree.root).drain() == []
    told = script.told("bottom", 1)
    assert told.index("First this.") < told.index("Then that.")
    assert "".join(texts(script.requests["bottom"][-1])).count("First this.") == 1


# Limits


async def test_after_max_turns_a_last_turn_without_tools_gives_the_partial_work():
    script = Script(top=[LIST, LIST, ["So far, so good.", task("bottom")], "Going on."], bottom=[])
    async with open_tree() as tree:
        run = tree.add(script, max_turns=2)
        with pytest.raises(TurnLimitError, match="2 of 2 turns") as caught:
            await run(tree.root, "top")
        assert "no turns left" in script.told("top")
        assert await run(tree.root, "Go on.") == "Going on."
    assert caught.value.partial == "So far, so good."
    choices = [info.model_settings.get("tool_choice") for info in script.infos["top"]]
    assert choices == [None, None, "none", None]
    assert tree.root.statistics().started == 0


@pytest.mark.integration
async def test_the_agents_own_tools_count_against_max_turns_even_past_fifty():
    turns = itertools.count()

    async def spin() -> int:
        return next(turns)

    script = Script(top=[ai.ToolCallPart("spin")])
    async with open_tree() as tree:
        with pytest.raises(TurnLimitError):
            await tree.add(ai.Agent(script.model, tools=[spin]), max_turns=51)(tree.root, "top")
    assert len(script.requests["top"]) == 52


async def test_a_turn_that_ends_in_waiting_for_a_subagent_is_free():
    waiting = Flag()
    script = Script(
        top=[task("bottom", background=True), raising(waiting, "Waiting."), "Done."],
        bottom=[after(waiting, "Gravity.")],
    )
    async with open_tree() as tree:
        assert await tree.add(script, max_turns=2)(tree.root, "top") == "Done."


async def test_a_soft_budget_allows_a_last_turn_with_the_results_that_are_in():
    waiting, long_result = Flag(), "Gravity. " * 40 + "The end."

    async def slow(session, prompt):
        await waiting.seen_in_trio()
        session.charge(tokens=100_000)
        return long_result

    script = Script(top=[task("bottom", background=True), raising(waiting, "Waiting."), "Final."])
    async with open_tree(budget=Budget(tokens=100_000)) as tree:
        tree.toolset.agents.add(Agent("helper", "", slow))
        assert await tree.add(script, name="lead")(tree.root, "top") == "Final."
    assert long_result in script.told("top")
    assert "budget is used up" in script.told("top")
    assert script.infos["top"][-1].model_settings["tool_choice"] == "none"


async def test_a_last_turn_that_calls_a_tool_is_no_answer():
    script = Script(top=[LIST])
    async with open_tree(budget=Budget(tokens=3000)) as tree:
        with pytest.raises(LoopError, match="budget is used up"):
            await tree.add(script)(tree.root, "top")
    assert [info.model_settings["tool_choice"] for info in script.infos["top"]] == ["none"]


async def test_an_agents_own_hard_budget_allows_no_last_turn():
    script = Script(top=[task("bottom"), "Done."], bottom=[LIST])
    async with open_tree() as tree:
        await tree.add(script, budget=lambda: Budget(tokens=1700, hard=True))(tree.root, "top")
    assert {info.model_settings.get("tool_choice") for info in script.infos["bottom"]} == {None}
    assert "budget" in script.told("top").lower()


async def test_a_budget_that_was_used_up_before_the_run_allows_no_request():
    script = Script(top=["Hello."])
    async with open_tree(budget=Budget(tokens=100)) as tree:
        tree.root.charge(tokens=100)
        with pytest.raises(LoopError, match="budget is used up"):
            await tree.add(script)(tree.root, "top")
    assert script.requests["top"] == []


# Stopping and going on


async def test_a_resume_continues_the_conversation():
    script = Script(bottom=["One.", "Two."])
    async with open_tree() as tree:
        run = tree.add(script)
        child = start_subagent(tree.root, run, "bottom")
        await child.wait()
        assert await resume_subagent(tree.root, child, run, "More.").result() == "Two."
    assert texts(script.requests["bottom"][-1]) == ["bottom", "One.", "More."]


async def test_a_cancel_sees_the_subtree_out_and_a_resume_answers_the_open_call():
    hang = Hang()
    script = Script(middle=[["Asking.", task("bottom")], "Done."], bottom=[hang.in_asyncio])
    async with open_tree() as tree:
        run = tree.add(script)
        child = start_subagent(tree.root, run, "middle")
        await hang.started.seen_in_trio()
        child.cancel()
        await child.wait()
        assert (hang.cleaned, tree.root.statistics().live, child.partial) == (True, 0, "Asking.")
        assert [end.state for end in tree.events(events.Ended)] == [State.CANCELLED] * 2
        assert await resume_subagent(tree.root, child, run, "Go on.").result() == "Done."
    parts = [part for message in script.requests["middle"][-1] for part in message.parts]
    [call] = [part for part in parts if isinstance(part, ai.ToolCallPart)]
    [result] = [part for part in parts if isinstance(part, ai.ToolReturnPart)]
    assert result.tool_call_id == call.tool_call_id
    assert "Go on." in script.told("middle")
    assert "stopped" in script.told("middle")


def test_ctrl_c_ends_the_tree_after_the_cleanup_and_comes_out_as_itself():
    hang = Hang()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return hang.in_asyncio()

    async def main():
        async with open_tree() as tree:
            await tree.add(Script(top=[task("bottom")], bottom=[interrupt]))(tree.root, "top")

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert hang.cleaned


async def test_a_prompt_that_the_provider_rejects_does_not_spoil_the_next_run():
    too_long = ai.ModelHTTPError.for_category(
        ai.ModelContextWindowExceededError, status_code=400, model_name="scripted"
    )
    script = Script(top=["One.", too_long, "Two."])
    async with open_tree() as tree:
        run = tree.add(script)
        await run(tree.root, "top")
        with pytest.raises(ai.ModelContextWindowExceededError):
            await run(tree.root, "A whole library.")
        await run(tree.root, "A page.")
    assert texts(script.requests["top"][-1]) == ["top", "One.", "A page."]


async def test_one_session_cannot_run_it_twice_at_once():
    hang = Hang()
    async with open_tree() as tree, trio.open_nursery() as nursery:
        run = tree.add(Script(top=[hang.in_asyncio]))
        nursery.start_soon(run, tree.root, "top")
        await hang.started.seen_in_trio()
        with pytest.raises(RuntimeError, match="already running"):
            await run(tree.root, "top")
        nursery.cancel_scope.cancel()


@pytest.mark.integration
async def test_wherever_cancels_fall_each_message_is_read_once_and_each_call_is_answered():
    chance = random.Random(0)
    script = Script(middle=[[LIST, task("bottom")]], bottom=["Gravity."])
    async with open_tree(Limits(tree=None), capacity=Capacity(total=1)) as tree:
        run = tree.add(script)
        for _ in range(10):
            script.steps["middle"] = [[LIST, task("bottom")]]
            child = start_subagent(tree.root, run, "middle")
            while not script.requests["middle"]:  # noqa: ASYNC110
                await trio.sleep(0.001)
            for number in range(8):
                send(child, f"Message {number}.")
                await trio.sleep(chance.choice([0.001, 0.005, 0.03]) * chance.random())
                child.cancel()
                await child.wait()
                assert child.state is State.CANCELLED
                if number == 7:
                    script.steps["middle"] = ["Done."]
                child = resume_subagent(tree.root, child, run, f"Prompt {number}.")
            assert await child.result() == "Done."

            undelivered = [notice.message for notice in inbox_of(tree.root).drain()]
            messages = script.requests["middle"][-1]
            everything = "".join([*texts(messages), *undelivered])
            assert [everything.count(f"Message {n}.") for n in range(8)] == [1] * 8
            parts = [part for message in messages for part in message.parts]
            calls, results = (
                sorted(part.tool_call_id for part in parts if isinstance(part, kind))
                for kind in (ai.ToolCallPart, ai.ToolReturnPart)
            )
            assert calls == results
            script.requests["middle"].clear()
