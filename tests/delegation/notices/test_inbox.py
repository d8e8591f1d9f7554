import gc
import weakref

import pytest
import trio

from nursery_guard import (
    Capacity,
    Limits,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.notices import Notice, inbox_of
from tests.helpers import fail, forever, of_kind, scheduled, sleep

ALL_COMPLETE = Notice(type="all-complete")


@pytest.mark.parametrize("gap", [0, 2])
@scheduled
async def test_nineteen_ends_while_the_parent_is_busy_give_nineteen_notices_and_one_more(gap):
    async with open_session(Limits(breadth=None)) as root:
        inbox, ids = inbox_of(root), []
        for _ in range(19):
            inbox.watch(child := start_subagent(root, sleep))
            ids.append(child.id)
            await trio.sleep(gap)
        await trio.sleep(5)
        *notices, last = inbox.drain()
        assert (sorted(n.task_id for n in notices), last) == (sorted(ids), ALL_COMPLETE)
        assert inbox.drain() == await inbox.receive() == []


@scheduled
async def test_each_end_has_its_status_and_a_failure_counts_as_collected(log):
    async with open_session() as root:
        inbox = inbox_of(root)
        inbox.watch(start_subagent(root, sleep, 1, "a\nb"), "one", description="first")
        inbox.watch(start_subagent(root, fail, KeyError("k"), 2))
        inbox.watch(start_subagent(root, forever, timeout=3))
        inbox.watch(last := start_subagent(root, forever))
        fields = {"task_id": "one", "summary": "a b", "description": "first", "remaining": 3}
        assert await inbox.receive() == [Notice(status="completed", **fields)]
        assert [(n.status, n.error) for n in await inbox.receive()] == [("failed", "KeyError: 'k'")]
        assert [(n.status, n.remaining) for n in await inbox.receive()] == [("timeout", 1)]
        last.cancel()
        assert [n.status or n.type for n in await inbox.receive()] == ["stopped", "all-complete"]
    assert log.errors() == []


@scheduled
async def test_only_the_direct_parent_is_told_and_it_holds_no_permit_while_it_waits():
    async def parent(session):
        inbox_of(session).watch(start_subagent(session, sleep, 100, stale_after=None))
        return len(await inbox_of(session).receive())

    async with open_session(capacity=Capacity(total=1), stale_after=10) as root:
        assert await spawn_subagent(root, parent) == 2
        assert inbox_of(root).drain() == []


@scheduled
async def test_a_result_that_was_read_needs_no_notice():
    async with open_session() as root:
        inbox_of(root).watch(child := start_subagent(root, sleep))
        await child.result()
        inbox_of(root).dismiss(child.id)
        assert inbox_of(root).drain() == []


@scheduled
async def test_a_monitor_is_announced_but_not_waited_for():
    async with open_session() as root:
        inbox_of(root).watch(start_monitor(root, sleep))
        assert await inbox_of(root).receive() == []
        await trio.sleep(2)
        assert [notice.status for notice in inbox_of(root).drain()] == ["completed"]
        with pytest.raises(RuntimeError, match="expect"):
            inbox_of(root).post(ALL_COMPLETE)


def test_an_inbox_keeps_no_session_alive():
    async def main():
        async with open_session() as root:
            inbox_of(root).watch(start_subagent(root, fail, KeyError()))
        return weakref.ref(root)

    root = trio.run(main)
    gc.collect()
    assert root() is None


@scheduled
async def test_a_resumed_run_finds_the_notices_that_the_last_one_left():
    async def first(session):
        inbox_of(session).watch(start_subagent(session, sleep), "left")

    async def second(session):
        return [notice.task_id for notice in inbox_of(session).drain()]

    async with open_session() as root:
        child = start_subagent(root, first)
        assert await resume_subagent(root, child, second).result() == ["left", None]


@scheduled
async def test_observers_learn_whose_end_a_receive_waited_for():
    seen = []
    async with open_session(observers=[seen.append]) as root:
        inbox_of(root).watch(start_subagent(root, sleep, 9))
        inbox_of(root).watch(quick := start_subagent(root, sleep, 1))
        await inbox_of(root).receive()
        assert of_kind(seen, events.StateChanged)[-1].woken_by == quick.id
