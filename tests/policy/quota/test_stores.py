"""What holds for both kinds of store. Two quotas in one process stand for two processes."""

import contextlib
import itertools
import time

import pytest
import trio

from nursery_guard import BudgetExhaustedError, open_session, start_subagent
from nursery_guard._policy.quota.backend import StoreLost
from nursery_guard._policy.quota.quota import store_at
from nursery_guard.quota import QuotaError, Rate, open_quota
from tests.policy.quota.helpers import Traffic, in_trees, until

ONE_AT_A_TIME = {"acme": Rate(concurrent=1)}


async def test_spending_outlives_a_run_and_a_later_run_may_raise_the_cap(store):
    async with open_quota(store=store, usd=1) as quota, open_session() as root:
        await Traffic(quota).ask(root, charge={"usd": 1})
    async with open_quota(store=store, usd=1) as quota, open_session() as root:
        with pytest.raises(BudgetExhaustedError, match="1 of 1 dollars"):
            await Traffic(quota).ask(root)
    async with open_quota(ONE_AT_A_TIME, store=store, usd=2) as quota, open_session() as root:
        await Traffic(quota).ask(root, charge={"usd": 0.5})
    assert quota.statistics().spent == 1.5
    async with open_quota(store=store, name="another ü", usd=1) as quota:
        assert quota.statistics().spent == 0


@pytest.mark.integration
async def test_a_disagreement_says_what_differs_and_harms_nobody(store):
    async with open_quota(ONE_AT_A_TIME, store=store, usd=1) as quota, open_session() as root:
        with pytest.raises(QuotaError) as caught:
            async with open_quota({"acme": Rate(concurrent=3)}, store=store):
                pass
        await Traffic(quota).ask(root)
    assert "rates['acme'].concurrent is 1 there and 3 here" in caught.value.message
    assert "usd is 1 there and not set here" in caught.value.message
    assert "s3cret" not in caught.value.message


@pytest.mark.integration
async def test_runs_that_have_ended_leave_no_record_to_slow_later_ones(store):
    for _ in range(3):
        async with open_quota(store=store) as quota, open_session() as root:
            await Traffic(quota).ask(root, charge={"usd": 0.25})
            with pytest.raises(QuotaError, match="other settings"):
                async with open_quota(store=store, usd=1):
                    pass
    [state] = (await store_at(store).read()).values()
    assert (state["processes"], state["spent"]) == ({}, 750_000_000)


def lose_one_answer(monkeypatch, store, *, lease):
    """The store acts on the first message that has this lease, but its answer never comes."""
    backend = type(store_at(store))
    real_connect, lost = backend.connect, []

    @contextlib.asynccontextmanager
    async def connect(self, name):
        async def apply(message):
            answer = await real_apply(message)
            if message["lease"] == lease and not lost:
                lost.append(message)
                raise StoreLost("the answer was lost")
            return answer

        async with real_connect(self, name) as real_apply:
            yield apply

    monkeypatch.setattr(backend, "connect", connect)


async def test_a_failed_open_does_not_hold_off_other_settings(store, monkeypatch):
    lose_one_answer(monkeypatch, store, lease=30)
    with pytest.raises(QuotaError, match="the answer was lost"):
        async with open_quota(store=store, usd=1):
            pass
    async with open_quota(store=store, usd=2) as quota:
        assert quota.statistics().usd == 2


async def test_a_last_message_that_is_sent_again_is_counted_once(store, monkeypatch):
    lose_one_answer(monkeypatch, store, lease=0)
    async with open_session() as root, open_quota(store=store) as quota:
        await Traffic(quota).ask(root, charge={"usd": 1})
    async with open_quota(store=store) as quota:
        assert quota.statistics().spent == 1


async def test_the_same_numbers_written_otherwise_agree(store):
    first = {"a": Rate(requests_per_minute=60), "b": Rate(burst=0.1)}
    second = {"b": Rate(burst=0.1), "a": Rate(requests_per_minute=60.0)}
    async with (
        open_quota(first, store=store, usd=1),
        open_quota(second, store=store, usd=1.0) as it,
    ):
        assert it.statistics().usd == 1


