import contextlib
import math
from collections import Counter

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from nursery_guard import (
    Capacity,
    DeadlockError,
    PoolStatistics,
    SubagentCancelledError,
    WaiterCancelledError,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.testing import assert_no_leaks
from tests.helpers import fail, forever, scheduled, sleep, slow_cleanup

now = trio.current_time


class Gauge:
    """Work that records when it began, and how many were at it."""

    def __init__(self):
        self.busy, self.peak, self.began = 0, 0, {}

    async def work(self, session, seconds=1):
        self.began[session.name] = now()
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        try:
            await trio.sleep(seconds)
        finally:
            self.busy -= 1


async def began(jobs, **sizes):
    """When each of `name: (model, seconds)` began, if they are all started at 0."""
    gauge = Gauge()
    async with open_session(capacity=Capacity(**sizes)) as root:
        for name, (model, seconds) in jobs.items():
            start_subagent(root, gauge.work, seconds, name=name, model=model)
    assert_no_leaks(root)
    return gauge.began


def test_one_pool_applies_to_a_model():
    capacity = Capacity(default=3, providers={"p": 2, "free": None}, models={"p/big": 1})
    models = ["p/big", "p/small", "p/a/b", "p", "free/x", "q/x", None]
    assert list(map(capacity.limit_for, models)) == [1, 2, 2, 2, None, 3, None]
    assert Capacity().limit_for("any/model") == 5


@pytest.mark.parametrize(
    ("sizes", "error", "word"),
    [
        ({"total": 0}, ValueError, "^total must"),
        ({"default": 2.5}, TypeError, "^default must"),
        ({"providers": {"p": True}}, TypeError, r"providers\['p'\]"),
        ({"providers": {"p/a": 1}}, ValueError, "^each key of providers must"),
        ({"models": {"": 1}}, ValueError, "models"),
        ({"models": ["p/a"]}, TypeError, "models"),
    ],
)
def test_bad_sizes_are_refused_by_name_and_change_nothing(sizes, error, word):
    with pytest.raises(error, match=word):
        Capacity(**sizes)
    capacity = Capacity(total=2)
    with pytest.raises(error, match=word):
        capacity.resize(**sizes)
    assert capacity.statistics().total == 2


@scheduled
async def test_three_parents_and_six_children_share_a_provider_limit_of_two():
    gauge = Gauge()

    async def parent(session):
        await gauge.work(session)
        for child in [start_subagent(session, gauge.work, model="p/b") for _ in range(2)]:
            await child.result()
        await gauge.work(session)

    async with open_session(capacity=Capacity(providers={"p": 2})) as root:
        parents = [start_subagent(root, parent, model="p/a") for _ in range(3)]
    assert [each.state for each in parents] == ["completed"] * 3
    assert (root.statistics().started, gauge.peak) == (9, 2)
    assert_no_leaks(root)


@scheduled
async def test_a_parent_that_waits_from_two_tasks_gets_one_permit_back():
    gauge, capacity = Gauge(), Capacity(total=1)

    async def parent(session):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(spawn_subagent, session, gauge.work)
        return capacity.statistics()

    async with open_session(id="r", capacity=capacity) as root:
        stats = await spawn_subagent(root, parent)
    assert (gauge.peak, stats.in_use, stats.pools[None].holders) == (1, 1, ("r.1",))
    assert_no_leaks(root)


@scheduled
async def test_a_providers_models_share_its_pool_and_others_are_unaffected():
    jobs = {"a": ("p/a", 1), "b": ("p/b", 1), "c": ("q/a", 1), "d": ("q/a", 1)}
    assert await began(jobs, providers={"p": 1}) == {"a": 0, "b": 1, "c": 0, "d": 0}


@scheduled
async def test_the_default_is_for_each_model_and_the_total_covers_those_with_none():
    jobs = {"a": ("p/a", 1), "b": ("p/a", 1), "c": ("p/b", 2), "d": (None, 1)}
    assert await began(jobs, default=1, total=2) == {"a": 0, "b": 1, "c": 0, "d": 2}


@scheduled
async def test_a_busy_model_does_not_starve_another_models_older_waiter():
    jobs = {"a1": ("p/a", 1), "b": ("p/b", 1), "a2": ("p/a", 1), "a3": ("p/a", 1)}
    assert await began(jobs, total=1) == {"a1": 0, "b": 1, "a2": 2, "a3": 3}


@scheduled(count=30)
async def test_a_release_a_cancel_and_an_arrival_in_one_tick():
    gauge = Gauge()

    async def later(fn):
        await trio.sleep(1)
        fn()

    async with open_session(capacity=Capacity(total=1)) as root:
        _, b, _ = [start_subagent(root, gauge.work, name=name) for name in "ABC"]
        root.start_soon(later, b.cancel)
        root.start_soon(later, lambda: start_subagent(root, gauge.work, name="D"))
    assert gauge.began == {"A": 0, "C": 1, "D": 2}
    assert_no_leaks(root)


@scheduled
async def test_a_waiter_starts_in_the_instant_in_which_the_holder_raises():
    gauge = Gauge()
    async with open_session(capacity=Capacity(total=1)) as root:
        a = start_subagent(root, fail, KeyError())
        b = start_subagent(root, gauge.work, name="B")
        assert (b.state, root.statistics().live) == ("queued", 2)
        with pytest.raises(KeyError):
            await a.result()
    assert gauge.began == {"B": 0}


@scheduled
async def test_an_abort_does_not_wait_for_an_unrelated_holder():
    capacity = Capacity(total=1)

    async def child(session):
        own = start_subagent(session, slow_cleanup, 2)
        try:
            await own.wait()
        finally:
            with trio.CancelScope(shield=True):
                await own.wait()

    async def parent(session):
        async with session.waiting():
            await slow_cleanup(session, 0)

    async with open_session(capacity=capacity) as root:
        aborted = [start_subagent(root, child), start_subagent(root, parent)]
        await wait_all_tasks_blocked()
        start_subagent(root, sleep, 1000)
        for each in aborted:
            each.cancel()
        for each in aborted:
            await each.wait()
        assert now() == 2
    assert_no_leaks(root)


@scheduled
async def test_cleanup_that_waits_for_its_own_child_takes_the_permit_over_the_limit():
    capacity = Capacity(total=1)

    async def idle(session):
        async with session.waiting():
            await slow_cleanup(session, 2)

    async def child(session):
        own = start_subagent(session, idle)
        try:
            await own.wait()
        finally:
            with trio.CancelScope(shield=True):
                await own.wait()
                session.heartbeat(capacity.statistics().in_use)

    async with open_session(capacity=capacity) as root:
        aborted = start_subagent(root, child)
        await wait_all_tasks_blocked()
        start_subagent(root, sleep, 1000)
        aborted.cancel()
        await aborted.wait()
        assert (now(), aborted.partial) == (2, 2)


@pytest.mark.parametrize(("deadline_inside", "resumes"), [(False, 1), (True, 10)])
@scheduled
async def test_a_cancelled_wait_beats_the_cap_and_one_that_ends_does_not(deadline_inside, resumes):
    gauge = Gauge()

    async def impatient(session):
        with trio.move_on_after(100 if deadline_inside else 1):
            async with session.waiting():
                await trio.sleep(1 if deadline_inside else 100)
        await gauge.work(session, 20)

    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, impatient)
        start_subagent(root, sleep, 10)
        start_subagent(root, gauge.work, name="last")
        await trio.sleep(5)
        assert child.state == ("waiting" if deadline_inside else "running")
    assert gauge.began == {"impatient": resumes, "last": resumes + 20}


