"""No healthy child is taken for a silent one."""

import pytest
import trio
import trio.testing

from nursery_guard import Capacity, events, open_session, resume_subagent, start_subagent
from tests.helpers import forever, of_kind, scheduled, sleep

now = trio.current_time


def freeze(seconds):
    """Time passes, and no task runs."""
    trio.lowlevel.current_clock().jump(seconds)


@pytest.mark.parametrize("at", [1, 30, 49])
@pytest.mark.parametrize("seconds", [12, 45, 1000])
@scheduled(count=2)
async def test_time_in_which_the_process_did_not_run_is_not_silence(at, seconds):
    async def needs_fifty_seconds_of_work(session):
        for _ in range(50):
            await trio.sleep(1)

    async with open_session(stale_after=60) as root:
        child = start_subagent(root, needs_fifty_seconds_of_work)
        await trio.sleep(at + 0.5)
        freeze(seconds)
    assert child.state == "completed"


@pytest.mark.parametrize(
    ("at", "seconds", "stops"),
    [
        (13, 100, 161),  # the step from 12 s is not counted
        (59, 10, 75),  # nor is the last
        (5, 4, 63),  # only the 3 s by which the step was late
        (5, 7.015625, 66.015625),
        (5, 7.03125, 72.03125),
        (59, 2, 61),
    ],
)
@scheduled(count=1)
async def test_a_hung_child_is_still_stopped_after_a_freeze(at, seconds, stops):
    async with open_session(stale_after=60) as root:
        child = start_subagent(root, forever)
        await trio.sleep(at)
        freeze(seconds)
    assert (child.state, now()) == ("timed_out", stops)


@scheduled(count=1)
async def test_a_busy_loop_does_not_keep_a_hung_child_alive():
    async with open_session(stale_after=60) as root:
        child = start_subagent(root, forever)
        while not child.state.ended:
            freeze(0.25)
            await trio.lowlevel.checkpoint()
    assert (child.state, 60 < now() < 70) == ("timed_out", True)


@scheduled(count=1)
async def test_a_freeze_counts_for_the_timeout():
    async with open_session(stale_after=60) as root:
        child = start_subagent(root, forever, timeout=100)
        await trio.sleep(1)
        freeze(100)
    assert (child.state, now()) == ("timed_out", 101)


@pytest.mark.parametrize("kind", ["waiting", "throttled"])
@scheduled
async def test_a_wait_before_the_first_heartbeat_does_not_forfeit_it(kind):
    async def child(session):
        if kind == "waiting":
            async with session.waiting():
                await trio.sleep(100)
        else:
            with session.throttled():
                await trio.sleep(100)
        await trio.sleep_forever()

    async with open_session(stale_after=10, first_heartbeat=60) as root:
        start_subagent(root, child)
    assert now() == 160


@scheduled
async def test_a_heartbeat_in_the_queue_does_not_forfeit_it_either():
    async with open_session(stale_after=10, first_heartbeat=60) as root:
        start_subagent(root, forever).session.heartbeat()
    assert now() == 60


@scheduled
async def test_a_throttled_session_keeps_its_permit_and_its_timeout():
    async def child(session):
        with session.throttled():
            with session.throttled("inner"):
                await trio.sleep(1)
            await trio.sleep_forever()

    seen = []
    tree = open_session(capacity=Capacity(total=1), stale_after=10, observers=[seen.append])
    async with tree as root:
        first, second = (start_subagent(root, child, timeout=100) for _ in range(2))
        await trio.sleep(99)
        assert (first.state, second.state) == ("running", "queued")
    told = [(e.time, e.reason, e.active) for e in of_kind(seen, events.Throttled)]
    assert told[:4] == [
        (0, "throttled", True),
        (0, "inner", True),
        (1, "inner", False),
        (100, "throttled", False),
    ]


@scheduled
async def test_a_throttled_nested_root_keeps_its_host_alive():
    async def host(session):
        async with open_session() as inner:
            with inner.throttled():
                await trio.sleep(100)

    async with open_session(stale_after=10) as root:
        child = start_subagent(root, host)
    assert child.state == "completed"


@scheduled
async def test_a_throttle_may_begin_before_a_run_and_end_after_it():
    seen = []
    async with open_session(id="r", stale_after=10, observers=[seen.append]) as root:
        child = start_subagent(root, forever, timeout=50)
        with child.session.throttled():
            await child.wait()
        await trio.sleep(100)
    assert "ran for its limit" in of_kind(seen, events.Ended)[0].error
    assert [(e.session_id, e.active) for e in of_kind(seen, events.Throttled)] == [("r.1", True)]


async def test_a_reason_is_text():
    async with open_session() as root:
        with pytest.raises(TypeError, match=r"^reason must be a str, not 1$"):
            root.throttled(1)


@scheduled
async def test_a_throttle_starts_no_clock_in_the_queue_or_after_the_tree():
    seen = []
    async with open_session(observers=[seen.append]) as root:
        second = resume_subagent(root, start_subagent(root, sleep, 50), forever, timeout=10)
        throttle = second.session.throttled()
        throttle.__enter__()
    throttle.__exit__(None, None, None)
    assert (now(), [event.run for event in of_kind(seen, events.Throttled)]) == (60, [2])


@pytest.mark.parametrize("seconds", [0.7, 1 / 3])
@scheduled(count=1)
async def test_the_steps_add_up_to_exactly_the_limit(seconds):
    async with open_session(stale_after=seconds) as root:
        start_subagent(root, forever)
    assert now() == seconds


@scheduled(count=1)
async def test_a_session_that_cannot_be_silent_is_not_checked():
    async with open_session(stale_after=1) as root:
        with start_subagent(root, sleep, 100).session.throttled():
            await trio.sleep(1)
            assert trio.lowlevel.current_statistics().seconds_to_next_deadline == 99
