import gc
import weakref

import pytest
import trio

from nursery_guard import Budget, BudgetExhaustedError, Capacity, open_session
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard.events import LeaseChanged
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import run_seeded
from tests.helpers import of_kind, scheduled
from tests.policy.quota.helpers import Meter, Traffic, ask_until_answered, in_trees


async def traffic_under(capacity, models):
    """Each request is made by a root of its own, with no quota."""
    traffic, models = Traffic(None), list(models)
    await in_trees(
        len(models), lambda root: traffic.ask(root, models.pop(), seconds=1), capacity=capacity
    )
    return traffic


@pytest.mark.parametrize(
    ("settings", "peak"),
    [
        ({"providers": {"acme": 2}}, 2),
        ({"providers": {"acme": 2}, "models": {"acme/big": 1}}, 3),
        ({}, 10),
        ({"total": 4}, 4),
        ({"default": None}, 12),
    ],
)
@scheduled(count=2)
async def test_the_pools_bind_requests_across_trees(settings, peak):
    traffic = await traffic_under(Capacity(**settings), ["acme/big", "acme/small"] * 6)
    assert (traffic.peak, len(traffic.began)) == (peak, 12)


@scheduled(count=2)
async def test_with_no_capacity_there_is_no_bound():
    assert (await traffic_under(None, ["acme/big"] * 12)).peak == 12


@scheduled
async def test_a_full_pool_holds_up_no_other():
    traffic = await traffic_under(Capacity(default=1, total=2), ["slow/a"] * 5 + ["quick/a"] * 2)
    assert [time for model, time in traffic.began if model == "quick/a"] == [0, 1]


@scheduled
async def test_a_resize_applies_to_those_who_wait():
    async def resize():
        await trio.sleep(0.5)
        capacity.resize(providers={"acme": 3})
        await trio.sleep(0.25)
        capacity.resize(providers={"acme": 1})

    capacity = Capacity(default=1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(resize)
        traffic = await traffic_under(capacity, ["acme/big"] * 5)
    assert traffic.times == [0, 0.5, 0.5, 1.5, 2.5]


@scheduled
async def test_a_pause_of_the_capacity_holds_back_those_already_in_line():
    async def pause():
        await trio.sleep(0.5)
        capacity.pause("acme", 10)

    capacity = Capacity(default=2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pause)
        traffic = await traffic_under(capacity, ["acme/big"] * 4)
    assert traffic.times[:3] == [0, 0, 10.5]
    assert 10.5 < traffic.times[3] < 11


@pytest.mark.parametrize(("rates", "seconds"), [({}, 4), ({"acme": Rate(concurrent=4)}, 1)])
@scheduled(count=2)
async def test_a_quota_replaces_the_pool_only_of_a_model_that_it_has_a_rate_for(rates, seconds):
    async def ask(root):
        async with QueuedRequest(root, "acme/big", [quota._gate]).attempt():
            await trio.sleep(1)

    async with open_quota(rates) as quota:
        await in_trees(4, ask, capacity=Capacity(default=1))
    assert trio.current_time() == seconds


@scheduled(count=1)
async def test_events_name_the_pool():
    seen, capacity = [], Capacity(providers={"acme": 2})
    async with open_session(capacity=capacity, observers=[seen.append]) as root:
        await Traffic(None).ask(root)
    assert {(event.rate, event.concurrent) for event in of_kind(seen, LeaseChanged)} == {
        ("acme/*", 2)
    }


@scheduled(count=1)
async def test_only_a_last_turn_overdraws_a_soft_budget():
    async with open_session(budget=Budget(usd=1)) as root:
        root.charge(usd=1)
        async with QueuedRequest(root, "acme/big").attempt(overdraw=True):
            root.charge(usd=1)
        with pytest.raises(BudgetExhaustedError):
            await Traffic(None).ask(root)


async def test_the_gate_starts_no_task_and_keeps_no_capacity_alive():
    class Spawns(trio.abc.Instrument):
        def task_spawned(self, task):
            spawned.append(task)

    async def use(capacity):
        async with open_quota() as quota, open_session(capacity=capacity) as root:
            trio.lowlevel.add_instrument(Spawns())
            await Traffic(None).ask(root)
            await Traffic(quota).ask(root)
        return weakref.ref(capacity)

    spawned = []
    capacity = await use(Capacity())
    assert spawned == []
    gc.collect()
    assert capacity() is None


def test_a_capacity_carries_no_pace_into_another_trio_run():
    async def run(meter):
        await in_trees(1, lambda root: ask_until_answered(root, meter), capacity=capacity)
        return trio.current_time()

    capacity = Capacity()
    assert run_seeded(run, Meter(1, burst=0), seed=0) > 60
    assert run_seeded(run, Meter(60, burst=1), seed=0) < 2
