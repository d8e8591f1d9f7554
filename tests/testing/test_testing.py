import dataclasses
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import trio
from hypothesis import given, settings

from nursery_guard import (
    Budget,
    events,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard.quota import open_quota
from nursery_guard.testing import (
    DeadlockDetected,
    Fault,
    Node,
    assert_no_leaks,
    detect_deadlock,
    play,
    run_seeded,
    run_seeds,
    trees,
)
from tests.helpers import fail, forever, of_kind, scheduled


async def race():
    order = []

    async def note(number):
        order.append(number)

    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(note, number)
    return tuple(order)


def test_seeds_reach_every_order_and_replay():
    orders = run_seeds(race, count=40)
    assert len(set(orders)) == 6
    assert run_seeds(race, count=40) == orders


@pytest.mark.parametrize("run_other", [trio.run, lambda scenario: run_seeded(scenario, seed=99)])
def test_a_run_in_another_thread_works_and_leaves_the_seeds_order_alone(run_other):
    async def scenario(disturb):
        if disturb:
            with ThreadPoolExecutor() as pool:
                assert sorted(pool.submit(run_other, race).result()) == [0, 1, 2]
        return await race()

    generator = trio._core._run._r
    assert run_seeds(scenario, True, count=10) == run_seeds(scenario, False, count=10)
    assert trio._core._run._r is generator


def test_a_seeded_run_inside_another_is_refused():
    async def scenario():
        with pytest.raises(RuntimeError, match="inside another"):
            run_seeded(race, seed=1)

    run_seeded(scenario, seed=0)


def test_the_failing_seed_is_reported_and_fails_again():
    async def fragile():
        assert await race() != (1, 2, 0)

    with pytest.raises(AssertionError) as caught:
        run_seeds(fragile)
    seed = int(re.search(r"seed=(\d+)", caught.value.__notes__[0])[1])
    assert run_seeded(race, seed=seed) == (1, 2, 0)


def test_an_exception_that_takes_no_note_still_comes_out():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    with pytest.raises(Frozen):
        run_seeded(fail, None, Frozen(), seed=0)


def test_a_ctrl_c_that_is_pending_at_the_end_comes_out_bare():
    @trio.lowlevel.enable_ki_protection
    async def pressed_late():
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run_seeded(pressed_late, seed=0)


def test_a_long_sleep_is_no_deadlock():
    assert run_seeded(trio.sleep, 365 * 86400, seed=0) is None


def test_a_deadlock_behind_a_shield_is_reported_too():
    async def stuck():
        with trio.CancelScope(shield=True):
            await trio.Event().wait()

    with pytest.raises(DeadlockDetected, match="in stuck"):
        run_seeded(stuck, seed=0)


async def test_the_detector_refuses_a_real_clock():
    with pytest.raises(RuntimeError, match="MockClock"):
        await detect_deadlock().__aenter__()


def test_a_scheduler_that_cannot_be_steered_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING")
    with pytest.raises(RuntimeError, match="cannot steer the scheduler of trio"):
        run_seeded(race, seed=0)


@scheduled(count=1)
async def test_the_leak_check_says_what_is_held():
    async with open_session() as root:
        start_subagent(root, forever)
        start_monitor(root, forever)
        with pytest.raises(AssertionError, match="slots in the tree: 1, monitors: 1"):
            assert_no_leaks(root)
        root.cancel()


@pytest.mark.integration
def test_only_the_strategies_need_hypothesis(monkeypatch):
    code = "import sys; sys.modules['hypothesis'] = None; import nursery_guard.testing"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[testing\]"'):
        trees()


@scheduled(count=1)
async def test_the_leak_check_sees_a_hold_in_the_trees_budget_or_a_subtrees():
    async def leak(session):
        never_left = session.expense(usd=1)
        await never_left.__aenter__()
        with pytest.raises(AssertionError, match="request's hold: 1"):
            assert_no_leaks(session.root)
        with pytest.raises(AssertionError, match="request's hold: 2"):
            assert_no_leaks(session.root, of_the_subtree)
        await never_left.__aexit__(None, None, None)

    of_the_subtree = Budget(usd=3)
    async with open_session(budget=Budget(usd=5)) as root:
        await spawn_subagent(root, leak, budget=of_the_subtree)
    assert_no_leaks(root, of_the_subtree)
    with pytest.raises(TypeError, match="a Budget or a Quota"):
        assert_no_leaks(root, root)


@scheduled(count=1)
async def test_the_leak_check_sees_a_hold_in_a_budget_that_play_made():
    async with open_session() as root:
        await play(root, Node((Node(start="background", work=2, usd=1, budget=5),)))
        await trio.sleep(1)
        with pytest.raises(AssertionError, match="request's hold: 1"):
            assert_no_leaks(root)
    assert_no_leaks(root)


@scheduled(count=1)
async def test_the_leak_check_sees_a_lease_from_a_quota_or_from_the_capacity():
    async with open_quota(usd=5) as quota, open_session() as root:
        async with quota.request(root, "acme/big", usd=1):
            with pytest.raises(AssertionError, match="leases: 1, quotas with dollars set aside: 1"):
                assert_no_leaks(root, quota)
        async with QueuedRequest(root, "acme/big").attempt_costing(None, None):
            with pytest.raises(AssertionError, match=r"still held: leases: 1$"):
                assert_no_leaks(root)
    assert_no_leaks(root, quota)


@settings(max_examples=10)
@given(trees(max_nodes=4))
def test_patterns_messages_and_spending_are_generated_only_on_request(tree):
    extras = [field for field in attrs.fields(Node) if field.kw_only]
    for node in (tree, *tree.children):
        assert [getattr(node, field.name) for field in extras] == [each.default for each in extras]


@pytest.mark.parametrize(
    ("pattern", "attempts", "ends"),
    [
        (None, 3, "failed failed completed completed"),
        ("map", 1, "failed cancelled"),
        ("map_with_exceptions", 2, "failed failed completed"),
        ("race", 3, "failed failed completed cancelled"),
    ],
)
@scheduled(count=1)
async def test_play_acts_out_each_pattern(pattern, attempts, ends):
    seen = []
    children = Node(fault=Fault("raise"), attempts=attempts), Node(work=9)
    async with open_session(observers=[seen.append]) as root:
        await play(root, Node(children, pattern=pattern))
    assert [each.state for each in of_kind(seen, events.Ended)] == ends.split()


@pytest.mark.parametrize(
    "make", [lambda: Fault("timeout"), lambda: Node(start="later"), lambda: Node(pattern="all")]
)
def test_a_misspelt_kind_is_refused_and_not_played_as_another(make):
    with pytest.raises(ValueError, match="must be in"):
        make()
