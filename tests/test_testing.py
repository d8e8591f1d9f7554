import re
import subprocess
import sys

import pytest
import trio

from nursery_guard import open_session, start_monitor, start_subagent
from nursery_guard.testing import (
    DeadlockDetected,
    assert_no_leaks,
    detect_deadlock,
    run_seeded,
    run_seeds,
    trees,
)
from tests.helpers import forever, scheduled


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


def test_the_failing_seed_is_reported_and_fails_again():
    async def fragile():
        assert await race() != (1, 2, 0)

    with pytest.raises(AssertionError) as caught:
        run_seeds(fragile)
    seed = int(re.search(r"seed=(\d+)", caught.value.__notes__[0])[1])
    assert run_seeded(race, seed=seed) == (1, 2, 0)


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


def test_only_the_strategies_need_hypothesis(monkeypatch):
    code = "import sys; sys.modules['hypothesis'] = None; import nursery_guard.testing"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[testing\]"'):
        trees()
