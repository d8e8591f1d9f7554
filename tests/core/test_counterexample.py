"""One semaphore for the tree deadlocks. The same trees finish here."""

import contextlib

import pytest
import trio
import trio.testing
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from nursery_guard import Limits, SpawnRefusedError, open_session, spawn_subagent
from nursery_guard.testing import (
    DeadlockDetected,
    NaiveSupervisor,
    assert_no_leaks,
    run_seeded,
    run_seeds,
    trees,
    two_parents,
)


def test_the_classic_case_deadlocks_there():
    for seed in range(10):
        with pytest.raises(DeadlockDetected, match="in spawn"):
            run_seeded(two_parents, NaiveSupervisor(2).spawn, "root", seed=seed)


def test_one_slot_more_is_enough_for_it_there():
    naive = NaiveSupervisor(3)
    assert run_seeded(two_parents, naive.spawn, "root", seed=0) == ["L2", "L2", "L3", "L3"]
    assert naive.describe_waits() == []


async def test_the_naive_supervisor_says_who_waits_for_whom():
    naive = NaiveSupervisor(2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(two_parents, naive.spawn, "root")
        await trio.testing.wait_all_tasks_blocked()
        assert naive.describe_waits() == [
            "root waits for root.1 and root.2",
            "root.1 holds a slot, and waits for root.1.1",
            "root.1.1 waits for a slot, held by root.1 and root.2",
            "root.2 holds a slot, and waits for root.2.1",
            "root.2.1 waits for a slot, held by root.1 and root.2",
        ]
        nursery.cancel_scope.cancel()
    assert naive.describe_waits() == []


def test_the_classic_case_completes_here():
    async def scenario():
        async with open_session(Limits(breadth=2)) as root:
            return await two_parents(spawn_subagent, root)

    assert run_seeds(scenario, count=20) == [["L2", "L2", "L3", "L3"]] * 20


async def fan_out(session, spawn, node, visited):
    """Work, then delegate to all the children at once, or do the work of those refused."""

    async def delegate(child):
        with contextlib.suppress(SpawnRefusedError):
            return await spawn(session, fan_out, spawn, child, visited)
        return await fan_out(session, spawn, child, visited)

    visited.append(node)
    await trio.sleep(1)
    async with trio.open_nursery() as nursery:
        for child in node.children:
            nursery.start_soon(delegate, child)


def shape(node):
    return [shape(child) for child in node.children]


def size(node):
    return 1 + sum(map(size, node.children))


def height(node):
    return 1 + max(map(height, node.children), default=0)


def deadlocks_naively(tree, cap=2):
    try:
        run_seeded(fan_out, "root", NaiveSupervisor(cap).spawn, tree, [], seed=0)
    except DeadlockDetected:
        return True
    return False


def finishes_here(tree, cap=2, seed=0):
    async def scenario():
        visited = []
        async with open_session(Limits(breadth=cap)) as root:
            await fan_out(root, spawn_subagent, tree, visited)
        assert_no_leaks(root)
        return len(visited)

    return run_seeded(scenario, seed=seed) == size(tree)


@pytest.mark.integration
def test_hypothesis_finds_the_deadlock_and_shrinks_it_to_the_classic_case():
    # Three levels, since a plain chain of four is a smaller deadlock still.
    def is_counterexample(tree):
        return height(tree) <= 3 and deadlocks_naively(tree)

    search = settings(max_examples=2000, phases=[Phase.generate, Phase.shrink])
    smallest = find(trees(max_nodes=8), is_counterexample, settings=search)
    assert shape(smallest) == [[[]], [[]]]
    assert finishes_here(smallest)


@given(trees(), st.integers(1, 3), st.integers(0, 1000))
def test_the_same_trees_all_finish_here(tree, cap, seed):
    assert finishes_here(tree, cap, seed)
