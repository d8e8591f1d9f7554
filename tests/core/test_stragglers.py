"""Naming the code that holds up an abort."""

import contextvars
import re

import pytest
import trio

from nursery_guard import events, open_session, resume_subagent, spawn_subagent, start_subagent
from tests.helpers import fail, forever, of_kind, scheduled, sleep, slow_cleanup


async def named(fn, cancel_at=1):
    """Who is named as slow, and when, if `fn` is cancelled and has 3 s to stop."""
    seen = []
    async with open_session(observers=[seen.append], stop_grace=3) as root:
        child = start_subagent(root, fn, name="top")
        await trio.sleep(cancel_at)
        child.cancel()
    return [(event.name, event.time) for event in of_kind(seen, events.SlowToStop)]


@scheduled
async def test_code_that_holds_up_an_abort_is_named_once_with_its_stack(log):
    async def parent(session):
        try:
            await spawn_subagent(session, slow_cleanup, 20, name="stubborn")
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(20)

    seen = []
    async with open_session(observers=[seen.append], stop_grace=3) as root:
        child = start_subagent(root, parent)
        await trio.sleep(1)
        child.cancel()
        await trio.sleep(1)
        root.cancel()
    first, second = of_kind(seen, events.SlowToStop)
    assert (first.name, first.time, second.name, second.time) == ("stubborn", 4, "parent", 24)
    assert (first.session_id, first.run) == (child.id + ".1", 1)
    assert "in slow_cleanup" in first.stack
    assert "in slow_cleanup" not in second.stack
    assert [record.levelname for record in log.records] == ["WARNING"] * 2
    assert log.messages[0] == (
        f"'stubborn' ({child.id}.1) is still running long after it was told to stop:\n{first.stack}"
    )


@scheduled
async def test_a_stubborn_helper_is_named_after_its_function_raised(log):
    async def parent(session):
        session.start_soon(slow_cleanup, session, 9)
        start_subagent(session, slow_cleanup, 2)
        await fail(session, KeyError(), 1)

    async with open_session() as root:
        with pytest.raises(KeyError):
            await spawn_subagent(root, parent)
    (message,) = log.messages
    assert "Task helper of 'parent'" in message


@scheduled
async def test_a_lone_function_is_named_even_inside_a_wait():
    async def top(session):
        async with session.waiting():
            await slow_cleanup(session, 9)

    assert await named(top) == [("top", 4)]


@scheduled
async def test_a_lone_helper_is_named_after_its_function_returned():
    async def top(session):
        session.start_soon(slow_cleanup, session, 9)

    assert await named(top) == [("top", 4)]


@scheduled
async def test_a_lone_child_is_named_after_its_parents_function_returned():
    async def top(session):
        start_subagent(session, slow_cleanup, 9, name="low")

    assert await named(top) == [("low", 4)]


@scheduled
async def test_by_default_a_root_that_is_leaving_gives_its_last_child_five_seconds(log):
    seen = []
    with trio.move_on_after(1):
        async with open_session(observers=[seen.append]) as root:
            start_subagent(root, slow_cleanup, 9)
    assert [event.time for event in of_kind(seen, events.SlowToStop)] == [6]
    assert [record.name for record in log.records] == ["nursery_guard"]


@scheduled
async def test_the_helper_of_a_run_that_is_still_queued_is_named(log):
    async with open_session() as root:
        second = resume_subagent(root, start_subagent(root, sleep, 5), sleep, name="second")
        second.session.start_soon(slow_cleanup, None, 9)
        await trio.sleep(1)
        second.cancel()
    (message,) = log.messages
    assert "Task helper of 'second'" in message


@scheduled
async def test_a_parent_that_is_not_waiting_is_named_along_with_its_child():
    async def top(session):
        start_subagent(session, slow_cleanup, 9, name="low")
        await slow_cleanup(session, 9)

    assert await named(top) == [("top", 4), ("low", 4)]


@scheduled
async def test_a_child_that_stops_in_time_buys_its_parent_no_more():
    async def top(session):
        start_subagent(session, slow_cleanup, 2)
        await slow_cleanup(session, 9)

    assert await named(top) == [("top", 4)]


@scheduled
async def test_a_parents_grace_begins_again_when_a_slow_child_ends():
    async def top(session):
        start_subagent(session, slow_cleanup, 5, name="low", timeout=1)
        await slow_cleanup(session, 9)

    assert await named(top, cancel_at=5) == [("low", 4), ("top", 9)]


@scheduled
async def test_a_parent_that_was_not_told_to_stop_is_not_named_after_its_slow_child():
    async def top(session):
        start_subagent(session, slow_cleanup, 5, name="low", timeout=1)
        await trio.sleep_forever()

    assert await named(top, cancel_at=20) == [("low", 4)]


@scheduled
async def test_the_stack_has_each_of_the_runs_own_tasks_and_nobody_elses():
    async def work_in_a_nursery(session):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(slow_cleanup, session, 9, name="inner")
            contextvars.Context().run(nursery.start_soon, slow_cleanup, None, 9, name="foreign")

    async def top(session):
        start_subagent(session, slow_cleanup, 9, name="low")
        session.start_soon(work_in_a_nursery, session)

    seen = []
    async with open_session(id="r", observers=[seen.append]) as root:
        resume_subagent(root, start_subagent(root, sleep), top, name="top", timeout=1)
    slow = of_kind(seen, events.SlowToStop)[0]
    assert (slow.session_id, slow.run, slow.time) == ("r.1", 2, 7)
    frames = r'(?:  File ".*\n(?:    .*\n)*)+'
    tasks = ["top", "helper of 'top' (r.1)", "inner"]
    assert re.fullmatch("\n".join(f"Task {re.escape(t)}:\n{frames}" for t in tasks), slow.stack)


@scheduled(count=20)
async def test_with_no_grace_a_run_that_has_no_task_yet_is_not_named(log):
    async def start_late(session):
        await trio.sleep(1)
        start_subagent(session, forever, name="late")

    async with open_session(stop_grace=0) as root:
        start_subagent(root, start_late, timeout=1)
    assert not any("'late'" in message for message in log.messages)
    assert log.errors() == []


@scheduled
async def test_with_no_grace_a_run_that_was_cancelled_in_the_queue_is_not_named(log):
    async with open_session(stop_grace=0) as root:
        first = start_subagent(root, sleep, 5, timeout=9)
        second = resume_subagent(root, first, sleep)
        await trio.sleep(1)
        second.cancel()
    assert log.messages == []
