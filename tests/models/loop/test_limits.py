import itertools
import json
import math
import pickle

import attrs
import pytest
import trio

from nursery_guard import Budget, Limits, Usage, events, spawn_subagent
from nursery_guard._models.loop import steering, turn_policy
from nursery_guard.config import Config, Price
from nursery_guard.loop import LoopError, RepetitionError, TurnLimitError
from nursery_guard.testing import Call, Cut, Hang, HttpError, Reply, ScriptedModel
from tests.helpers import of_kind, scheduled
from tests.models.loop import answer, task, task_id, tree


def say(word):
    return Call("nap", {"word": word})


COSTLY = Reply(calls=[say("a")], usage=(1100, 5000))
"""A budget of 10,000 tokens cuts it short, and then has room only for a last turn."""


def endless(request):
    return Reply("On.", [say(str(len(request.messages)))])


@scheduled(count=1)
async def test_the_turn_limit_keeps_the_text_and_does_not_run_the_last_calls():
    model = ScriptedModel([Reply("One.", [say("a")]), Reply("Two.", [task("Never")])])
    with pytest.raises(TurnLimitError, match="2 of 2 turns") as caught:
        await answer(model, config=Config(max_turns=2))
    assert [request.prompt for request in model.requests] == ["Lead"] * 3  # the last one fails
    assert pickle.loads(pickle.dumps(caught.value)).partial == "One.\n\nTwo."


@scheduled(count=1)
async def test_waiting_for_notices_costs_no_turns():
    lead = [[task(f"Job {n}", background=True) for n in (1, 2, 3)], *["Waiting."] * 3, "ok"]
    jobs = {f"Job {n}": [Reply("done", delay=n)] for n in (1, 2, 3)}
    assert await answer(ScriptedModel({"Lead": lead, **jobs}), config=Config(max_turns=2)) == "ok"


@scheduled(count=1)
async def test_blank_replies_to_a_late_notice_leave_the_earlier_answer_as_partial_work():
    model = ScriptedModel(
        {"Lead": [task("Job", background=True), "Mine.", "", ""], "Job": [Reply("x", delay=1)]}
    )
    with pytest.raises(LoopError, match="empty answer") as caught:
        await answer(model)
    assert caught.value.partial == "Mine."
    assert "give the whole answer" in model.requests[-1].last


@scheduled(count=1)
async def test_a_last_turn_has_the_results_of_earlier_notices_too():
    lead = [[task(job, background=True) for job in "AB"], "Waiting.", "Waiting.", "Summed up."]
    jobs = {"A": [Reply("a" * 200, delay=1)], "B": [Reply("b" * 200, delay=9, usage=(99_999, 1))]}
    model = ScriptedModel({"Lead": lead, **jobs})
    assert await answer(model, budget=Budget(tokens=100_000)) == "Summed up."
    assert all(letter * 200 in model.requests[-1].last for letter in "ab")


@scheduled(count=1)
async def test_a_last_turn_names_the_results_that_it_cannot_bring(monkeypatch):
    monkeypatch.setattr(steering, "MOST_UNREAD_RESULTS", 1)
    lead = [[task(job, background=True) for job in "AB"], "Waiting.", "Waiting.", "Summed up."]
    jobs = {"A": [Reply("a", delay=1)], "B": [Reply("b", delay=9, usage=(99_999, 1))]}
    model = ScriptedModel({"Lead": lead, **jobs})
    await answer(model, budget=Budget(tokens=100_000))
    last = model.requests[-1]
    assert f"not read these: {task_id(last.messages[3]['content'])}." in last.last


@scheduled(count=1)
async def test_resuming_a_task_that_makes_progress_is_no_repetition():
    def script(request):
        if request.prompt != "Lead":
            return f"Step {len(request.messages)}"
        if len(request.messages) > 14:
            return "ok"
        return task("On", task_id=task_id(request.last)) if "<task" in request.last else task("On")

    assert await answer(ScriptedModel(script)) == "ok"


@scheduled(count=20)
async def test_parallel_calls_are_admitted_in_the_models_order():
    calls = [task("First"), task("Second", background=True), task("Third")]
    model = ScriptedModel(lambda r: calls if r.last == "Lead" else Reply("ok", delay=1))
    await answer(model, config=Config(limits=Limits(breadth=1)))
    assert {request.prompt for request in model.requests} == {"Lead", "First"}


