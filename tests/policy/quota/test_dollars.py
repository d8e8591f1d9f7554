import contextlib
import functools

import pytest
import trio

from nursery_guard import Budget, BudgetExhaustedError, open_session
from nursery_guard.events import Refused
from nursery_guard.quota import Rate, open_quota
from tests.helpers import of_kind, scheduled
from tests.policy.quota.helpers import Traffic, assert_idle, in_trees


async def spend(traffic, count, *, budget=None, **request):
    async def ask(root):
        with contextlib.suppress(BudgetExhaustedError):
            await traffic.ask(root, seconds=1, **request)

    await in_trees(count, ask, budget=budget)
    assert_idle(traffic.quota)


@scheduled(count=3)
async def test_a_cap_is_spent_exactly():
    async with open_quota(usd=1) as quota:
        traffic = Traffic(quota)
        await spend(traffic, 30, usd=0.05, charge={"usd": 0.05})
    assert (traffic.times, quota.statistics().spent) == ([0] * 20, 1)


@scheduled(count=1)
async def test_past_the_cap_a_request_is_refused_and_the_quota_is_named():
    seen = []
    async with (
        open_quota(name="survey", usd=1) as quota,
        open_session(observers=[seen.append]) as root,
    ):
        await Traffic(quota).ask(root, usd=5, charge={"usd": 1.5})
        with pytest.raises(BudgetExhaustedError, match="the quota 'survey'") as caught:
            await Traffic(quota).ask(root)
    assert (caught.value.used, caught.value.limit, caught.value.budget_of) == (1.5, 1, None)
    assert [event.message for event in of_kind(seen, Refused)] == [caught.value.message]


@scheduled
async def test_a_dear_request_is_not_overtaken_by_cheap_ones():
    sizes = {"first": 0.5, "dear": 0.9, "cheap": 0.1}
    requests = [
        {"model": f"{name}/a", "label": name, "usd": usd, "seconds": 1}
        for name, usd in sizes.items()
    ]
    async with open_quota(usd=1) as quota, open_session() as root:
        traffic = Traffic(quota)
        await traffic.ask_in_order(root, requests)
    assert dict(traffic.began) == {"first": 0, "dear": 1, "cheap": 1}


@scheduled
async def test_those_in_line_for_a_rate_hold_none_of_the_cap():
    requests = [{"model": "slow/a", "usd": 0.5}] * 4 + [{"model": "quick/a", "usd": 0.5}]
    async with open_quota({"slow": Rate(requests_per_minute=1)}, usd=1) as quota:
        traffic = Traffic(quota)
        async with open_session() as root:
            await traffic.ask_in_order(root, requests)
    assert ("quick/a", 0) in traffic.began


@pytest.mark.parametrize("limit", ["cap", "budget"])
@pytest.mark.parametrize("cost", [0.02, 0.1, 0.3, 3])
@scheduled(count=1)
async def test_requests_with_no_estimate_overspend_by_less_than_one_request(limit, cost):
    budget = Budget(usd=1) if limit == "budget" else None
    async with open_quota(usd=1 if limit == "cap" else None) as quota:
        await spend(Traffic(quota), 60, budget=budget, charge={"usd": cost})
    assert 1 <= quota.statistics().spent < 1 + cost


@scheduled(count=1)
async def test_a_budget_of_tokens_holds_too():
    budget = Budget(tokens=10_000)
    async with open_quota() as quota:
        await spend(Traffic(quota), 30, budget=budget, charge={"tokens": 1000})
    assert budget.spent.tokens == 10_000


@pytest.mark.parametrize("limit", ["cap", "budget"])
@scheduled(count=1)
async def test_those_who_wait_speed_up_once_requests_prove_cheap(limit):
    budget = Budget(usd=1) if limit == "budget" else None
    async with open_quota(usd=1 if limit == "cap" else None) as quota:
        traffic = Traffic(quota)
        await spend(traffic, 50, budget=budget, charge={"usd": 0.001})
    assert (traffic.times.count(0), len(traffic.times), max(traffic.times)) == (1, 50, 2)


@scheduled(count=1)
async def test_a_request_that_failed_does_not_make_the_next_look_free():
    async with open_quota(usd=1) as quota:
        traffic = Traffic(quota)
        await spend(traffic, 5)
    assert traffic.peak == 1


@scheduled(count=1)
async def test_a_request_never_waits_for_a_reservation():
    async with open_quota() as quota, open_session(budget=Budget(usd=1)) as root:
        with root.reserve(usd=1):
            await Traffic(quota).ask(root, usd=0.5)
    assert trio.current_time() == 0


@scheduled(count=1)
async def test_a_cautious_estimate_refuses_no_reservation():
    async with open_quota() as quota, open_session(budget=Budget(usd=1)) as root:
        root.start_soon(functools.partial(Traffic(quota).ask, root, seconds=2))
        await trio.sleep(1)
        with root.reserve(usd=0.5):
            assert root.budget.held.usd == 1.5


@scheduled(count=1)
async def test_what_a_cancelled_request_charged_counts_and_other_charges_do_not():
    async with open_quota() as quota, open_session() as root:
        root.charge(usd=100)
        with trio.move_on_after(1):
            async with quota.request(root, "acme/big"):
                try:
                    await trio.sleep_forever()
                finally:
                    root.charge(usd=0.25)
    assert quota.statistics().spent == 0.25
