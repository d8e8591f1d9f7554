import math

import pytest
import trio

from nursery_guard import open_session
from nursery_guard.quota import Rate, open_quota
from tests.helpers import scheduled
from tests.policy.quota.helpers import Traffic, assert_idle, in_trees


async def traffic_under(rates, requests):
    async with open_quota(rates) as quota, open_session() as root:
        traffic = Traffic(quota)
        await traffic.ask_in_order(root, requests)
        assert_idle(quota)
    return traffic


@scheduled
async def test_concurrent_binds_all_the_trees_that_share_the_quota():
    async with open_quota({"acme": Rate(concurrent=2)}) as quota:
        traffic = Traffic(quota)
        await in_trees(6, lambda root: traffic.ask(root, seconds=1))
    assert traffic.times == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("rate", "times"),
    [
        (Rate(requests_per_minute=60), [0, 1, 2, 3, 4, 5]),
        (Rate(requests_per_minute=6), [0, 10, 20, 30, 40, 50]),
        (Rate(requests_per_minute=300), [0, 0, 0, 0, 0, 0.2]),
        (Rate(requests_per_minute=60, burst=3), [0, 0, 0, 1, 2, 3]),
        (Rate(tokens_per_minute=12_000), [0, 0, 0.5, 1, 1.5, 2]),
        (Rate(tokens_per_minute=12_000, requests_per_minute=60), [0, 1, 2, 3, 4, 5]),
        (Rate(), [0] * 6),
    ],
)
@scheduled(count=2)
async def test_a_burst_goes_at_once_and_the_rest_at_the_rate(rate, times):
    traffic = await traffic_under({"acme": rate}, [{"tokens": 100}] * 6)
    assert traffic.times == times


@scheduled(count=1)
async def test_a_quiet_spell_saves_up_no_more_than_the_burst():
    async with open_quota({"acme": Rate(requests_per_minute=120)}) as quota, open_session() as root:
        traffic = Traffic(quota)
        await traffic.ask(root)
        await trio.sleep(1000)
        await traffic.ask_in_order(root, [{}] * 4)
    assert traffic.times == [0, 1000, 1000, 1000.5, 1001]


@scheduled
async def test_a_request_larger_than_the_burst_passes_in_its_turn_and_is_paid_off():
    sizes = [50, 1000, 10, 10]
    requests = [{"tokens": tokens, "label": index + 1} for index, tokens in enumerate(sizes)]
    traffic = await traffic_under({"acme": Rate(tokens_per_minute=6000)}, requests)
    assert (traffic.labels, traffic.times) == ([1, 2, 3, 4], [0, 0.5, 9.6, 9.7])


@pytest.mark.parametrize(
    ("refund", "charged", "second_at"),
    [(False, 200, 10), (True, 200, 2), (True, 0, 1), (False, 2000, 20), (True, 2000, 20)],
)
@scheduled(count=1)
async def test_charges_settle_the_estimate(refund, charged, second_at):
    first = {"tokens": 1000, "seconds": 1, "charge": {"tokens": charged}}
    rate = Rate(tokens_per_minute=6000, refund=refund)
    traffic = await traffic_under({"acme": rate}, [first, {"tokens": 100}])
    assert traffic.times == [0, second_at]


@scheduled(count=1)
async def test_requests_with_no_estimate_keep_to_a_token_rate_too():
    requests = [{"seconds": 1, "charge": {"tokens": 500}}] * 5
    traffic = await traffic_under({"acme": Rate(tokens_per_minute=6000)}, requests)
    assert traffic.times == [0, 5, 10, 15, 20]


@scheduled
async def test_a_model_has_its_own_rate_else_its_providers_else_none():
    rates = {"acme": Rate(concurrent=1), "acme/big": Rate(concurrent=2)}
    models = ["acme/a", "acme/b", *["acme/big"] * 3, *["other/x"] * 3]
    traffic = await traffic_under(rates, [{"model": model, "seconds": 1} for model in models])
    assert sorted(model for model, time in traffic.began if time == 1) == ["acme/b", "acme/big"]
    assert max(traffic.times) == 1


@scheduled
async def test_nobody_waits_behind_the_line_of_another_rate():
    rates = {"slow": Rate(requests_per_minute=1), "quick": Rate(requests_per_minute=60)}
    traffic = await traffic_under(rates, [{"model": "slow/a"}] * 3 + [{"model": "quick/a"}] * 3)
    assert [time for model, time in traffic.began if model == "quick/a"] == [0, 1, 2]


@scheduled
async def test_a_cancelled_waiter_blocks_nobody():
    async with open_quota({"acme": Rate(tokens_per_minute=600, burst=10)}) as quota:
        traffic = Traffic(quota)

        async def give_up(session):
            with trio.move_on_after(2):
                await traffic.ask(session, tokens=100)

        async with open_session() as root:
            await traffic.ask(root, tokens=100)
            root.start_soon(give_up, root)
            await trio.sleep(1)
            await traffic.ask(root, tokens=10)
        assert traffic.times == [0, 2]
        assert_idle(quota)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"concurrent": 0}, ValueError),
        ({"concurrent": 1.5}, TypeError),
        ({"requests_per_minute": -1}, ValueError),
        ({"requests_per_minute": "60"}, TypeError),
        ({"tokens_per_minute": math.nan}, ValueError),
        ({"tokens_per_minute": True}, TypeError),
        ({"burst": 0}, ValueError),
        ({"burst": math.inf}, ValueError),
        ({"refund": 1}, TypeError),
    ],
)
def test_a_bad_rate_names_its_setting(settings, error):
    with pytest.raises(error, match=f"^{next(iter(settings))} must"):
        Rate(**settings)
