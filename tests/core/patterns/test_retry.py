import itertools

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    DepthLimitError,
    Limits,
    SubagentCancelledError,
    SubagentConcurrencyError,
    SubagentTimeoutError,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.patterns import Retry, map_subagents, retry_subagent
from nursery_guard.testing import run_seeded
from tests.helpers import fail, forever, of_kind, scheduled, sleep, slow_cleanup


async def succeed_at(session, attempt):
    if session.run < attempt:
        raise ConnectionError(f"attempt {session.run}")
    return session


@scheduled
async def test_each_attempt_is_a_run_of_one_session_and_shows_in_the_trace(log):
    seen = []
    async with open_session(Limits(tree=1, depth=2), id="r", observers=[seen.append]) as root:
        session = await retry_subagent(root, succeed_at, 3)
    assert (session.id, session.run, session.name) == ("r.1", 3, "succeed_at")
    assert [each.error for each in of_kind(seen, events.Ended)] == [
        "ConnectionError: attempt 1",
        "ConnectionError: attempt 2",
        None,
    ]
    assert log.records == []


@scheduled(count=2)
async def test_the_last_error_is_raised_as_itself_with_no_delay_after_it():
    async with open_session() as root:
        with pytest.raises(ConnectionError, match="attempt 2"):
            await retry_subagent(root, succeed_at, 9, retry=Retry(2, delay=1))
    assert 1 <= trio.current_time() <= 1.5


async def delays_of_two_trees():
    delays = []
    for _ in range(2):
        seen = []
        async with open_session(observers=[seen.append]) as root:
            await retry_subagent(root, succeed_at, 5, retry=Retry(5, delay=1))
        times = [each.time for each in of_kind(seen, events.Admitted)]
        delays.append([later - earlier for earlier, later in itertools.pairwise(times)])
    return delays


def test_the_delay_doubles_with_jitter_that_a_seed_repeats():
    first, second = run_seeded(delays_of_two_trees, seed=0)
    for delay, other, least in zip(first, second, [1, 2, 4, 8], strict=True):
        assert least <= delay <= 1.5 * least
        assert delay != other
    assert run_seeded(delays_of_two_trees, seed=0) == [first, second]


@scheduled(count=1)
async def test_a_great_many_attempts_do_not_overflow_the_delay():
    async with open_session() as root:
        session = await retry_subagent(root, succeed_at, 1100, retry=Retry(1100, delay=0))
    assert session.run == 1100


@scheduled(count=2)
async def test_later_attempts_take_the_models_in_turn_and_stay_on_the_last():
    seen = []
    async with open_session(observers=[seen.append]) as root:
        await retry_subagent(root, succeed_at, 4, model="a", retry=Retry(4, models=["b", "c"]))
        await retry_subagent(root, succeed_at, 2, model="d")
    assert "".join(each.model for each in of_kind(seen, events.Admitted)) == "abccdd"


@pytest.mark.parametrize("clock", ["timeout", "stale_after", "first_heartbeat"])
@scheduled(count=2)
async def test_a_timeout_is_retried_with_fresh_clocks(clock):
    async with open_session() as root:
        with pytest.raises(SubagentTimeoutError):
            await retry_subagent(root, forever, retry=Retry(delay=0), **{clock: 2})
    assert trio.current_time() == 6


@scheduled
async def test_the_last_attempts_children_are_gone_before_the_next():
    async def lead(session):
        if session.run == 2:
            return trio.current_time(), session.statistics().live
        start_subagent(session, slow_cleanup, 3)
        return await fail(session, ConnectionError(), after=1)

    async with open_session() as root:
        assert await retry_subagent(root, lead, retry=Retry(delay=0)) == (4, 1)


@scheduled
async def test_during_the_delay_nobody_holds_a_permit_and_the_caller_is_not_silent():
    async def caller(session):
        await retry_subagent(session, succeed_at, 2, retry=Retry(delay=10))

    capacity = Capacity(total=1)
    async with open_session(capacity=capacity, stale_after=1) as root:
        child = start_subagent(root, caller)
        await trio.sleep(5)
        assert (capacity.statistics().in_use, root.statistics().live) == (0, 1)
        await child.result()


@scheduled
async def test_an_attempt_waits_for_a_slot_that_another_took_and_loses_no_attempt():
    async def intrude():
        await trio.sleep(0.1)
        await spawn_subagent(root, sleep, 60)

    async with open_session(Limits(breadth=1)) as root:
        root.start_soon(intrude)
        session = await retry_subagent(root, succeed_at, 2, retry=Retry(2))
        assert (session.run, trio.current_time()) == (2, 60.1)


