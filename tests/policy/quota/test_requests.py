import asyncio
import gc
import math
import sys
from decimal import Decimal

import pytest
import trio

from nursery_guard import (
    Budget,
    Capacity,
    DeadlockError,
    SubagentTimeoutError,
    aio,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.events import LeaseChanged
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import assert_no_leaks
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import of_kind, scheduled, sleep
from tests.policy.quota.helpers import Meter, Traffic, ask_until_answered, assert_idle

ONE_AT_A_TIME = {"acme": Rate(concurrent=1)}


@scheduled
async def test_a_waiter_keeps_its_permit_and_is_not_silent():
    capacity = Capacity(total=1)
    async with open_quota() as quota, open_session(capacity=capacity) as root:
        quota.pause("acme", 100)
        waiter = start_subagent(root, Traffic(quota).ask, stale_after=5)
        await trio.sleep(50)
        assert capacity.statistics().pools[None].holders == (waiter.id,)
        await waiter.result()
        assert trio.current_time() == 100


@scheduled
async def test_a_waiters_timeout_runs_on():
    async with open_quota() as quota, open_session() as root:
        quota.pause("acme", 100)
        with pytest.raises(SubagentTimeoutError):
            await spawn_subagent(root, Traffic(quota).ask, timeout=5)
        assert trio.current_time() == 5
        assert_idle(quota)


@scheduled
async def test_parents_that_ask_and_then_delegate_finish_with_one_permit_and_one_lease():
    async def agent(session):
        await traffic.ask(session, seconds=1)
        if session.depth < 3:
            children = [start_subagent(session, agent) for _ in range(2)]
            for child in children:
                await child.result()
            await traffic.ask(session, seconds=1)

    async with open_quota(ONE_AT_A_TIME) as quota, open_session(capacity=Capacity(total=1)) as root:
        traffic = Traffic(quota)
        await agent(root)
    assert traffic.times == list(range(10))


async def second_request(session, quota):
    await Traffic(quota).ask(session, "other/model")


async def wait_for_a_child(session, quota):
    await spawn_subagent(session, sleep)


async def own_wait(session, quota):
    async with session.waiting():
        pass


@pytest.mark.parametrize("action", [second_request, wait_for_a_child, own_wait])
@scheduled(count=1)
async def test_a_lease_holder_may_wait_only_for_the_provider(action):
    async with open_quota(ONE_AT_A_TIME) as quota, open_session() as root:
        with pytest.raises(DeadlockError):
            async with quota.request(root, "acme/big"):
                await action(root, quota)
        assert_idle(quota)


@scheduled
async def test_a_subagent_started_inside_a_request_is_not_inside_it():
    async def child(session):
        await traffic.ask(session, charge={"usd": 2})

    async with open_quota(ONE_AT_A_TIME) as quota, open_session() as root:
        traffic = Traffic(quota)
        async with quota.request(root, "acme/big"):
            started = start_subagent(root, child)
            await trio.sleep(1)
        await started.result()
    assert (traffic.times, quota.statistics().spent) == ([1], 2)


@scheduled
async def test_observers_see_each_lease_and_who_made_room_for_it():
    async def child(session, delay):
        await trio.sleep(delay)
        await traffic.ask(session, seconds=2, tokens=30, charge={"tokens": 20})

    seen, rate = [], Rate(concurrent=1, tokens_per_minute=6000, refund=True)
    async with open_quota({"acme": rate}) as quota, open_session(observers=[seen.append]) as root:
        traffic = Traffic(quota)
        first, second = (start_subagent(root, child, delay).id for delay in (0, 1))
    leases = of_kind(seen, LeaseChanged)
    assert [(e.time, e.session_id, e.lease, e.tokens, e.taken_from) for e in leases] == [
        (0, first, "held", 30, None),
        (1, second, "queued", 30, None),
        (2, first, "free", 20, None),
        (2, second, "held", 30, first),
        (4, second, "free", 20, None),
    ]
    assert {(e.number, e.model, e.rate, e.concurrent, e.tokens_per_minute) for e in leases} == {
        (1, "acme/big", "acme", 1, 6000)
    }


@scheduled(count=1)
async def test_a_waiter_that_gives_up_is_reported_as_free():
    seen = []
    async with open_quota() as quota, open_session(observers=[seen.append]) as root:
        await Traffic(quota).ask(root)
        quota.pause("acme", 10)
        with trio.move_on_after(1):
            await Traffic(quota).ask(root)
    assert [(event.number, event.lease) for event in of_kind(seen, LeaseChanged)] == [
        (1, "held"),
        (1, "free"),
        (2, "queued"),
        (2, "free"),
    ]


@scheduled(count=1)
async def test_statistics_show_holders_waiters_dollars_and_pauses():
    async def child(session, delay):
        await trio.sleep(delay)
        async with quota.request(session, "acme/big", usd=0.5):
            session.charge(usd=0.125)
            await trio.sleep(10)

    async with open_quota(ONE_AT_A_TIME, usd=5) as quota, open_session() as root:
        holder, *waiters = (start_subagent(root, child, delay).id for delay in range(3))
        await trio.sleep(5)
        quota.pause("other", 1)
        now = quota.statistics()
    assert (now.usd, now.spent, now.held, now.in_use, now.queued) == (5, 0.125, 0.375, 1, 2)
    assert now.paused == {"other"}
    acme = now.rates["acme"]
    assert (acme.rate, acme.in_use, acme.queued) == (Rate(concurrent=1), 1, 2)
    assert (acme.holders, acme.waiters) == ((holder,), tuple(waiters))
    assert quota.statistics().spent == 0.375


@scheduled
async def test_closing_turns_away_waiters_and_later_requests():
    async with open_session() as root:
        async with open_quota() as quota:
            quota.pause("acme", math.inf)
            waiter = start_subagent(root, Traffic(quota).ask)
            await trio.sleep(1)
        with pytest.raises(RuntimeError, match="the quota 'default' is closed"):
            await waiter.result()
        with pytest.raises(RuntimeError, match="the quota 'default' is closed"):
            await Traffic(quota).ask(root)


async def test_another_thread_is_refused_before_anything_changes():
    async with open_quota() as quota, open_session() as root:
        calls = [
            lambda: quota.pause("acme", 10),
            lambda: quota.request(root, "acme/big"),
            quota.statistics,
            lambda: trio.run(ask_until_answered, root, Meter(60, 1), "acme/big", quota),
        ]
        for call in calls:
            with pytest.raises(RuntimeError, match="only in its own trio thread"):
                await trio.to_thread.run_sync(call)
        assert not quota.statistics().paused
        assert not quota._gate.paces


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda quota, root: quota.request("root", "acme/big"), TypeError, "session"),
        (lambda quota, root: quota.request(root, None), TypeError, "model"),
        (lambda quota, root: quota.request(root, "a", tokens=-1), ValueError, "tokens"),
        (lambda quota, root: quota.request(root, "a", tokens=math.inf), ValueError, "tokens"),
        (lambda quota, root: quota.request(root, "a", usd=math.nan), ValueError, "usd"),
        (lambda quota, root: quota.pause("acme/big", 1), ValueError, "provider"),
        (lambda quota, root: quota.pause("acme", -1), ValueError, "seconds"),
        (lambda quota, root: open_quota({"acme": 2}), TypeError, r"rates\['acme'\]"),
        (lambda quota, root: open_quota([Rate()]), TypeError, "rates"),
        (lambda quota, root: open_quota(usd="1"), TypeError, "usd"),
        (lambda quota, root: open_quota(lease=0), ValueError, "lease"),
        (lambda quota, root: open_quota(name=""), ValueError, "name"),
        (lambda quota, root: open_quota(store=""), ValueError, "store"),
        (lambda quota, root: open_quota(store=6379), TypeError, "store"),
    ],
)
async def test_a_bad_argument_is_named(call, error, name):
    async with open_quota() as quota, open_session() as root:
        with pytest.raises(error, match=f"^{name} must"):
            call(quota, root)


