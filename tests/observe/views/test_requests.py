"""Requests in the views, from a real quota and a real loop on a scripted model."""

import pandas
import pytest
import trio

from nursery_guard import Capacity, open_session, spawn_subagent, start_subagent
from nursery_guard._observe.trace.trace_reading import read_rows
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.report import chain_lines, summary_lines
from nursery_guard._observe.views.summary import as_data
from nursery_guard._observe.views.timeline.data import page_data
from nursery_guard._observe.views.traced_trees import TracedTrees
from nursery_guard._observe.views.tree_drawing import tree_lines
from nursery_guard.agents import Agent
from nursery_guard.config import Config, Price
from nursery_guard.loop import ModelLoop
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import Call, HttpError, Reply, ScriptedModel
from nursery_guard.tools import Toolset
from nursery_guard.trace import open_trace
from tests.helpers import scheduled
from tests.observe.test_otel import ROOT, Spans
from tests.observe.views import plain
from tests.observe.views.test_chain import segments
from tests.observe.views.test_charts import charts_of

CONFIG = Config(prices={"acme/lead": Price(100, 100), "other/small": Price(1, 1)})


@pytest.fixture(autouse=True)
def _own_store(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


async def three_requests(rate):
    """Of 10, 2 and 1 seconds, from three subagents, in that order."""

    async def ask(session, place, seconds):
        await trio.sleep(place)
        async with quota.request(session, "acme/big", tokens=100):
            await trio.sleep(seconds)
            session.charge(tokens=300)

    history = History()
    async with (
        open_quota(rates={"acme/big": rate}) as quota,
        open_session(observers=[history]) as root,
    ):
        for place, seconds in enumerate([10, 2, 1]):
            start_subagent(root, ask, place, seconds, name=str(seconds))
    return history


@scheduled(count=2)
async def test_a_wait_at_the_gate_is_throttled_and_leads_to_the_request_that_was_in_the_way():
    history = await three_requests(Rate(concurrent=1))
    assert segments(history) == ["10 running 10", "2 running 2", "1 running 1"]
    last = as_data([history], 0)["sessions"][-1]
    assert (last["throttled"], last["running"], last["waiting"]) == (10, 3, 0)
    assert plain(chain_lines(history, critical_chain(history)))[2].endswith(
        "2 waited for its request to end"
    )
    chart = charts_of(history)["Requests at once: acme/big"]
    assert (chart.counts, chart.limits) == ([(0, 1), (13, 0)], [(0, 1)])
    assert chart.queued == [(1, 1), (2, 2), (10, 1), (12, 0)]


@scheduled(count=2)
async def test_a_wait_for_a_rate_is_on_the_chain_and_the_rate_is_charted():
    history = await three_requests(Rate(requests_per_minute=2, tokens_per_minute=90_000))
    assert segments(history) == ["1 running 2", "1 throttled 58", "1 running 1"]
    found = charts_of(history)
    requests, tokens = found["Requests a minute: acme/big"], found["Tokens a minute: acme/big"]
    assert (requests.counts, requests.limits) == ([(0, 1), (30, 2)], [(0, 2)])
    assert (tokens.peak, tokens.limits) == (600, [(0, 90_000)])
    assert "Requests at once: acme/big" not in found


@scheduled(count=2)
async def test_a_pause_after_a_429_and_a_back_off_are_throttled_and_not_waiting():
    script = [HttpError(429, retry_after=20), HttpError(500), Reply("ok", delay=1)]
    history = History()
    async with open_session(observers=[history], capacity=Capacity()) as root:
        loop = ModelLoop(Toolset(root), "acme/big", transport=ScriptedModel(script))
        await spawn_subagent(root, loop.run, "Go", model="acme/big")
    worker = as_data([history], 0)["sessions"][1]
    assert (worker["waiting"], worker["running"]) == (0, pytest.approx(1))
    assert worker["throttled"] > 20


async def falls_back(*observers):
    """The root starts a task, whose model is refused once, and then for good."""

    def answer(request):
        if request.prompt == "Lead":
            task = {"description": "a job", "prompt": "Work", "subagent_type": "worker"}
            return "done" if len(model.requests) > 1 else Call("task", task)
        return next(steps)

    steps = iter([HttpError(429, retry_after=3), HttpError(404, "no such model"), "found it"])
    model = ScriptedModel(answer)
    async with open_session(id="root", observers=observers) as root:
        toolset = Toolset(root, config=CONFIG)
        loop = ModelLoop(toolset, "acme/lead", transport=model, fallback_models=["other/small"])
        toolset.agents.add(Agent("worker", "", loop.run, model="acme/big"))
        assert await loop.run(root, "Lead") == "done"


@scheduled(count=1)
async def test_a_sweep_sums_requests_by_the_model_that_was_really_called(tmp_path):
    for _ in range(2):
        async with open_trace(tmp_path / "t", append=True) as trace:
            await falls_back(trace)
    traced = TracedTrees()
    traced.take(read_rows(tmp_path / "t"))
    data = as_data(traced.trees, 0)
    columns = "runs", "requests", "rate_limited", "retries", "tokens", "usd"
    assert {each["model"]: [each[name] for name in columns] for each in data["models"]} == {
        "acme/lead": [0, 4, 0, 0, 60, 0.006],
        "acme/big": [2, 4, 2, 2, 0, 0],
        "other/small": [0, 2, 0, 0, 30, 0.00003],
    }
    rows = pandas.read_json(tmp_path / "t", lines=True, dtype=False)
    costs = rows[rows.kind == "requested"].groupby(["root_id", "model"]).usd.sum()
    assert costs["root", "acme/lead"] == pytest.approx(0.006)
    tree = traced.trees[0]
    assert plain(summary_lines(tree))[-2] == (
        "  other/small: requests 1, 429s 0, retries 0, at the gate 0ms, 15 tokens, $0.000015"
    )
    [unpaid] = [line for line in plain(summary_lines(tree)) if line.startswith("  acme/big")]
    assert "requests 2" in unpaid
    assert "tokens" not in unpaid  # its run paid under the fallback's name
    assert f" {data['sessions'][1]['task_id']} completed" in plain(tree_lines(tree, 9))[1]
    assert data["sessions"][1]["task_id"].startswith("task-")
    paused, refused, gone, fell_back = page_data([tree], [])["messages"]
    assert refused.startswith("Request to acme/big failed (HTTP 429, attempt 1)")
    assert paused.startswith("Paused acme for")
    assert gone.endswith("attempt 2): HTTP 404")  # the provider's words are content
    assert fell_back.startswith("Fell back from acme/big to other/small")


@scheduled(count=1)
async def test_each_attempt_of_a_real_loop_has_a_span():
    spans = Spans()
    await falls_back(spans.observer)
    requests = [
        (span.attributes.get("error.type"), span.parent.span_id)
        for _, span in spans.by_path()
        if span.name.startswith("chat ")
    ]
    root = spans[ROOT].context.span_id
    assert [(error, parent == root) for error, parent in requests] == [
        (None, True),
        ("429", False),
        ("404", False),
        (None, False),
        (None, True),
    ]


@scheduled(count=1)
async def test_a_model_is_told_the_real_cause_in_an_exception_group_as_the_views_are():
    async def grouped(session, prompt):
        raise ExceptionGroup("from a nursery", [KeyError("api_key")])

    history = History()
    async with open_session(observers=[history]) as root:
        toolset = Toolset(root)
        toolset.agents.add(Agent("worker", "", grouped))
        task = {"description": "a job", "prompt": "Work", "subagent_type": "worker"}
        model = ScriptedModel([Call("task", task), "done"])
        await ModelLoop(toolset, "acme/big", transport=model).run(root, "Lead")
    assert "KeyError: 'api_key'" in model.requests[-1].messages[-1]["content"]
    assert plain(tree_lines(history, 9))[1].endswith("KeyError: 'api_key'")


@scheduled(count=1)
async def test_a_real_loops_rows_have_their_descriptions_and_what_they_said(tmp_path):
    async with open_trace(tmp_path / "t", content=True) as trace:
        await falls_back(trace)
    traced = TracedTrees()
    traced.take(read_rows(tmp_path / "t"))
    lead, worker = page_data(traced.trees, [])["trees"][0]["rows"]
    assert (worker["name"], worker["agent"]) == ("a job", "worker")
    assert [heading.partition(":")[0] for heading, _ in lead["transcript"]][-6:] == [
        *("Prompt", "Turn 1", "Tool call", "Tool result", "Turn 2", "Answer")
    ]
    assert [part for part in worker["transcript"] if part[1]][-2:] == [
        ("Prompt", "Work"),
        ("Answer", "found it"),
    ]
