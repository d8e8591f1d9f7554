"""The request gate, in every task order, and with a cancel after every step."""

import contextlib

import pytest
import trio

from nursery_guard import Budget, BudgetExhaustedError, Capacity, open_session, start_subagent
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import assert_no_leaks
from tests.explorer.test_scenarios import LONG, prove
from tests.policy.quota.helpers import Traffic


async def two_requests(cancels, rate=None, *, usd=None, budget=None, capacity=None):
    """The root and a child both ask, and either may be cancelled. Returns who began, and when."""

    async def ask(session, label):
        with contextlib.suppress(BudgetExhaustedError):
            await traffic.ask(session, label=label, seconds=1, usd=1, charge={"usd": 1})

    async with open_quota({"acme": rate} if rate else {}, usd=usd) as quota:
        traffic = Traffic(None if capacity else quota)
        async with open_session(budget=budget, capacity=capacity) as root:
            with trio.CancelScope() as scope:
                cancels += [start_subagent(root, ask, "child").cancel, scope.cancel]
                await trio.lowlevel.checkpoint()  # so that either may come first
                await ask(root, "root")
        assert_no_leaks(root, quota)
    assert traffic.peak <= 1
    return tuple(traffic.began)


@pytest.mark.parametrize(
    "gate",
    [
        lambda: {"rate": Rate(concurrent=1)},
        pytest.param(lambda: {"capacity": Capacity(total=1)}, marks=LONG),
    ],
    ids=["rate", "pool"],
)
def test_one_lease_is_handed_on_whoever_is_cancelled(gate, log):
    outcomes = prove(lambda cancels: two_requests(cancels, **gate()), log)
    assert {(("root", 0), ("child", 1)), (("child", 0), ("root", 1))} <= outcomes
    assert () not in outcomes


def test_a_cancelled_timekeeper_leaves_nobody_asleep(log):
    async def scenario(cancels):
        async with open_quota({"acme": Rate(requests_per_minute=6)}) as quota:
            traffic = Traffic(quota)
            async with open_session() as root:
                await traffic.ask(root, label="first")
                cancels.append(start_subagent(root, traffic.ask).cancel)
                await trio.sleep(1)
                await traffic.ask(root, label="last")
            assert_no_leaks(root, quota)
        return dict(traffic.began)["last"]

    assert prove(scenario, log) == {10, 20}


@pytest.mark.parametrize(
    "limit",
    [pytest.param(lambda: {"usd": 1}, marks=LONG), lambda: {"budget": Budget(usd=1)}],
    ids=["cap", "budget"],
)
def test_the_last_dollar_goes_to_one_request_and_then_to_the_next_if_it_is_cancelled(limit, log):
    outcomes = prove(lambda cancels: two_requests(cancels, **limit()), log)
    assert {(("root", 0),), (("child", 0),), (("child", 0), ("root", 0))} <= outcomes
    assert () not in outcomes


@LONG
def test_a_429_under_one_permit_and_one_lease_hangs_nobody(log):
    async def scenario(cancels):
        refusals, answered = [None], []

        async def ask(session):
            place = QueuedRequest(session, "acme/big")
            while True:
                async with place.attempt():
                    if not refusals:
                        answered.append(session.name)
                        return
                    place.rate_limited(refusals.pop())

        async with open_session(capacity=Capacity(total=1)) as root:
            cancels.append(start_subagent(root, ask, name="child", model="acme/big").cancel)
            await ask(root)
        assert_no_leaks(root)
        return frozenset(answered)

    assert prove(scenario, log) == {frozenset({"root", "child"}), frozenset({"root"})}