@scheduled
async def test_cancelling_the_queueing_after_a_wait_also_takes_the_permit():
    async def impatient(session):
        with trio.move_on_after(3):
            async with session.waiting():
                await trio.sleep(1)
            raise AssertionError("the cancellation was swallowed")
        return now(), session.capacity.statistics().in_use, session.parent.children[0].state

    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, impatient)
        start_subagent(root, sleep, 10)
        assert await child.result() == (3, 2, "running")


@scheduled
async def test_a_new_wait_withdraws_the_request_and_lets_its_task_go_on():
    async def second_wait(session):
        await trio.sleep(2)
        async with session.waiting():
            await trio.sleep(1)

    async def child(session):
        session.start_soon(second_wait, session)
        async with session.waiting():
            await trio.sleep(1)
        return now()

    async with open_session(capacity=Capacity(total=1)) as root:
        first = start_subagent(root, child)
        start_subagent(root, sleep, 10)
        assert await first.result() == 2


@scheduled
async def test_a_wait_on_an_ended_child_keeps_the_permit():
    async def parent(session):
        child = start_subagent(session, sleep)
        await child.wait()
        start_subagent(session.root, sleep, 10)
        await child.result()
        return now()

    async with open_session(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, parent) == 1


@scheduled
async def test_a_wait_gives_up_the_callers_permit_and_not_the_parent_arguments():
    async def child(session):
        return await spawn_subagent(session.root, sleep, 1, "done")

    async with open_session(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, child) == "done"


