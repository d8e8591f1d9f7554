"""Observers can tell what each session waited for."""

import trio

from nursery_guard import (
    Capacity,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_subagent,
    wait_any,
)
from tests.helpers import forever, of_kind, scheduled, sleep


def permits(seen, id):
    changes = of_kind(seen, events.PermitChanged)
    return [(e.time, e.permit, e.taken_from) for e in changes if e.session_id == id]


def wakings(seen, id):
    changes = [e for e in of_kind(seen, events.StateChanged) if e.session_id == id]
    return [(e.time, e.woken_by, e.woken_by_run) for e in changes if e.previous == "waiting"]


@scheduled
async def test_queueing_to_get_a_permit_back_is_told_apart_from_the_wait():
    async def patient(session):
        await trio.sleep(1)
        async with session.waiting():
            await trio.sleep(1)
        await trio.sleep(1)

    seen, capacity = [], Capacity(total=7, providers={"p": 1})
    async with open_session(id="r", capacity=capacity, observers=[seen.append]) as root:
        start_subagent(root, patient, model="p/a")
        start_subagent(root, sleep, 60, model="p/b")
    assert permits(seen, "r.1") == [
        (0, "held", None),
        (1, "free", None),
        (2, "queued", None),
        (61, "held", "r.2"),
        (62, "free", None),
    ]
    assert permits(seen, "r.2") == [(0, "queued", None), (1, "held", "r.1"), (61, "free", None)]
    pools = {(e.pool, e.limit, e.total) for e in of_kind(seen, events.PermitChanged)}
    assert pools == {("p/*", 1, 7)}


@scheduled
async def test_a_permit_after_a_pause_was_taken_from_nobody():
    seen, capacity = [], Capacity()
    async with open_session(id="r", capacity=capacity, observers=[seen.append]) as root:
        first = start_subagent(root, sleep, model="p/a")
        resume_subagent(root, first, sleep)
        capacity.pause("p", 5)
    assert permits(seen, "r.1")[2:] == [(1, "queued", None), (5, "held", None), (6, "free", None)]
    assert [e.run for e in of_kind(seen, events.PermitChanged)] == [1, 1, 2, 2, 2]


@scheduled
async def test_cleanup_that_waits_gives_the_permit_up_like_any_wait():
    async def careful(session):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                async with session.waiting():
                    await trio.sleep(1)
                await trio.sleep(1)

    seen = []
    async with open_session(id="r", capacity=Capacity(), observers=[seen.append]) as root:
        start_subagent(root, careful, timeout=5)
    told = [each[:2] for each in permits(seen, "r.1")]
    assert told == [(0, "held"), (5, "free"), (6, "held"), (7, "free")]


@scheduled
async def test_the_end_of_a_wait_names_the_run_that_ended_it():
    seen = []
    async with open_session(id="r", observers=[seen.append]) as root:
        await spawn_subagent(root, sleep)
        slow, fast = start_subagent(root, forever), start_subagent(root, sleep)
        await wait_any([slow, resume_subagent(root, fast, sleep)])
        await fast.wait()  # no wait at all, so it says nothing of the next
        with trio.move_on_after(1):
            await slow.wait()
        async with root.waiting():
            await trio.sleep(1)
            await fast.wait()
        slow.cancel()
    told = [(1, "r.1", 1), (3, "r.3", 2), (4, None, None), (5, "r.3", 1)]
    assert wakings(seen, "r") == told
    others = [e for e in of_kind(seen, events.StateChanged) if e.previous != "waiting"]
    assert {e.woken_by for e in others} == {None}


@scheduled
async def test_an_observer_may_make_room_as_it_hears_of_the_queue():
    def make_room(event):
        if isinstance(event, events.PermitChanged) and event.permit == "queued":
            capacity.resize(total=2)

    capacity = Capacity(total=1)
    async with open_session(capacity=capacity, observers=[make_room]) as root:
        for _ in range(2):
            start_subagent(root, sleep)
    assert trio.current_time() == 1
