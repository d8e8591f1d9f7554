"""Each factor of the manual's bound on requests, against a model or server that drives it up."""

import itertools
import math
import re

import pytest

from nursery_guard import Limits
from nursery_guard._models.loop import turn_policy
from nursery_guard._policy.quota import pace
from nursery_guard.config import Config, ModelConfig
from nursery_guard.loop import ContextError, LoopError, ProviderError, TurnLimitError
from nursery_guard.testing import Call, Cut, Hang, HttpError, Reply, ScriptedModel
from tests.helpers import PROJECT
from tests.models.loop import answer, task, task_id


def stated(factor):
    """The number in that row of the manual's table."""
    manual = (PROJECT / "docs/models.md").read_text(encoding="utf-8")
    return int(re.search(rf"\| {factor} \|[^|\d]*([\d,]+)", manual)[1].replace(",", ""))


async def test_runs():
    ids, prompts = [], (f"Job {number}" for number in itertools.count())

    def script(request):
        if request.prompt != "Lead":
            return "Done."
        if "<task id" in request.last:
            ids.append(task_id(request.last))
        resumes = [task(next(prompts), task_id=id) for id in ids[-1:]]
        return [*resumes, task(next(prompts))]

    model = ScriptedModel(script)
    with pytest.raises(TurnLimitError):
        await answer(model, config=Config(limits=Limits(tree=3), max_resumes=4, max_turns=12))
    runs = sum(request.messages[-1]["role"] == "user" for request in model.requests)
    assert runs == stated("Runs") + 3 + 4


async def test_replies_in_a_run(monkeypatch, autojump_clock):
    most_free, free, max_turns = turn_policy.MOST_FREE_TURNS, 5, 3
    monkeypatch.setattr(turn_policy, "MOST_FREE_TURNS", free)

    def script(request):
        if request.prompt == "Slow":
            return Reply("found", delay=500)
        if request.body["model"] == "acme/big":
            return HttpError(404)
        if request.last == "Lead":
            return task("Slow", background=True)
        if not request.tools:
            return HttpError(400, "tools must be given")
        return Call("task_wait", {"task_id": task_id(request.messages[3]["content"]), "timeout": 1})

    model, fallbacks = ScriptedModel(script), ["other/big"]
    with pytest.raises(LoopError):
        await answer(model, loop={"max_turns": max_turns, "fallback_models": fallbacks})
    last_turns = stated("Replies in a run") - most_free - 1  # the other needs a used-up budget
    replies = sum(request.prompt == "Lead" for request in model.requests)
    assert replies == max_turns + free + last_turns + len(fallbacks)


async def test_requests_for_a_reply():
    turns = 20
    talk = (Reply("word" * 2000, [Call("nap", {"word": str(n)})]) for n in range(turns))
    steps = itertools.chain(talk, itertools.repeat(HttpError(413)))
    model = ScriptedModel(lambda request: next(steps) if request.tools else "long " * 9000)
    config = Config(models={"acme/big": ModelConfig(context=50_000)})
    with pytest.raises(ContextError):
        await answer(model, config=config)
    assert 6 <= len(model.requests) - turns <= stated("Requests for a reply")


async def test_attempts_at_a_request(monkeypatch, autojump_clock):
    monkeypatch.setattr(pace, "ROUNDS", math.inf)  # as if the provider took other requests
    all_but_the_last = [
        HttpError(400, "stream_options is unknown"),
        *[HttpError(500), Cut()] * 4,
        Hang(),
    ]
    steps = itertools.chain(all_but_the_last, itertools.repeat(HttpError(429)))
    model = ScriptedModel(lambda request: next(steps))
    with pytest.raises(ProviderError, match="429"):
        await answer(model)
    assert len(model.requests) == stated("Attempts at a request")
