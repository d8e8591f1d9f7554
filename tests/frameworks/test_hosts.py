"""Trees inside a Jupyter kernel, a FastAPI app and an Inspect AI eval, as their recipes do it."""

import asyncio
import socket

import pytest

from nursery_guard import aio
from nursery_guard.meter import async_client
from tests.frameworks.helpers import until
from tests.frameworks.notebooks import open_notebook
from tests.frameworks.providers import wait_for
from tests.frameworks.recipes import agent_code, load
from tests.places.bridge.helpers import LONG

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("offline")]


# Jupyter


@pytest.fixture
def notebook(provider):
    with open_notebook() as notebook:
        yield notebook


CELL = """
from nursery_guard import Limits, aio
async with aio.open_session(Limits(depth=3)) as root:
    print(await root.spawn(agent, "Explain the tides."))
"""
LEFT_BEHIND = """
import asyncio, threading
await asyncio.sleep(0.2)
print([t.name for t in threading.enumerate() if "trio" in t.name.lower() or "guard" in t.name])
print([t for t in asyncio.all_tasks() if "nursery_guard" in t.get_coro().cr_code.co_filename])
"""


def test_a_cell_runs_a_tree_and_an_interrupt_ends_it(notebook, provider):
    assert notebook.run(agent_code("openai-agents")) == ""
    provider.hang_at_level = 1
    notebook.start(CELL)
    wait_for(provider.hanging, 2)
    notebook.interrupt()
    assert notebook.finish() in ("KeyboardInterrupt", "CancelledError")
    wait_for(provider.hung_up, 2)
    assert len(provider.asked) == 3
    assert notebook.run(LEFT_BEHIND) == "[]\n[]\n"

    provider.hang_at_level = None
    assert notebook.run(CELL).count("Depth limit") == 4


def test_an_interrupted_cell_waits_for_the_cleanup(notebook, tmp_path):
    started = tmp_path / "started"
    agent = f"""
import asyncio, pathlib
async def agent(portal, prompt):
    try:
        pathlib.Path({str(started)!r}).touch()
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.5)
        print("cleaned")
"""
    assert notebook.run(agent) == ""
    notebook.start(CELL)
    asyncio.run(until(started.exists))
    notebook.interrupt()
    assert notebook.finish() in ("cleaned\nKeyboardInterrupt", "cleaned\nCancelledError")


# FastAPI


def test_concurrent_requests_share_the_permits_the_budget_and_the_quota(provider, tmp_path):
    import httpx
    import uvicorn
    from openai import AsyncOpenAI

    gpt = AsyncOpenAI(http_client=async_client())
    working, most, provider.hang_at_level = set(), 0, 0

    async def agent(portal, prompt):
        nonlocal most
        working.add(prompt)
        most = max(most, len(working))
        await gpt.chat.completions.create(model="gpt-4o", messages=[{"role": "user"}])
        working.remove(prompt)
        portal.charge(usd=50 if prompt == "Dear." else 0)
        return f"Answer {prompt}"

    recipe = load("FastAPI", tmp_path, agent=agent)
    server = uvicorn.Server(uvicorn.Config(recipe["app"], log_config=None, ws="none"))

    async def two_sent_and_two_in_line():
        async with recipe["config"].open_quota() as quota:
            rate = quota.statistics().rates["openai"]
        return (rate.in_use, rate.queued) == (2, 2)

    async def main(listener):
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/ask"
        async with httpx.AsyncClient(timeout=LONG) as client:
            asking = asyncio.gather(*(client.post(url, params={"prompt": n}) for n in range(10)))
            await until(lambda: len(working) >= 4)
            capacity = recipe["shared"]["capacity"]
            await until(lambda: aio.run(lambda: capacity.statistics().queued == 6))
            await until(lambda: aio.run(two_sent_and_two_in_line))
            provider.go_on.set()
            answers = await asking
            await client.post(url, params={"prompt": "Dear."})
            refused = await client.post(url, params={"prompt": "One more."})
        server.should_exit = True
        await serving
        return answers, refused

    with socket.create_server(("127.0.0.1", 0)) as listener:
        answers, refused = asyncio.run(main(listener))
    assert [answer.json() for answer in answers] == [f"Answer {n}" for n in range(10)]
    assert most == 4
    assert refused.status_code == 429
    assert "udget" in refused.json()["detail"]


# Inspect AI


def evaluate(agent, folder, **limits):
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.scorer import includes

    def echo(messages, *_):
        output = ModelOutput.from_content("mockllm", messages[-1].text.upper())
        output.usage = ModelUsage(input_tokens=100, output_tokens=10, total_tokens=110)
        return output

    samples = [Sample(input=word, target=f"{word} 1") for word in ("moon", "sun", "sea")]
    solver = load("Inspect AI", folder, agent=agent)["tree_of_agents"]()
    task = inspect_ai.Task(dataset=samples, solver=solver, scorer=includes(), **limits)
    model = get_model("mockllm/model", custom_outputs=echo, memoize=False)
    [log] = inspect_ai.eval(task, model=model, log_dir=str(folder), display="none")
    assert log.status == "success", log.error
    return log


async def lead(portal, prompt):
    return " ".join(await asyncio.gather(*(portal.spawn(ask, f"{prompt} {n}") for n in (0, 1))))


async def ask(portal, prompt):
    from inspect_ai.model import get_model

    return (await get_model().generate(prompt)).completion


def test_an_eval_scores_trees_and_logs_their_model_calls_under_their_samples(tmp_path):
    log = evaluate(lead, tmp_path)
    assert log.results.scores[0].metrics["accuracy"].value == 1
    for sample in log.samples:
        calls = sorted(each.input[0].text for each in sample.events if each.event == "model")
        assert calls == [f"{sample.input} 0", f"{sample.input} 1"]
        assert sample.model_usage["mockllm/model"].total_tokens == 220


def test_a_samples_token_limit_ends_its_tree(tmp_path):
    log = evaluate(lead, tmp_path, token_limit=150)
    assert [sample.limit.type for sample in log.samples] == ["token"] * 3


def test_a_samples_time_limit_ends_its_tree_after_the_cleanup(tmp_path):
    cleaned = []

    async def hang(portal, prompt):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            cleaned.append(prompt)

    log = evaluate(hang, tmp_path, time_limit=2)
    assert [sample.limit.type for sample in log.samples] == ["time"] * 3
    assert sorted(cleaned) == ["moon", "sea", "sun"]
