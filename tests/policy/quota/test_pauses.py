import itertools

import pytest
import trio

from nursery_guard import Capacity, open_session
from nursery_guard._policy.quota.quota_request import MOST_REFUSALS, QueuedRequest
from nursery_guard.quota import open_quota
from nursery_guard.testing import run_seeded
from tests.helpers import scheduled
from tests.policy.quota.helpers import Meter, Traffic, ask_until_answered, in_trees


async def times_after_a_pause(seconds=10):
    async with open_quota() as quota:
        traffic = Traffic(quota)
        quota.pause("acme", seconds)
        quota.pause("acme", 1)
        await in_trees(30, traffic.ask)
    return traffic.times


def test_traffic_resumes_at_jittered_gaps_that_shrink():
    times = run_seeded(times_after_a_pause, seed=0)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[0] == 10
    assert min(gaps) > 0
    assert sum(gaps[-5:]) < sum(gaps[:5]) / 2
    assert gaps != sorted(gaps, reverse=True)


def test_the_jitter_is_the_same_in_a_replay():
    assert run_seeded(times_after_a_pause, seed=3) == run_seeded(times_after_a_pause, seed=3)


@scheduled
async def test_a_pause_holds_back_its_provider_alone():
    async with open_quota() as quota, open_session() as root:
        traffic = Traffic(quota)
        quota.pause("acme", 10)
        await traffic.ask_in_order(root, [{"model": "acme/small"}, {"model": "other/small"}])
    assert traffic.began == [("other/small", 0), ("acme/small", 10)]


@pytest.mark.parametrize("retry_after", [False, True])
@pytest.mark.parametrize(("per_minute", "burst"), [(3, 3), (20, 3), (300, 5), (1200, 20)])
@scheduled(count=1)
async def test_the_pace_finds_a_limit_that_nobody_configured(per_minute, burst, retry_after):
    meter = Meter(per_minute, burst, retry_after)
    assert all(await in_trees(40, lambda root: ask_until_answered(root, meter)))
    at_the_limit = (40 - burst) * 60 / per_minute
    assert meter.accepted[-1] < 1.2 * at_the_limit + 4
    assert meter.refused < (140 if per_minute == 3 else 60)


@scheduled(count=1)
async def test_a_client_that_only_calls_pause_adapts_too():
    async def ask(root):
        while True:
            async with quota.request(root, "acme/big"):
                await trio.sleep(0.02)
                retry_after = meter.admit()
            if retry_after is None:
                return
            quota.pause("acme", retry_after)

    meter = Meter(300, 5, retry_after=True)
    async with open_quota() as quota:
        await in_trees(100, ask)
    assert trio.current_time() < 30
    assert meter.refused < 110


@pytest.mark.parametrize("retry_after", [False, True])
@pytest.mark.parametrize(
    ("per_minute", "burst", "seconds", "refusals"),
    [(300, 1, 60, 200), (300, 5, 60, 200), (20, 1, 600, 600)],
)
@scheduled(count=1)
async def test_trees_that_share_no_capacity_do_not_resend_in_step(
    retry_after, per_minute, burst, seconds, refusals
):
    async def tree():
        async with open_session(capacity=Capacity()) as root:
            assert await ask_until_answered(root, meter)

    meter = Meter(per_minute, burst, retry_after)
    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(tree)
    assert trio.current_time() < seconds
    assert meter.refused < refusals


@scheduled(count=1)
async def test_the_pace_recovers_when_the_limit_is_lifted():
    async def lift():
        await trio.sleep(30)
        meter.per_minute = meter.burst = 1e6

    meter = Meter(60, 2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lift)
        assert all(await in_trees(150, lambda root: ask_until_answered(root, meter)))
    assert trio.current_time() < 60  # at the old limit, it would take 150


@scheduled(count=1)
async def test_the_pace_is_dropped_after_a_calm_minute():
    async with open_quota() as quota:
        traffic = Traffic(quota)
        quota.pause("acme", 1)
        await trio.sleep(62)
        await in_trees(20, traffic.ask)
    assert traffic.times == [62] * 20


@scheduled(count=1)
async def test_a_lone_request_that_is_always_refused_ends_after_eight_attempts():
    meter = Meter(1, burst=0)
    assert await in_trees(1, lambda root: ask_until_answered(root, meter)) == [False]
    assert (meter.refused, trio.current_time()) == (8, pytest.approx(63.5 + 8 * 0.02))


@scheduled(count=2)
async def test_a_whole_line_that_is_always_refused_ends_about_as_soon():
    meter = Meter(1, burst=0)
    assert not any(await in_trees(40, lambda root: ask_until_answered(root, meter)))
    assert trio.current_time() < 120
    assert meter.refused < 100


@scheduled(count=1)
async def test_a_retry_after_of_nothing_does_not_use_up_the_attempts_at_once():
    async with open_session() as root:
        place, again = QueuedRequest(root, "acme/big"), True
        while again:
            async with place.attempt():
                again = place.rate_limited(0)
    assert trio.current_time() > 60


@scheduled(count=1)
async def test_nobody_gives_up_while_a_long_request_fills_the_providers_one_slot():
    async def ask(root):
        place = QueuedRequest(root, "acme/big")
        while True:
            async with place.attempt():
                if not busy:
                    busy.append(root)
                    await trio.sleep(300)
                    return busy.pop() is root
                if not place.rate_limited(None):
                    return False

    busy = []
    assert await in_trees(4, ask) == [True] * 4


@scheduled(count=1)
async def test_a_request_that_is_always_refused_ends_although_others_pass():
    async def keep_asking(session):
        while True:
            await Traffic(None).ask(session, seconds=500)

    async with open_session() as root:
        root.start_soon(keep_asking, root)
        root.start_soon(keep_asking, root)
        await trio.sleep(1)
        meter = Meter(1, burst=0)
        assert not await ask_until_answered(root, meter)
        assert meter.refused <= MOST_REFUSALS
        root.cancel()


@pytest.mark.parametrize("with_quota", [False, True])
@scheduled(count=1)
async def test_a_429_pauses_the_capacity_and_the_quota(with_quota):
    capacity = Capacity()
    async with open_quota() as quota, open_session(capacity=capacity) as root:
        place = QueuedRequest(root, "acme/big", [quota._gate] if with_quota else [])
        async with place.attempt():
            assert place.rate_limited(86_400)
        assert capacity.paused_until("acme") == 120
        assert ("acme" in quota.statistics().paused) == with_quota


@scheduled(count=1)
async def test_a_429_pauses_every_quota_over_its_request():
    async with open_quota() as inner, open_quota() as outer, open_session() as root:
        place = QueuedRequest(root, "acme/big", [inner._gate, outer._gate])
        async with place.attempt():
            place.rate_limited(10)
        assert inner.statistics().paused == outer.statistics().paused == {"acme"}