@scheduled
async def test_a_nested_roots_waits_count_for_the_session_around_it():
    capacity = Capacity(total=1)

    async def host(session):
        async with open_session(capacity=capacity) as inner:
            await spawn_subagent(inner, sleep)
            start_subagent(inner, sleep)
        return now(), capacity.statistics().pools[None].holders

    async with open_session(id="r", capacity=capacity) as root:
        assert await spawn_subagent(root, host) == (2, ("r.1",))
    assert_no_leaks(root)


@scheduled
async def test_a_function_that_has_returned_holds_none_and_nor_does_a_monitor():
    async def parent(session):
        start_monitor(session, forever)
        start_subagent(session, sleep)

    async with open_session(capacity=Capacity(total=1)) as root:
        await spawn_subagent(root, parent)
    assert now() == 1


@scheduled
async def test_a_resumed_run_queues_once_the_one_before_has_ended_in_its_own_place():
    gauge = Gauge()
    async with open_session(capacity=Capacity(total=2)) as root:
        first = start_subagent(root, gauge.work, 5, name="first")
        resume_subagent(root, first, gauge.work, name="again")
        start_subagent(root, gauge.work, 9, name="other")
    assert gauge.began == {"first": 0, "other": 0, "again": 5}


@scheduled
async def test_a_pause_covers_every_model_of_the_provider_and_is_never_shortened():
    gauge, capacity = Gauge(), Capacity(total=2, models={"p/own": 1})
    async with open_session(capacity=capacity) as root:
        capacity.pause("p", 10)
        for model in ("p/own", "p/other", "q/x"):
            start_subagent(root, gauge.work, name=model, model=model)
        await trio.sleep(5)
        capacity.pause("p", 10)
        capacity.pause("p", 1)
        await capacity.unpaused("q/x")
        assert (now(), capacity.statistics().paused) == (5, {"p"})
        await capacity.unpaused("p/any")
        assert (now(), capacity.statistics().paused) == (15, set())
    assert gauge.began == {"q/x": 0, "p/own": 15, "p/other": 15}


def test_the_rest_of_a_pause_applies_in_the_next_trio_run(monkeypatch):
    async def pause():
        capacity.pause("over", 1)
        capacity.pause("p", 1000)
        capacity.pause("nearly over", 400.99)
        await trio.sleep(400)

    async def start():
        async with open_session(capacity=capacity) as root:
            assert capacity.statistics().paused == {"p", "nearly over"}
            await spawn_subagent(root, sleep, 0, model="p/a")
        return trio.current_time()

    monkeypatch.setattr("time.monotonic", lambda: 5)
    capacity = Capacity()
    trio.run(pause, clock=trio.testing.MockClock(autojump_threshold=0))
    assert 500 < trio.run(start, clock=trio.testing.MockClock(autojump_threshold=0)) <= 600
    assert capacity.statistics().paused == set()


@scheduled
async def test_resizing_serves_at_once_stops_nobody_and_moves_holders_to_their_new_pool():
    capacity = Capacity(default=1, total=9)
    async with open_session(id="r", capacity=capacity) as root:
        for model in ("p/a", "p/a", "p/b", "p/a"):
            start_subagent(root, sleep, 10, model=model)
        capacity.resize(default=2)
        assert capacity.statistics().pools["p/a"].holders == ("r.1", "r.2")
        capacity.resize(providers={"p": 1})
        stats = capacity.statistics()
        assert (stats.total, stats.in_use, stats.queued) == (9, 3, 1)
        holders = ("r.1", "r.2", "r.3")
        assert stats.pools == {"p/*": PoolStatistics(limit=1, in_use=3, queued=1, holders=holders)}
    assert now() == 20
    assert capacity.statistics().pools == {}


