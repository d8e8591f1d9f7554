"""A host's whole tree replays from a journal."""

import itertools
import random

import pytest

from nursery_guard import Budget, open_session
from nursery_guard.config import Config, Price
from nursery_guard.host import open_host
from nursery_guard.journal import JournalError, read_journal
from nursery_guard.testing import Call, Reply, ScriptedModel, run_seeded

CONFIG = Config(prices={"acme/small": Price(1, 1)})


def delegating():
    """Each agent above the third level hands out three equal jobs, and no two answers are equal."""
    numbers, delays = itertools.count(), random.Random(1)

    def script(request):
        used = len(str(request.body)) // 4, 200
        if len(request.messages) == 2 and "task" in request.tools and len(request.prompt) < 3:
            job = {"description": "d", "prompt": f"{request.prompt}!", "subagent_type": "general"}
            if request.body.get("tool_choice") != "none":
                return Reply("", [Call("task", job)] * 3, delay=delays.random(), usage=used)
        return Reply(f"Answer {next(numbers)}", delay=delays.random(), usage=used)

    return ScriptedModel(script)


async def ask(path, model, prompt="Q", budget=None, **options):
    async with (
        open_session(budget=budget),
        open_host(CONFIG, model="acme/small", transport=model, journal=path, **options) as host,
    ):
        done = await host.complete(prompt)
    return done.messages, done.stop, done.subtree


@pytest.mark.parametrize("seed", [2, 3])
def test_a_tree_of_parallel_tasks_replays_in_full(tmp_path, seed):
    path, model, unused = tmp_path / "run.journal", delegating(), ScriptedModel([])
    first = run_seeded(ask, path, model, seed=1)
    again = run_seeded(lambda: ask(path, unused, offline=True), seed=seed)
    assert (again, unused.requests) == (first, [])
    assert len(model.requests) == len(list(read_journal(path))) == 17


def test_a_rerun_under_the_same_budget_takes_the_same_last_turn(tmp_path):
    def looking(request):
        call = Call("task_wait", {"task_id": f"task-{len(request.messages)}"})
        calls = [] if request.body.get("tool_choice") == "none" else [call]
        return Reply("So far.", calls, usage=(len(str(request.body)) // 4, 200))

    path = tmp_path / "run.journal"
    first = run_seeded(lambda: ask(path, ScriptedModel(looking), budget=Budget(usd=0.012)), seed=1)
    again = run_seeded(
        lambda: ask(path, ScriptedModel([]), budget=Budget(usd=0.012), offline=True), seed=1
    )
    assert (again, first[1]) == (first, "budget")


def test_offline_a_changed_prompt_is_shown(tmp_path):
    path = tmp_path / "run.journal"
    run_seeded(ask, path, ScriptedModel(["Blue."]), "The sky?", seed=1)
    with pytest.raises(JournalError, match=r"message 2.\n.*The sky.*\n.*The sea"):
        run_seeded(lambda: ask(path, ScriptedModel([]), "The sea?", offline=True), seed=1)
