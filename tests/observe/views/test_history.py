import contextlib

import attrs
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from nursery_guard import (
    Capacity,
    Limits,
    SpawnRefusedError,
    events,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.report import chain_lines, summary_lines
from nursery_guard._observe.views.summary import as_data
from nursery_guard._observe.views.tree_drawing import footer, tree_lines
from nursery_guard.approval import status_line
from nursery_guard.testing import InjectedError, faults, play, run_seeded, trees
from tests.helpers import fail, forever, scheduled, sleep
from tests.observe.views import folded, plain


async def spend(session, seconds):
    session.charge(0.25, 100)
    await trio.sleep(seconds)


async def lead(session):
    session.charge(tokens=5)
    start_subagent(session, spend, 10, name="first", model="a/x")
    start_subagent(session, spend, 20, name="second", model="a/x")
    with pytest.raises(SpawnRefusedError):
        start_subagent(session, spend, 1)


@scheduled
async def test_the_tree_the_summary_and_the_chain():
    history, capacity = History(), Capacity(models={"a/x": 1})
    async with open_session(
        Limits(breadth=2), id="r", capacity=capacity, observers=[history]
    ) as root:
        start_monitor(root, forever, name="log\x1b[2J")
        start_subagent(root, sleep, 3, name="aside")
        await spawn_subagent(root, lead)
        with pytest.raises(KeyError):
            await spawn_subagent(root, fail, KeyError("[red]"), 2)
    assert plain(tree_lines(history, 20)) == [
        "root completed 32.0s · subtree 205 tokens, $0.5000",
        "├─ log\\x1b[2J (monitor) cancelled 32.0s",
        "├─ aside completed 3.0s",
        "├─ lead completed 30.0s · 5 tokens · subtree 205 tokens, $0.5000",
        "│  ├─ first completed 10.0s · 100 tokens, $0.2500",
        "│  └─ second completed 30.0s · 100 tokens, $0.2500",
        "└─ fail failed 2.0s KeyError: '[red]'",
    ]
    summary = plain(summary_lines(history))
    assert summary[0] == "Subagents: 4 completed, 1 failed · 1 monitor"
    assert summary[2:7] == [
        "  depth    3 of 5",
        "  tree     5 of 200",
        "  breadth  2 of 2",
        "  live     4 of ∞",
        "  monitors 1 of 3",
    ]
    assert summary[8].startswith("  breadth  1, such as: Breadth limit reached")
    assert summary[-2] == "  a/x: runs 2, queued 10.0s in all, 200 tokens, $0.5000"
    assert plain(chain_lines(history, critical_chain(history)))[1:] == [
        "  root (r) 32.0s  waiting 32.0s",
        "    lead (r.3) 30.0s  waiting 30.0s",
        "      first (r.3.1) 10.0s  running 10.0s · held the permit that second queued for",
        "      second (r.3.2) 30.0s  queued 10.0s, running 20.0s · 20.0s on the chain",
        "    fail (r.4) 2.0s  running 2.0s",
    ]


@scheduled
async def test_a_child_that_nobody_waited_for_is_not_in_the_chain():
    history = History()
    async with open_session(observers=[history]) as root:
        start_subagent(root, sleep, 5)
        await trio.sleep(9)
    assert [row.name for row in critical_chain(history).rows] == ["root"]


@scheduled
async def test_the_footer_follows_the_status_line_and_the_tree_count():
    history = History(whole=False)
    async with open_session(Limits(tree=9), observers=[history]) as root:
        assert footer(history).plain == "9 of 9 starts left"
        start_monitor(root, forever)
        start_subagent(root, sleep)
        never = start_subagent(root, sleep)
        assert footer(history).plain == f"{status_line(root)} · 7 of 9 starts left"
        never.cancel()
        await never.wait()
        assert footer(history).plain == "agents 1/8 · monitors 1/3 · 8 of 9 starts left"
        root.reset_started()
        assert footer(history).plain.endswith("9 of 9 starts left")


@scheduled(count=1)
async def test_a_big_tree_folds_around_what_is_alive_and_a_live_history_stays_small():
    whole, small = History(), History(whole=False)
    async with open_session(Limits(tree=None), observers=[whole, small]) as root:
        start_subagent(root, forever)
        for _ in range(600):
            await spawn_subagent(root, spend, 0)
        lines = plain(tree_lines(small, 5))
        assert lines == plain(tree_lines(whole, 5))
        assert (len(lines), "(+597 folded)" in lines[0]) == (5, True)
        assert "forever running" in lines[1]
        assert len(list(small.rows())) < 210
        root.cancel()
    assert small.roots == []


def admitted(id, parent):
    counts = dict.fromkeys(("parent_run", "depth", "running", "live", "started", "monitors"), 1)
    return events.Admitted(
        session_id=id, parent_id=parent, name=id, model=None, is_monitor=False, time=0, **counts
    )


def test_missing_and_cyclic_parents_are_reported_and_every_row_is_still_shown():
    history = folded(
        admitted("a", "c"),
        admitted("b", "a"),
        admitted("c", "b"),
        admitted("d", "d"),
        events.Charged(session_id="e", model=None, usd=0, tokens=1, time=0),
    )
    assert list(history.faults.values()) == [
        "session 'a' has the parent 'c', which is missing",
        "session 'c' is its own ancestor: the parent links form a cycle",
        "session 'd' is its own ancestor: the parent links form a cycle",
        "session 'e' has events, but its start is missing",
    ]
    assert [row.id for row in history.rows()] == list("abcde")


def test_a_chain_of_any_length_is_cut_into_shallow_trees():
    history = folded(*(admitted(str(n + 1), str(n)) for n in range(5000)))
    assert max(row.level for row in history.rows()) == 32
    assert len(plain(tree_lines(history, 50))) == 50


@settings(max_examples=40)
@given(trees(faults=faults()), st.randoms(use_true_random=False))
def test_a_history_agrees_with_its_tree_and_survives_any_damage(tree, random):
    seen = []

    async def scenario():
        with contextlib.suppress(InjectedError):
            async with open_session(observers=[seen.append]) as root:
                await play(root, tree)
        return root.statistics()

    stats, history = run_seeded(scenario, seed=0), folded(*seen)
    assert (history.faults, history.live, history.started) == ({}, 0, stats.started)
    for row in history.rows():
        spans = sum(end - start for start, end, _ in row.spans(history.now))
        assert spans == pytest.approx(row.end - row.start)

    damaged = [attrs.evolve(e, time=random.random()) for e in random.choices(seen, k=len(seen))]
    for history in folded(*damaged), History(whole=False):
        for event in damaged:
            history(event)
        assert len(plain(tree_lines(history, 6))) <= 6
        assert all(row["running"] >= 0 for row in as_data([history], 0)["sessions"])


def test_a_label_that_every_later_run_repeats_is_cut():
    described = events.Described(session_id="a", time=0, description="x" * 5000)
    history = folded(admitted("a", "r"), described, attrs.evolve(admitted("a", "r"), run=2))
    labels = [each["description"] for each in as_data([history], 0)["sessions"]]
    assert labels == ["x" * 999 + "…"] * 2
