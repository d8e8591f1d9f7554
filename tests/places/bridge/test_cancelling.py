import asyncio
import contextlib
import time

import pytest
import trio
import trio.testing

from nursery_guard import Limits, State, SubagentTimeoutError, spawn_subagent, start_subagent
from nursery_guard._places.crossing.call_server import CallServer
from nursery_guard.bridge import to_asyncio, to_trio
from tests.helpers import sleep
from tests.places.bridge.helpers import LONG, Flag, Hang, bridged, cancel_at, throw


async def test_a_cancel_from_trio_sees_the_asyncio_side_out():
    hang = Hang()
    async with bridged():
        await cancel_at(hang.started, hang.in_asyncio)
        assert hang.cleaned


async def test_a_subagents_own_timeout_crosses():
    async with bridged() as root:
        with pytest.raises(SubagentTimeoutError):
            await spawn_subagent(root, lambda _: to_asyncio(Hang().in_asyncio), timeout=0.01)


async def test_an_asyncio_timeout_sees_the_child_out_and_frees_its_slot():
    hang = Hang()

    async def tool(session):
        async def expire():
            await hang.started.seen_in_asyncio()
            timeout.reschedule(0)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                _timer = asyncio.create_task(expire())  # noqa: RUF006
                await to_trio(spawn_subagent, session, hang.in_trio)
        assert (timeout.expired(), hang.cleaned) == (True, True)
        return await to_trio(spawn_subagent, session, sleep, 0)

    async with bridged(Limits(breadth=1)) as root:
        await to_asyncio(tool, root)


async def test_a_second_cancel_does_not_abandon_the_trio_side():
    hang = Hang()

    async def carry_on():
        task = asyncio.create_task(to_trio(hang.in_trio))
        await hang.started.seen_in_asyncio()
        while task.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0)
        return task.cancelled(), hang.cleaned

    async with bridged():
        assert await to_asyncio(carry_on) == (True, True)


async def test_a_call_that_is_cancelled_already_never_starts():
    hang = Hang()
    async with bridged():
        with trio.CancelScope() as scope:
            scope.cancel()
            await to_asyncio(hang.in_asyncio)
    assert (scope.cancelled_caught, hang.started.is_set()) == (True, False)


async def test_a_cancel_before_the_loop_gets_to_it_means_it_never_starts():
    hang, busy, go = Hang(), Flag(), Flag()

    async def block_the_loop():
        busy.set()
        go.wait(LONG)

    async def cancelled_on_the_way():
        with scope:
            await to_asyncio(hang.in_asyncio)

    async with bridged(), trio.open_nursery() as nursery:
        nursery.start_soon(to_asyncio, block_the_loop)
        await busy.seen_in_trio()
        scope = trio.CancelScope()
        nursery.start_soon(cancelled_on_the_way)
        await trio.testing.wait_all_tasks_blocked()
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        go.set()
    assert (scope.cancelled_caught, hang.started.is_set()) == (True, False)


async def test_a_cancel_before_trio_gets_to_it_spawns_nothing():
    busy, go = Flag(), Flag()

    async def tool(session):
        async with asyncio.TaskGroup() as group:
            group.create_task(to_trio(lambda: (busy.set(), go.wait(LONG))))
            await busy.seen_in_asyncio()
            task = group.create_task(to_trio(spawn_subagent, session, Hang().in_trio))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.sleep(0)
            go.set()
        return task.cancelled()

    async with bridged() as root:
        assert await to_asyncio(tool, root)
    assert root.statistics().started == 0


async def test_after_a_cancel_a_charge_counts_and_nothing_can_wait():
    hang = Hang()

    async def work(session):
        try:
            await hang.in_asyncio()
        finally:
            await to_trio(session.charge, tokens=7)
            with pytest.raises(asyncio.CancelledError):
                await to_trio(trio.sleep_forever)
            await to_trio(session.charge, tokens=1)

    async with bridged() as root:
        await cancel_at(hang.started, work, root)
    assert root.statistics().own.tokens == 8


async def test_a_framework_is_cancelled_before_its_tool_is():
    started, turns = Flag(), []

    async def wait():
        started.set()
        await trio.sleep_forever()

    async def framework():
        await asyncio.wait([asyncio.create_task(to_trio(wait))])
        turns.append("back to the model")

    async def let_the_other_thread_run():
        try:
            await trio.sleep_forever()
        finally:
            time.sleep(0.003)  # noqa: ASYNC251

    async with bridged():
        for _ in range(30):  # trio wakes the cancelled tasks in a random order
            started.clear()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(to_asyncio, framework)
                nursery.start_soon(let_the_other_thread_run)
                await started.seen_in_trio()
                nursery.cancel_scope.cancel()
    assert turns == []


