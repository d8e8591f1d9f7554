"""The counts that the timeline charts."""

import contextlib
import random

import pytest
import trio

from nursery_guard import (
    Budget,
    Capacity,
    Limits,
    SpawnRefusedError,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._observe.views.timeline import charts
from tests.helpers import sleep
from tests.observe.views import history_of


def charts_of(history):
    return {chart.label: chart for chart in charts.charts_of(history)}


@pytest.mark.parametrize("seed", range(5))
def test_the_charts_agree_with_the_cores_counts_throughout_a_random_run(seed):
    chance, sessions, samples = random.Random(seed), [], []

    async def agent(session):
        sessions.append(session)
        children = []
        for _ in range(12 // session.depth**2):
            await trio.sleep(chance.randint(0, 2))
            action = chance.choice(["start", "start", "start", "monitor", "resume", "cancel"])
            with contextlib.suppress(SpawnRefusedError):
                if action == "monitor":
                    start_monitor(session, sleep, 3)
                elif action == "start" or not children:
                    children.append(start_subagent(session, agent))
                elif action == "resume":
                    children.append(resume_subagent(session, chance.choice(children), agent))
                else:
                    chance.choice(children).cancel()

    async def body(root):
        await trio.sleep(0.5)  # so that the samples fall between the instants of change
        child = start_subagent(root, agent)
        sessions.append(root)
        for _ in range(7):
            start_subagent(root, agent)
        await trio.sleep(0.5)
        resume_subagent(root, child, agent)
        while root.children:
            now = root.statistics()
            widest = max(session.statistics().running for session in sessions)
            samples.append((trio.current_time(), [now.live, widest, now.started, now.monitors]))
            await trio.sleep(1)

    found = charts_of(history_of(body, capacity=Capacity(total=4)))
    series = [found[label].counts for label in ("Live", "Widest spawner", "Started", "Monitors")]
    assert len(samples) > 10
    for time, counts in samples:
        assert [[0, *(n for at, n in steps if at <= time)][-1] for steps in series] == counts
    assert found["Working"].peak == 4


def test_a_chart_follows_its_limit_as_the_host_changes_it():
    async def body(root):
        await spawn_subagent(root, sleep, 2)
        root.set_limits(Limits(live=None))

    live = charts_of(history_of(body, Limits(live=3)))["Live"]
    assert (live.counts, live.limits) == ([(0, 1), (2, 0)], [(0, 3), (2, None)])


def test_the_count_of_starts_begins_again_when_the_host_resets_it():
    async def body(root):
        await spawn_subagent(root, sleep)
        root.reset_started()
        await trio.sleep(1)
        await spawn_subagent(root, sleep)

    started = charts_of(history_of(body, Limits(tree=1)))["Started"]
    assert (started.counts, started.limits) == ([(0, 1), (1, 0), (2, 1)], [(0, 1)])


def test_a_peak_that_lasted_no_time_is_still_reported():
    async def body(root):
        for _ in range(3):
            start_subagent(root, sleep, 0)

    assert charts_of(history_of(body))["Live"].peak == 3


def test_each_pool_and_the_total_are_charted_against_their_limits():
    async def body(root):
        for model, seconds in ("a/x", 3), ("a/y", 2), ("b/z", 1), (None, 1):
            start_subagent(root, sleep, seconds, model=model)

    found = charts_of(history_of(body, capacity=Capacity(total=2, providers={"a": 1})))
    pool, total = found["Permits: a/*"], found["Permits in all"]
    assert (pool.counts, pool.queued, pool.limits) == ([(0, 1), (5, 0)], [(0, 1), (3, 0)], [(0, 1)])
    assert (total.counts, total.limits) == ([(0, 2), (2, 1), (5, 0)], [(0, 2)])
    assert found["Permits: no model"].counts == [(1, 1), (2, 0)]


def test_spending_is_charted_against_the_budget():
    async def body(root):
        for _ in range(3):
            await trio.sleep(1)
            root.charge(usd=0.1, tokens=5)

    found = charts_of(history_of(body, budget=Budget(usd=1, tokens=99)))
    dollars, tokens = found["Dollars spent"], found["Tokens spent"]
    assert (dollars.counts, dollars.limits) == ([(1, 0.1), (2, 0.2), (3, 0.3)], [(0, 1)])
    assert (tokens.peak, tokens.limits) == (15, [(0, 99)])
