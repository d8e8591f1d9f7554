import math
import pickle

import pytest
import trio

from nursery_guard import (
    Capacity,
    SubagentTimeoutError,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from tests.helpers import forever, scheduled, sleep, slow_cleanup

now = trio.current_time


async def beat(session, times, then=0):
    for count in range(1, times + 1):
        await trio.sleep(30)
        session.heartbeat(f"step {count}")
    await trio.sleep(then)


@scheduled
async def test_a_child_that_beats_and_its_waiting_parent_both_survive():
    async def parent(session):
        await spawn_subagent(session, beat, 20)
        await trio.sleep(59)
        return now()

    async with open_session(stale_after=60) as root:
        assert await spawn_subagent(root, parent) == 659


@scheduled
async def test_only_the_silent_child_stops_and_its_error_has_its_partial_work():
    async def parent(session):
        with pytest.raises(SubagentTimeoutError, match="no sign of life for 60 s") as caught:
            await spawn_subagent(session, beat, 3, math.inf)
        return now(), pickle.loads(pickle.dumps(caught.value)).partial

    async with open_session(stale_after=60) as root:
        assert await spawn_subagent(root, parent) == (150, "step 3")


@scheduled
async def test_the_queue_counts_for_no_clock():
    async with open_session(capacity=Capacity(models={"p/a": 1}), stale_after=60) as root:
        children = [start_subagent(root, sleep, 50, model="p/a", timeout=60) for _ in range(3)]
    assert ([child.state for child in children], now()) == (["completed"] * 3, 150)


@pytest.mark.parametrize("start", [spawn_subagent, start_subagent])
@scheduled
async def test_a_timeout_includes_waits_and_takes_the_subtree(start):
    async def parent(session):
        if start is spawn_subagent:
            await spawn_subagent(session, slow_cleanup, 2)
        start_subagent(session, slow_cleanup, 2)

    async with open_session() as root:
        child = start_subagent(root, parent, timeout=10)
        await trio.sleep(11)
        assert child.state == "stopping"
        child.cancel()
        with pytest.raises(SubagentTimeoutError, match="limit of 10 s"):
            await child.result()
        assert (child.state, now()) == ("timed_out", 12)


@pytest.mark.parametrize(
    ("root_clocks", "own", "beats", "stops"),
    [
        ({"stale_after": 60}, {}, 0, 60),
        ({"stale_after": 60, "first_heartbeat": 100}, {}, 0, 100),
        ({"stale_after": 10, "first_heartbeat": 100}, {}, 1, 40),
        ({"first_heartbeat": 100}, {}, 0, 100),
        ({"first_heartbeat": 100}, {}, 1, None),
        ({"stale_after": 60}, {"stale_after": 5}, 0, 5),
        ({"stale_after": 60, "first_heartbeat": 100}, {"first_heartbeat": None}, 0, 60),
        ({"stale_after": 60, "first_heartbeat": 100}, {"stale_after": None}, 0, None),
        ({"stale_after": 60}, {"timeout": 70}, 2, 70),
        ({}, {"timeout": 0}, 0, 0),
        ({}, {"timeout": 5, "stale_after": 5}, 0, 5),
        ({}, {"timeout": 5, "stale_after": 5, "first_heartbeat": 5}, 0, 5),
    ],
)
@scheduled(count=1)
async def test_which_clock_applies(root_clocks, own, beats, stops):
    async with open_session(**root_clocks) as root:
        child = start_subagent(root, beat, beats, 10_000, **own)
    assert (now() if child.state == "timed_out" else None) == stops


@scheduled
async def test_the_end_of_a_wait_is_a_sign_of_life_and_a_beat_in_one_starts_no_clock():
    async def child(session):
        async with session.waiting():
            session.heartbeat()
            await trio.sleep(500)
        await trio.sleep_forever()

    async with open_session(stale_after=60, first_heartbeat=300) as root:
        start_subagent(root, child)
    assert now() == 560


@scheduled
async def test_cleanup_can_add_to_the_partial_work():
    async def child(session):
        try:
            await trio.sleep_forever()
        finally:
            session.heartbeat("saved")

    async with open_session() as root:
        with pytest.raises(SubagentTimeoutError) as caught:
            await spawn_subagent(root, child, timeout=1)
    assert caught.value.partial == "saved"


@scheduled
async def test_each_run_has_its_own_clocks_and_a_monitor_only_its_timeout():
    async with open_session(stale_after=60) as root:
        first = start_subagent(root, forever, timeout=5)
        second = resume_subagent(root, first, sleep, 50)
        monitor = start_monitor(root, forever, timeout=100)
        await monitor.wait()
        assert now() == 100
    assert (first.state, second.state, monitor.state) == ("timed_out", "completed", "timed_out")


@scheduled
async def test_a_linked_childs_timeout_fails_its_parent():
    async def parent(session):
        start_subagent(session, forever, timeout=5, linked=True)
        await trio.sleep_forever()

    async with open_session() as root:
        child = start_subagent(root, parent)
        with pytest.raises(SubagentTimeoutError):
            await child.result()
    assert child.state == "failed"


@pytest.mark.parametrize("name", ["timeout", "stale_after", "first_heartbeat"])
@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]
)
async def test_bad_seconds_are_refused_by_name(name, value, error):
    async with open_session() as root:
        with pytest.raises(error, match=f"^{name} must be"):
            start_subagent(root, forever, **{name: value})
    assert root.statistics().started == 0
    if name != "timeout":
        with pytest.raises(error, match=f"^{name} must be"):
            open_session(**{name: value})


@scheduled
async def test_a_heartbeat_in_the_queue_starts_no_clock():
    async with open_session(capacity=Capacity(total=1)) as root:
        start_subagent(root, sleep, 50)
        child = start_subagent(root, forever, timeout=10)
        child.session.heartbeat()
    assert (child.state, now()) == ("timed_out", 60)


@scheduled(count=20)
async def test_a_heartbeat_at_the_very_deadline_goes_either_way_but_stops_no_clock():
    async with open_session(stale_after=30) as root:
        child = start_subagent(root, beat, 1, math.inf)
    assert child.state == "timed_out"
    assert now() in (30, 60)


@scheduled
async def test_a_run_that_has_ended_leaves_no_timer_behind():
    async with open_session(stop_grace=100) as root:
        await spawn_subagent(root, sleep, timeout=100)
        with trio.move_on_after(1):
            await spawn_subagent(root, forever)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline > 100


@scheduled(count=1)
async def test_heartbeats_do_not_pile_up_behind_an_earlier_deadline():
    async with open_session() as root:
        early = start_subagent(root, forever, timeout=5)
        child = start_subagent(root, forever, stale_after=60)
        await trio.sleep(1)
        for _ in range(100):
            child.session.heartbeat()
        assert len(root._run.tree.alarms._heap) <= 4
        await early.wait()
        assert now() == 5
    assert now() == 61


@scheduled
async def test_a_timeout_that_nobody_asks_about_is_not_logged(log):
    async with open_session() as root:
        start_subagent(root, forever, timeout=1)
    assert log.messages == []


@scheduled
async def test_a_timeout_keeps_the_childs_partial_work_on_its_way_through_the_parent():
    async def parent(session):
        session.heartbeat("the parent's")
        await spawn_subagent(session, beat, 1, math.inf, timeout=40)

    async with open_session() as root:
        with pytest.raises(SubagentTimeoutError) as caught:
            await spawn_subagent(root, parent)
    assert caught.value.partial == "step 1"
