"""What the views say of money, of pauses, and of the sums in a summary."""

import httpx2
import pytest
import trio

from nursery_guard import Budget, Capacity, Limits, resume_subagent, start_subagent
from nursery_guard._observe.views import as_data, spending
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.costs import Cost
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.report import chain_lines, summary_lines
from nursery_guard._observe.views.timeline.data import page_data
from nursery_guard._observe.views.tree_drawing import tree_lines
from nursery_guard._observe.views.words import duration
from nursery_guard.meter import async_client, open_meter
from nursery_guard.quota import open_quota
from tests.helpers import sleep
from tests.metering.helpers import post
from tests.metering.provider import Provider
from tests.observe.views import history_of, plain


async def spend(session, usd=1):
    await trio.sleep(1)
    session.charge(usd=usd)


async def four_runs(root):
    child = start_subagent(root, spend, budget=Budget(usd=4), name="retried")
    for _ in range(3):
        await child.wait()
        child = resume_subagent(root, child, spend, name="retried")
    await child.wait()


def charts(history):
    return {chart["label"]: chart for chart in page_data([history], ())["trees"][0]["charts"]}


def test_the_runs_of_one_subagent_are_summed():
    live = History(whole=False)
    seen = []

    async def body(root):
        await four_runs(root)
        seen.extend(plain(tree_lines(live, 9)))

    history = history_of(body, observers=[live])
    for lines in seen, plain(tree_lines(history, 9)):
        assert lines[-1].endswith("$1.0000 · all runs 0 tokens, $4.0000")
    assert "  retried (root.1): $4.0000 of $4.0000" in plain(summary_lines(history))
    assert plain(summary_lines(history))[0] == "Subagents: 1 completed · 3 resumes"
    sessions = as_data([history], 0)["sessions"][1:]
    assert [(each["own"]["usd"], each["all_runs"]["usd"]) for each in sessions] == [(1, 4)] * 4


def test_a_shared_budget_is_one_pool_and_equal_budgets_are_not():
    async def body(root):
        shared = Budget(usd=1)
        for budget in shared, shared, shared, Budget(usd=1):
            start_subagent(root, spend, 0.4, budget=budget)

    history = history_of(body)
    lines = plain(summary_lines(history))
    assert lines[lines.index("Budgets") + 1 :][:2] == [
        "  spend (root.1) and 2 more: $1.2000 of $1.0000, shared by 3 subagents, overspent",
        "  spend (root.4): $0.4000 of $1.0000",
    ]
    assert charts(history)["Dollars of spend (root.1) and 2 more"]["peak"] == 1.2
    pool = as_data([history], 0)["trees"][0]["budgets"][0]
    assert (pool["sessions"], pool["spent"]["usd"]) == (["root.1", "root.2", "root.3"], 1.2)


def test_a_quotas_cap_is_drawn_and_a_pause_is_explained():
    refusals = [httpx2.Response(429, headers={"retry-after": "30"}, json={})]
    provider = Provider(failure=lambda body: refusals.pop() if refusals else None)

    async def body(root):
        http = async_client(transport=provider.transport)
        async with open_quota({}, usd=5) as quota, open_meter(root, quota=quota):
            for _ in range(2):
                await post(http)

    history = history_of(body)
    [cap] = [chart for label, chart in charts(history).items() if label.startswith("Quota")]
    assert (cap["limits"], cap["peak"]) == ([(0, 5)], pytest.approx(provider.usd))
    assert charts(history)["Paused: openai"]["counts"][0] == (0, 1)
    [line] = [line for line in plain(summary_lines(history)) if line.startswith("  openai: ")]
    assert line.endswith("because it refused a request with a 429, and asked for a wait of 30 s")
    assert (
        "throttled by a pause of openai" in plain(chain_lines(history, critical_chain(history)))[0]
    )


def test_an_unknown_cost_is_never_nothing():
    async def body(root):
        await post(async_client(transport=Provider().transport), model="home-made")

    history = history_of(body)
    text = "\n".join(plain([*tree_lines(history, 9), *summary_lines(history)]))
    assert (text.count("cost unknown for 1 request"), "$" in text) == (2, False)
    data = as_data([history], 0)
    for usage in data, data["trees"][0], data["models"][0], data["sessions"][0]["subtree"]:
        assert (usage["usd"], usage["unpriced_requests"]) == (None, 1)


@pytest.mark.parametrize(
    ("cost", "words"),
    [
        (Cost(3, 9, unpriced=2), "$3.0000 and 2 requests of unknown cost"),
        (Cost(3, 9, replayed=1, replayed_usd=2), "$3.0000 ($1.0000 paid, $2.0000 replayed)"),
        (Cost(0, 9, unpriced=2, replayed=1), "cost unknown for 2 requests, 1 replayed"),
    ],
)
def test_a_sum_tells_paid_from_replayed_and_from_unknown(cost, words):
    assert spending(cost) == f"9 tokens, {words}"


def test_a_large_run_still_says_that_permits_were_the_reason():
    async def body(root):
        for _ in range(101):
            start_subagent(root, sleep, 1)

    history = history_of(body, Limits(breadth=None, live=None), capacity=Capacity(total=1))
    assert plain(chain_lines(history, critical_chain(history)))[0].endswith(
        "running 101.0s · for 100.0s of it, the next run was queued for a permit"
    )


def test_a_long_time_keeps_its_seconds():
    assert [duration(each) for each in (629, 3599.9, 3725)] == ["10m29s", "1h00m00s", "1h02m05s"]


def test_a_row_names_the_models_that_it_called():
    async def body(root):
        for model in "gpt-4o", "home-made", "gpt-4o":
            await post(async_client(transport=Provider().transport), model=model)

    [row] = page_data([history_of(body)], ())["trees"][0]["rows"]
    assert row["model"] == "openai/gpt-4o, home-made"