@scheduled
async def test_cancelling_waiters_takes_one_models_or_all_and_leaves_holders():
    capacity = Capacity(providers={"p": 1})

    async def borrow():
        with pytest.raises(WaiterCancelledError, match=r"^The wait for a permit was cancelled\.$"):
            async with capacity.permit("p/b"):
                pass

    async with open_session(capacity=capacity) as root:
        holder, a, b = [start_subagent(root, sleep, model=m) for m in ("p/a", "p/a", "p/b")]
        root.start_soon(borrow)
        await wait_all_tasks_blocked()
        capacity.cancel_waiters("p/a")
        with pytest.raises(WaiterCancelledError, match="waited for a permit") as caught:
            await a.result()
        assert isinstance(caught.value, SubagentCancelledError)
        assert (a.state, b.state) == ("cancelled", "queued")
        capacity.cancel_waiters()
        assert capacity.statistics().queued == 0
    assert (holder.state, b.state, root.statistics().started) == ("completed", "cancelled", 1)
    assert_no_leaks(root)


@scheduled
async def test_one_capacity_serves_several_trees():
    gauge, capacity = Gauge(), Capacity(total=2)

    async def tree():
        async with open_session(capacity=capacity) as root:
            for _ in range(3):
                start_subagent(root, gauge.work)

    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(tree)
    assert (gauge.peak, now()) == (2, 3)


@scheduled
async def test_a_second_capacity_bounds_the_requests_of_one_session():
    gauge, requests = Gauge(), Capacity(total=2)

    async def request(session):
        async with requests.permit("p/a"):
            await gauge.work(session)

    async def child(session):
        for _ in range(6):
            session.start_soon(request, session)
        with trio.move_on_after(0.5):
            await request(session)

    async with open_session(capacity=Capacity(total=1)) as root:
        await spawn_subagent(root, child)
    assert (gauge.peak, requests.statistics().in_use, requests.statistics().queued) == (2, 0, 0)


@scheduled
async def test_a_permit_that_could_wait_for_itself_is_refused():
    capacity, outcomes = Capacity(total=1), Counter()

    async def attempt(session):
        try:
            async with capacity.permit(None):
                outcomes["got"] += 1
        except DeadlockError:
            outcomes["refused"] += 1

    async def while_waiting(session):
        async with session.waiting():
            await attempt(session)

    async with open_session(capacity=capacity) as root:
        await spawn_subagent(root, attempt)
        async with capacity.permit(None):
            await attempt(root)
        assert outcomes == {"refused": 2}
        await spawn_subagent(root, while_waiting)
        assert outcomes["got"] == 1
    assert_no_leaks(root)


async def test_misuse_names_the_argument():
    capacity = Capacity()
    for name, call in [
        ("model", lambda: capacity.limit_for(1)),
        ("model", lambda: capacity.permit(1)),
        ("model", lambda: capacity.cancel_waiters(1)),
        ("provider", lambda: capacity.pause(1, 1)),
        ("seconds", lambda: capacity.pause("p", "1")),
    ]:
        with pytest.raises(TypeError, match=f"^{name} must be"):
            call()
    with pytest.raises(TypeError, match=r"^model must be"):
        await capacity.unpaused(None)
    assert capacity.statistics().paused == set()


def test_a_later_change_to_the_callers_mapping_changes_no_limit():
    models = {"p/a": 1}
    capacity = Capacity(models=models)
    models["p/a"] = 9
    assert capacity.limit_for("p/a") == 1


@scheduled(count=1)
async def test_a_permit_and_the_wait_for_a_pause_are_checkpoints_even_with_nothing_to_wait_for():
    capacity = Capacity()
    with assert_checkpoints():
        await capacity.unpaused("p/a")
    for _ in range(2):
        with assert_checkpoints():
            async with capacity.permit("p/a"):
                pass


@scheduled(count=1)
async def test_a_permit_is_held_in_the_name_of_the_session_or_else_of_the_task():
    capacity = Capacity()

    async def holders():
        async with capacity.permit(None):
            return capacity.statistics().pools[None].holders

    assert await holders() == (trio.lowlevel.current_task().name,)
    async with open_session(id="r"):
        assert await holders() == ("r",)


@scheduled
async def test_a_session_keeps_its_own_permit_while_it_holds_one_of_another_capacity():
    async def child(session):
        async with Capacity().permit(None):
            return session.capacity.statistics().in_use

    async with open_session(capacity=Capacity()) as root:
        assert await spawn_subagent(root, child) == 1