@pytest.mark.parametrize(("patience", "ends_at"), [(60, 21), (2, 12)])
@scheduled
async def test_a_map_elsewhere_leaves_a_live_slot_for_the_next_attempt(patience, ends_at):
    async def flaky(session):
        await sleep(session, 1)
        await succeed_at(session, 2)

    async def retrier(session):
        with trio.move_on_after(patience):
            await retry_subagent(session, flaky, retry=Retry(delay=10))
        await trio.sleep(60)

    async with open_session(Limits(live=3)) as root:
        child = start_subagent(root, retrier)
        await trio.sleep(0.5)
        await map_subagents(root, sleep, [10, 10])
        assert ends_at - 1 < trio.current_time() <= ends_at
        await child.result()


@scheduled(count=2)
async def test_a_live_slot_that_a_plain_start_took_is_not_waited_for():
    async def retrier(session):
        await retry_subagent(session, succeed_at, 2)

    async with open_session(Limits(live=2)) as root:
        child = start_subagent(root, retrier)
        await trio.sleep(0.1)
        start_subagent(root, sleep, 60)
        with pytest.raises(SubagentConcurrencyError, match="None of them is yours") as caught:
            await child.result()
    assert str(caught.value.__cause__) == "attempt 1"


@scheduled(count=2)
async def test_many_calls_queue_for_the_slots_without_a_refusal():
    seen = []
    async with open_session(Limits(breadth=2), observers=[seen.append]) as root:
        for _ in range(20):
            root.start_soon(retry_subagent, root, sleep)
    assert (trio.current_time(), of_kind(seen, events.Refused)) == (10, [])


def crowded(retryable):
    counts = {"running": 1, "limit": 1}
    return SubagentConcurrencyError(gate="live", spawner_id="x", retryable=retryable, **counts)


@pytest.mark.parametrize(
    ("error", "on", "attempts"),
    [
        (KeyError(), LookupError, 3),
        (KeyError(), (OSError, ValueError), 1),
        (SubagentTimeoutError("slow"), OSError, 1),
        (SubagentCancelledError("cancelled"), Exception, 1),
        (DepthLimitError(spawner_id="x", depth=1, limit=1), Exception, 1),
        (crowded(retryable=False), Exception, 1),
        (crowded(retryable=True), Exception, 3),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [KeyError()])]), KeyError, 3),
        (ExceptionGroup("", [KeyError(), OSError()]), KeyError, 1),
        (ExceptionGroup("", [KeyError(), crowded(retryable=False)]), Exception, 1),
    ],
)
@scheduled(count=1)
async def test_which_errors_are_retried(error, on, attempts):
    seen = []
    async with open_session(observers=[seen.append]) as root:
        with pytest.raises(type(error)) as caught:
            await retry_subagent(root, fail, error, retry=Retry(on=on))
    assert (caught.value, len(of_kind(seen, events.Admitted))) == (error, attempts)


@scheduled(count=2)
async def test_an_attempt_that_is_cancelled_is_the_last():
    async def resign(session):
        session.cancel()

    async with open_session() as root:
        with pytest.raises(SubagentCancelledError):
            await retry_subagent(root, resign)
    assert trio.current_time() == 0


@scheduled(count=2)
async def test_one_budget_covers_all_attempts_and_its_refusal_keeps_the_error_before_it():
    async def spend(session):
        session.charge(usd=1)
        await succeed_at(session, 9)

    async with open_session() as root:
        with pytest.raises(BudgetExhaustedError) as caught:
            await retry_subagent(root, spend, retry=Retry(9), budget=Budget(usd=2))
    assert str(caught.value.__cause__) == "attempt 2"


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"attempts": 0}, ValueError, "attempts must be at least 1"),
        ({"attempts": 2.0}, TypeError, "attempts must be an integer"),
        ({"on": KeyboardInterrupt}, TypeError, "on must be an Exception class"),
        ({"on": [OSError]}, TypeError, "on must be an Exception class"),
        ({"delay": -1}, ValueError, "delay must be 0 or more"),
        ({"delay": float("inf")}, ValueError, "delay must be finite"),
        ({"models": "acme/large"}, TypeError, "models must be a list"),
        ({"models": None}, TypeError, "models must be a list"),
        ({"models": [""]}, ValueError, "each of models"),
    ],
)
def test_a_faulty_policy_is_refused(fields, kind, words):
    with pytest.raises(kind, match=words):
        Retry(**fields)