async def test_a_pause_is_shared(store):
    async with open_quota(store=store) as first, open_quota(store=store) as second:
        began = trio.current_time()
        first.pause("acme", 0.3)
        await until(lambda: first._gate.state["pauses"])
        traffic = Traffic(second)
        await in_trees(2, traffic.ask)
    assert began + 0.3 <= traffic.times[0] < traffic.times[1] - 0.1


@pytest.mark.integration
async def test_a_refund_soon_reaches_a_waiter_in_another_process(store):
    rates = {"acme": Rate(tokens_per_minute=60, refund=True)}
    async with (
        open_quota(rates, store=store) as first,
        open_quota(rates, store=store) as second,
        open_session() as root,
    ):
        async with first.request(root, "acme/big", tokens=1000):
            waiter = start_subagent(root, Traffic(second).ask)
            await trio.sleep(0.2)
        with trio.fail_after(0.7):
            await waiter.result()


async def test_statistics_count_the_other_processes(store):
    async with (
        open_quota(ONE_AT_A_TIME, store=store, lease=1.5) as first,
        open_quota(ONE_AT_A_TIME, store=store) as second,
        open_session() as root,
        first.request(root, "acme/big", usd=0.75),
    ):
        root.charge(usd=0.25)
        other = start_subagent(root, Traffic(second).ask)
        await until(lambda: second.statistics().spent and first.statistics().queued)
        seen = second.statistics()
    assert (seen.in_use, seen.queued, seen.spent, seen.held) == (1, 1, 0.25, 0.5)
    assert (seen.rates["acme"].holders, seen.rates["acme"].waiters) == ((), (other.id,))


async def test_an_error_in_the_block_comes_out_as_it_is(store):
    with pytest.raises(LookupError):
        async with open_quota(store=store):
            raise LookupError


async def test_a_cancelled_run_reports_its_spending_and_frees_its_lease(store):
    with trio.CancelScope() as scope:
        async with (
            open_quota(ONE_AT_A_TIME, store=store) as quota,
            open_session() as root,
            quota.request(root, "acme/big"),
        ):
            scope.cancel()
            try:
                await trio.sleep_forever()
            finally:
                root.charge(usd=0.5)
    assert scope.cancelled_caught
    async with open_quota(store=store) as quota:
        assert (quota.statistics().spent, quota.statistics().in_use) == (0.5, 0)


async def test_a_cancel_at_any_moment_of_opening_leaves_nothing_in_the_store(store):
    class CancelAfter(trio.abc.Instrument):
        def after_task_step(self, task):
            if next(steps_taken) == moment:
                scope.cancel()

    for moment in itertools.count():
        steps_taken, instrument, was_open = itertools.count(), CancelAfter(), False
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument)
            async with open_quota(store=store, usd=moment):  # a process left behind would disagree
                was_open = not scope.cancel_called
        trio.lowlevel.remove_instrument(instrument)
        if was_open:
            break
    assert moment > 3


async def test_an_absurd_charge_does_not_damage_the_store(store):
    rates = {"acme": Rate(tokens_per_minute=1000)}
    async with open_quota(rates, store=store) as quota, open_session() as root:
        await Traffic(quota).ask(root, charge={"usd": 1e308, "tokens": 10**308})
    async with open_quota(store=store, usd=1e6) as quota, open_session() as root:
        with pytest.raises(BudgetExhaustedError):
            await Traffic(quota).ask(root, "\udc80/odd")


@pytest.mark.integration
async def test_the_lease_of_a_long_request_is_renewed(store):
    async def ask(root):
        async with (
            open_quota(ONE_AT_A_TIME, store=store, lease=1.5) as quota,
            quota.request(root, "acme/big"),
        ):
            began.append(time.monotonic())
            await trio.sleep(4)

    began = []
    await in_trees(2, ask)
    assert began[1] - began[0] >= 4


@pytest.mark.integration
async def test_a_rate_is_shared_and_processes_take_turns(store):
    async def process(_):
        async with open_quota(rates, store=store) as quota, open_session() as root:
            traffic = Traffic(quota, began)
            await traffic.ask_in_order(root, [{"label": root.id}] * 20)

    began, rates = [], {"acme": Rate(requests_per_minute=1200, burst=0.1)}
    await in_trees(2, process)
    assert began[-1][1] - began[0][1] > 1.8
    assert len({label for label, _ in began[:19]}) == 2