async def wait_a_while(session, seconds, after=0):
    await trio.sleep(after)
    async with session.waiting():
        await trio.sleep(seconds)
    session.heartbeat(now())


@scheduled
async def test_a_session_counts_as_waiting_for_as_long_as_it_borrows_from_its_own_capacity():
    async def borrower(session):
        session.start_soon(wait_a_while, session, 2)
        await trio.sleep(1)
        async with session.capacity.permit(None):
            await trio.sleep(5)

    async with open_session(capacity=Capacity(total=2)) as root:
        child = start_subagent(root, borrower)
        await trio.sleep(3)
        assert (child.state, root.capacity.statistics().in_use) == ("waiting", 1)


@scheduled
async def test_a_cancelled_waiter_leaves_the_queue_at_once_and_takes_no_permit():
    async with open_session(capacity=Capacity(total=1)) as root:
        _, waiter = [start_subagent(root, sleep) for _ in range(2)]
        waiter.cancel()
        stats = root.capacity.statistics()
        assert (stats.in_use, stats.queued) == (1, 0)


@scheduled
async def test_a_shielded_session_that_is_queueing_after_a_wait_gets_its_permit_when_cancelled():
    async def shielded(session):
        with trio.CancelScope(shield=True):
            await wait_a_while(session, 1)

    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, shielded)
        start_subagent(root, sleep, 1000)
        await trio.sleep(2)
        child.cancel()
    assert child.partial == 2


@pytest.mark.parametrize("nested", [False, True])
@scheduled
async def test_an_interrupt_that_ends_a_wait_does_not_queue_for_the_permit(nested):
    async def interrupted(session):
        with contextlib.suppress(SystemExit):
            if nested:
                async with open_session() as inner:
                    start_subagent(inner, fail, SystemExit(), 1)
            else:
                async with session.waiting():
                    await fail(session, SystemExit(), 1)
        return now()

    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, interrupted)
        start_subagent(root, sleep, 1000)
        assert await child.result() == 1


@scheduled
async def test_a_nested_root_with_nothing_to_wait_for_leaves_the_permit_alone():
    async def host(session):
        async with open_session():
            pass
        return now()

    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, host)
        start_subagent(root, sleep, 10)
        assert await child.result() == 0


@pytest.mark.parametrize(("wait", "goes_on"), [(1, 5), (7, 7)])
@scheduled
async def test_once_the_function_has_ended_its_helpers_queue_for_no_permit(wait, goes_on):
    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, sleep, 5)
        child.session.start_soon(wait_a_while, child.session, wait)
        start_subagent(root, sleep, 100)
    assert child.partial == goes_on


@scheduled
async def test_a_queued_run_stays_queued_through_a_helpers_wait_and_both_go_on_together():
    async def helper(session):
        await trio.sleep(1)
        async with session.waiting():
            pass
        session.heartbeat(now())

    async with open_session(capacity=Capacity(total=1)) as root:
        start_subagent(root, sleep, 10)
        child = start_subagent(root, sleep, 5)
        child.session.start_soon(helper, child.session)
        await trio.sleep(2)
        assert child.state == "queued"
    assert (child.partial, now()) == (10, 15)


@scheduled
async def test_a_resumed_run_needs_a_permit_like_any_other():
    gauge = Gauge()
    async with open_session(capacity=Capacity(total=1)) as root:
        first = start_subagent(root, gauge.work, name="first")
        resume_subagent(root, first, gauge.work, name="again")
        start_subagent(root, gauge.work, name="other")
    assert (gauge.peak, now()) == (1, 3)


@scheduled(count=1)
async def test_another_queue_can_follow_the_limits_and_pauses(log):
    capacity, totals = Capacity(total=3, providers={"p": 1}), []
    capacity.on_resize(lambda: 1 / 0)
    capacity.on_resize(lambda: totals.append(capacity.total))
    capacity.resize(total=4)
    capacity.pause("p", 5)
    assert (totals, len(log.errors())) == ([4], 1)
    assert [capacity.pool_for(model) for model in ("p/a", "q/a", None)] == ["p/*", "q/a", None]
    assert (capacity.paused_until("p"), capacity.paused_until("q")) == (5, -math.inf)
    with pytest.raises(TypeError, match=r"^fn must be a function"):
        capacity.on_resize(None)
    with pytest.raises(TypeError, match=r"^model must be a str"):
        capacity.pool_for(1)