async def test_a_cancel_reaches_a_tool_that_the_framework_only_waits_for(log):
    hang = Hang()

    async def framework():
        tool = asyncio.create_task(to_trio(hang.in_trio))
        try:
            await asyncio.shield(tool)
        finally:
            await asyncio.wait([tool])

    async with bridged():
        await cancel_at(hang.started, framework)
    assert (hang.cleaned, log.records) == (True, [])


@pytest.mark.parametrize("end", ["returns", "raises", "is cancelled"])
async def test_what_a_framework_leaves_behind_is_seen_out(end):
    plain, tool, threaded, ready = Hang(), Hang(), Hang(), Flag()
    tasks = []

    async def framework(session):
        work = [
            plain.in_asyncio(),
            to_trio(spawn_subagent, session, tool.in_trio),
            asyncio.to_thread(lambda: asyncio.run(to_trio(threaded.in_trio))),
        ]
        tasks.extend(map(asyncio.create_task, work))
        for hang in (plain, tool, threaded):
            await hang.started.seen_in_asyncio()
        ready.set()
        if end != "returns":
            await (throw(KeyError()) if end == "raises" else asyncio.sleep(LONG))

    async with bridged() as root:
        child = start_subagent(root, lambda session: to_asyncio(framework, session))
        if end == "is cancelled":
            await ready.seen_in_trio()
            child.cancel()
        await child.wait()
        assert [hang.cleaned for hang in (plain, tool, threaded)] == [True] * 3
        assert [task.cancelled() for task in tasks] == [True] * 3
        ends = {"returns": State.COMPLETED, "raises": State.FAILED}
        assert child.state is ends.get(end, State.CANCELLED)


async def test_a_task_that_is_already_unwinding_may_finish_and_start_others():
    hang = Hang()

    async def tool():
        try:
            await asyncio.sleep(LONG)
        finally:
            await asyncio.sleep(0.01)
            await asyncio.create_task(asyncio.sleep(0.01))
            last = asyncio.create_task(hang.in_asyncio())
            await asyncio.sleep(0)
            assert not last.done()

    async def framework():
        task = asyncio.create_task(tool())
        await asyncio.sleep(0)
        task.cancel()

    async with bridged():
        await to_asyncio(framework)
        assert hang.cleaned


async def test_one_calls_end_leaves_anothers_tasks_alone():
    hang = Hang()
    async with bridged() as root:
        child = start_subagent(
            root, lambda _: to_asyncio(lambda: asyncio.gather(hang.in_asyncio()))
        )
        await hang.started.seen_in_trio()
        await to_asyncio(asyncio.sleep, 0)
        assert not hang.cleaning.is_set()
        child.cancel()


async def test_a_swallowed_cancel_comes_again_with_a_warning(monkeypatch, log):
    monkeypatch.setattr(CallServer, "grace", 0.01)
    started = Flag()

    async def stubborn():
        started.set()
        for _ in range(3):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(2 * LONG)

    async with bridged():
        await cancel_at(started, stubborn)
    assert "long after it was cancelled" in log.text
    assert "in stubborn" in log.text


@pytest.mark.parametrize("grouped", [False, True])
async def test_a_task_cancelled_by_other_asyncio_code_fails_only_its_own_subagent(grouped):
    hang = Hang()

    async def victim():
        try:
            await hang.in_asyncio()
        except asyncio.CancelledError as cancel:
            raise (BaseExceptionGroup("", [cancel]) if grouped else cancel) from None

    async def cancel_the_rest():
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    async with bridged() as root:
        child = start_subagent(root, lambda _: to_asyncio(victim))
        await hang.started.seen_in_trio()
        await to_asyncio(cancel_the_rest)
        with pytest.raises(RuntimeError, match="other asyncio code cancelled"):
            await child.result()


async def test_an_error_in_asyncio_cleanup_is_raised():
    hang, error = Hang(), OSError()

    async def work():
        try:
            await hang.in_asyncio()
        finally:
            raise error

    async with bridged():
        with pytest.RaisesGroup(pytest.RaisesExc(check=lambda caught: caught is error)):
            await cancel_at(hang.started, work)


async def test_an_error_in_trio_cleanup_is_logged_so_that_the_cancel_is_not_lost(log):
    hang, error = Hang(), OSError()

    async def work():
        try:
            await hang.in_trio()
        finally:
            raise error

    async def tool():
        task = asyncio.create_task(to_trio(work))
        await hang.started.seen_in_asyncio()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    async with bridged():
        assert await to_asyncio(tool)
    assert log.errors() == [error]