@scheduled(count=1)
async def test_an_estimate_may_be_any_kind_of_number():
    rates = {"acme": Rate(tokens_per_minute=600)}
    async with open_quota(rates, usd=Decimal(1)) as quota, open_session() as root:
        traffic = Traffic(quota)
        await traffic.ask_in_order(root, [{"tokens": 79 / 4, "usd": Decimal("0.1")}] * 2)
    assert traffic.times == [0, 2]


@pytest.mark.parametrize("store", [None, "quota.db"])
def test_under_asyncio_the_error_names_the_way_that_works(store, tmp_path):
    async def main(path):
        with pytest.raises(RuntimeError, match=r"needs trio.*aio\.enter"):
            async with open_quota(store=path):
                pass
        async with aio.enter(open_quota(store=path, name="survey")) as quota:
            return repr(quota)

    assert asyncio.run(main(store and tmp_path / store)) == "<Quota 'survey'>"


def check_ctrl_c(every):
    async def scenario(facts):
        # Trio keeps a weak set of generators, and Python drops a Ctrl-C in that set's callback.
        note, kept = sys.get_asyncgen_hooks().firstiter, facts.setdefault("generators", [])
        sys.set_asyncgen_hooks(firstiter=lambda each: (kept.append(each), note(each)))
        facts["budget"] = budget = Budget(usd=10)
        rates = {"acme": Rate(concurrent=1, requests_per_minute=60)}
        async with open_quota(rates, usd=10) as facts["quota"]:
            traffic = Traffic(facts["quota"])
            async with open_session(budget=budget, capacity=Capacity()) as facts["root"]:
                root = facts["root"]
                start_subagent(root, traffic.ask)
                start_subagent(root, ask_until_answered, Meter(60, 1), "other/a", traffic.quota)
                await traffic.ask(root, seconds=1, charge={"usd": 1})
                traffic.quota.pause("acme", 1)
        await trio.lowlevel.checkpoint()

    def check(facts):
        if "quota" in facts:
            assert_idle(facts["quota"])
        if "root" in facts:
            assert_no_leaks(facts["root"])
            assert facts["budget"].held.usd == 0

    gc.disable()  # Python drops a KeyboardInterrupt that strikes a weak reference's callback
    try:
        assert interrupt_everywhere(scenario, check, every=every) > 20
    finally:
        gc.enable()


def test_ctrl_c_leaks_no_lease_and_no_hold():
    check_ctrl_c(every=40)


@pytest.mark.long
def test_ctrl_c_leaks_nothing_at_any_call():
    check_ctrl_c(every=1)