@scheduled(count=1)
async def test_an_answer_on_the_last_turn_is_in_time():
    assert await answer(ScriptedModel([say("a"), "ok"]), config=Config(max_turns=2)) == "ok"


@scheduled(count=1)
async def test_a_parent_gets_the_error_and_the_work_of_a_child_that_was_stopped():
    model = ScriptedModel({"Lead": [task("Job"), "ok"], "Job": [Reply("Half.", [say("a")])] * 2})
    await answer(model, config=Config(max_turns=2))
    assert "TurnLimitError" in model.requests[-1].last
    assert "Half.\n\nHalf.</task_error>" in model.requests[-1].last


@pytest.mark.parametrize(
    ("cycle", "turns"),
    [
        ([say("a")], 4),
        ([say("a"), say("b")], 8),
        ([[say("a"), say("b")], [say("b"), say("a")]], 4),
        ([Call("nap", '{"word":"a","seconds":0}'), Call("nap", {"seconds": 0, "word": "a"})], 4),
        ([Call("nothing", "{")], 4),
        ([task("Job")], 4),
    ],
)
async def test_repetition_draws_a_warning_and_is_then_stopped(cycle, turns):
    steps = itertools.cycle(cycle)
    model = ScriptedModel(lambda request: next(steps) if request.prompt == "Lead" else "ok")
    with pytest.raises(RepetitionError, match="4 times over"):
        await answer(model)
    warned = ["you will be stopped" in r.last for r in model.requests if r.prompt == "Lead"]
    assert (len(warned), warned.index(True)) == (turns, turns * 3 // 4)


async def test_a_model_that_heeds_the_warning_goes_on():
    assert await answer(ScriptedModel([*[say("a")] * 3, say("b"), say("a"), "ok"])) == "ok"


async def test_the_same_call_with_a_new_result_is_progress():
    pages = itertools.count()

    async def next_page(session):
        """Read on."""
        return str(next(pages))

    model = ScriptedModel([*[Call("next_page")] * 9, "ok"])
    assert await answer(model, tools=[next_page]) == "ok"


@scheduled(count=1)
async def test_waiting_again_is_repetition_only_once_the_task_has_ended():
    def script(request):
        if request.prompt == "Slow":
            return Reply("found", delay=95)
        if request.last == "Lead":
            return task("Slow", background=True)
        id = task_id(request.messages[3]["content"])
        return Call("task_wait", {"task_id": id, "timeout": 10})

    with pytest.raises(RepetitionError, match="task_wait"):
        await answer(ScriptedModel(script))
    assert trio.current_time() == 95


@scheduled(count=1)
async def test_usage_is_charged_to_each_session_at_its_models_price():
    lead = [Reply(calls=[task("Job")], usage=(1000, 100)), HttpError(500), "ok"]
    seen, model = [], ScriptedModel({"Lead": lead, "Job": ["done"]})
    await answer(model, config=Config(prices={"acme/big": Price(2, 10)}), observers=[seen.append])
    assert [(e.session_id, e.model, e.usd, e.tokens) for e in of_kind(seen, events.Charged)] == [
        ("root", "acme/big", 0.003, 1100),
        ("root.1", "acme/small", 0, 15),
        ("root", "acme/big", 0.00007, 15),
    ]


@pytest.mark.parametrize(
    ("step", "bytes_per_token", "wrapping"),
    [
        (Reply("x" * 600, usage=None), 4, 0),
        (Reply("x" * 600, usage=(0, 0)), 4, 0),
        (Cut("x" * 600), 3, 50),
        (Hang("x" * 600), 3, 50),
    ],
)
async def test_usage_that_is_not_reported_is_estimated(
    step, bytes_per_token, wrapping, autojump_clock
):
    model = ScriptedModel([step])
    async with tree(model) as (root, loop):
        with trio.move_on_after(0.1):
            await loop.run(root, "Lead")
    size = len(json.dumps(model.requests[0].body)) + 600
    assert root.statistics().own == Usage(tokens=math.ceil(size / bytes_per_token) + wrapping)


@scheduled
async def test_a_used_up_budget_gives_each_loop_one_last_turn_the_root_after_its_children():
    async def splurge(session):
        """Spend it all."""
        await trio.sleep(1)
        session.charge(tokens=1_000_000)

    model = ScriptedModel(
        {
            "Lead": [task("Side", background=True), Call("splurge"), "Summed up."],
            "Side": [Reply(calls=[say("b")], delay=9), "So far." * 50],
        }
    )
    assert await answer(model, tools=[splurge], budget=Budget(tokens=1_000_000)) == "Summed up."
    assert [r.body.get("tool_choice") for r in model.requests] == [None] * 3 + ["none"] * 2
    assert "So far." * 50 in model.requests[-1].last
    assert "budget is used up" in model.requests[-1].last


@pytest.mark.parametrize(
    ("tokens", "hard", "requests"), [(12_000, False, 4), (12_000, True, 5), (30, False, 0)]
)
async def test_the_root_cannot_pass_its_budget(tokens, hard, requests):
    model = ScriptedModel(lambda request: attrs.evolve(endless(request), usage=(1100, 1000)))
    budget = Budget(tokens=tokens, hard=hard)
    with pytest.raises(LoopError, match="budget is used up") as caught:
        await answer(model, budget=budget)
    assert len(model.requests) == caught.value.partial.count("On.") == requests
    assert budget.spent.tokens <= tokens


@scheduled(count=1)
async def test_at_the_turn_limit_a_last_turn_without_tools_gives_the_findings():
    model = ScriptedModel(lambda request: endless(request) if request.tools else "Findings.")
    with pytest.raises(TurnLimitError, match="3 of 3") as caught:
        await answer(model, loop={"max_turns": 3})
    assert caught.value.partial == "On.\n\nOn.\n\nOn.\n\nFindings."
    assert "not carried out" in model.requests[-1].last
    assert "tool_choice" not in model.requests[-1].body


@scheduled(count=1)
async def test_a_server_that_needs_the_tools_gets_them_in_the_last_turn_with_calls_forbidden():
    def script(request):
        if not request.tools:
            return HttpError(400, "The toolConfig field must be defined when using toolUse")
        return "Findings." if request.body.get("tool_choice") == "none" else endless(request)

    with pytest.raises(TurnLimitError) as caught:
        await answer(ScriptedModel(script), loop={"max_turns": 2})
    assert caught.value.partial == "On.\n\nOn.\n\nFindings."


def polling(timeout):
    def script(request):
        if request.prompt == "Slow":
            return Reply("found", delay=590)
        if request.last == "Lead":
            return task("Slow", background=True)
        if "found" in request.last:
            return "ok"
        id = task_id(request.messages[3]["content"])
        return Call("task_wait", {"task_id": id, "timeout": timeout})

    return ScriptedModel(script)


@scheduled(count=1)
async def test_a_poll_that_really_waits_is_not_counted():
    assert await answer(polling(30), loop={"max_turns": 2}) == "ok"


@pytest.mark.parametrize(("timeout", "free"), [(0, 0), (0.01, 7), (1, 7)])
async def test_no_way_of_polling_makes_requests_without_end(
    timeout, free, monkeypatch, autojump_clock
):
    monkeypatch.setattr(turn_policy, "MOST_FREE_TURNS", 7)
    model = polling(timeout)
    with pytest.raises(TurnLimitError):
        await answer(model, loop={"max_turns": 4})
    assert sum(request.prompt == "Lead" for request in model.requests) == 4 + free + 1


@scheduled(count=1)
async def test_a_subtrees_budget_gives_its_loop_a_last_turn_and_spares_the_root():
    model = ScriptedModel({"Job": [COSTLY, "So far."], "Lead": [say("a"), "Whole."]})
    async with tree(model, budget=Budget(tokens=10**6)) as (root, loop):
        cut = await spawn_subagent(root, loop.complete, "Job", budget=Budget(tokens=10_000))
        whole = await loop.complete(root, "Lead")
    assert [(each.text, each.stop) for each in (cut, whole)] == [
        ("So far.", "budget"),
        ("Whole.", "done"),
    ]


@scheduled(count=1)
async def test_a_budget_further_up_binds_a_loop_whose_own_has_room():
    model = ScriptedModel([COSTLY, "So far."])
    async with tree(model, budget=Budget(tokens=10_000)) as (root, loop):
        cut = await spawn_subagent(root, loop.complete, "Job", budget=Budget(tokens=10**6))
    assert cut.stop == "budget"
