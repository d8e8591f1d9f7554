"""What is particular to a thread."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from nursery_guard import (
    Capacity,
    Limits,
    Session,
    SessionClosedError,
    State,
    aio,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.portals import Cancelled, in_thread, on_asyncio
from nursery_guard.testing import assert_no_leaks, run_seeded, run_seeds
from tests.ctrl_c import interrupt_everywhere
from tests.places.portals.far_code import sleep
from tests.places.portals.places import LONG, tree, until


async def test_more_threads_than_trios_pool_holds_can_all_run_at_once():
    everyone = threading.Barrier(6 * 7)

    def lead(portal):
        workers = [portal.start(lambda _: everyone.wait(LONG)) for _ in range(7)]
        return len([worker.result() for worker in workers])

    async with tree() as root:
        leads = [start_subagent(root, in_thread(lead)) for _ in range(6)]
    assert [each.result_nowait() for each in leads] == [7] * 6


async def test_a_pools_threads_can_use_the_portal_and_give_up_its_permit():
    def agent(portal):
        if portal.depth == 4:
            return 1
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(portal.spawn, [agent] * 2))

    async with tree(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, in_thread(agent)) == 4


@pytest.mark.parametrize("method", ["heartbeat", "charge", "call", "spawn", "start", "enter"])
async def test_a_cancel_raises_at_the_next_use_and_the_slot_is_held_until_the_return(method):
    busy, go, raised = threading.Event(), threading.Event(), []

    def agent(portal):
        busy.set()  # a heartbeat could itself be the use that raises
        go.wait(LONG)
        try:
            if method in ("heartbeat", "charge"):
                getattr(portal, method)(1)
            elif method == "enter":
                portal.enter(raised.append).__enter__()
            else:
                getattr(portal, method)(raised.append)
        except BaseException as error:
            raised.append(type(error))
            raise

    async with tree() as root:
        child = start_subagent(root, in_thread(agent))
        await until(busy.is_set)
        child.cancel()
        await trio.sleep(0.01)
        assert (child.state, root.statistics().live) == (State.STOPPING, 1)
        go.set()
    assert (raised, child.state) == ([Cancelled], State.CANCELLED)
    assert root.statistics().subtree.usd == (method == "charge")
    assert not issubclass(Cancelled, Exception)


async def test_a_portal_that_outlives_its_subagent_can_charge_and_nothing_else():
    async with tree() as root:
        portal = await spawn_subagent(root, in_thread(lambda portal: portal))
        await trio.to_thread.run_sync(portal.charge, 1)
        with pytest.raises(SessionClosedError):
            await trio.to_thread.run_sync(portal.call, Session.cancel)
        with pytest.raises(RuntimeError, match="would block this trio thread"):
            portal.call(print)
    assert root.statistics().subtree.usd == 1


async def test_a_function_of_the_wrong_kind_or_with_no_loop_says_so():
    async with open_session() as root:
        with pytest.raises(TypeError, match="returned a coroutine"):
            await spawn_subagent(root, in_thread(sleep))
        with pytest.raises(RuntimeError, match=r"aio\.open_session.*open_bridge"):
            await spawn_subagent(root, on_asyncio(sleep))
    with pytest.raises(TypeError, match="already has a place"):
        in_thread(in_thread(print))
    with pytest.raises(TypeError, match="must be a function"):
        in_thread(3)


async def test_a_thread_that_does_not_stop_is_shown_once_with_its_own_stack(log):
    busy, go = threading.Event(), threading.Event()

    def a_slow_client():
        busy.set()
        go.wait(LONG)

    async with tree(stop_grace=0.01, id="root") as root:
        child = start_subagent(root, in_thread(lambda _: a_slow_client()))
        await until(busy.is_set)
        child.cancel()
        await until(lambda: "has not stopped" in log.text)
        await trio.sleep(0.05)
        go.set()
    [warning] = [message for message in log.messages if "in a_slow_client" in message]
    assert warning.startswith("the thread of subagent root.1 has not stopped")


async def test_a_thread_that_cannot_start_fails_only_its_subagent(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async with open_session() as root:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            with pytest.raises(RuntimeError, match="can't start new thread"):
                await spawn_subagent(root, in_thread(print))
        thread = await spawn_subagent(root, in_thread(lambda _: threading.current_thread()))
        assert not thread.is_alive()
    assert_no_leaks(root)


async def test_a_threads_own_asyncio_run_opens_its_trees_at_home():
    async def main():
        async with aio.open_session() as inner:
            return await inner.call(lambda _: threading.current_thread())

    async with tree() as root:
        home = await spawn_subagent(root, in_thread(lambda _: asyncio.run(main())))
    assert home is threading.current_thread()


def test_a_spawn_that_meets_its_parents_stop_raises_a_cancel_and_not_an_error():
    async def stop_and_spawn(session):
        session.cancel()
        await spawn_subagent(session, sleep, 1)

    def agent(portal, raised):
        try:
            portal.call(stop_and_spawn)
        except BaseException as error:
            raised.append(type(error))

    async def scenario():
        raised = []
        async with open_session() as root:
            start_subagent(root, in_thread(agent), raised)
        return raised

    assert run_seeds(scenario, count=20) == [[Cancelled]] * 20


def test_a_virtual_clock_waits_while_a_thread_works_and_jumps_while_it_waits():
    def agent(portal):
        threading.Event().wait(0.02)
        before = portal.call(lambda _: trio.current_time())
        portal.call(sleep, 3600)
        threading.Event().wait(0.02)
        return before

    async def scenario():
        async with open_session() as root:
            before = await spawn_subagent(root, in_thread(agent), timeout=3601)
        return before, trio.current_time()

    assert run_seeded(scenario, seed=0) == (0, 3600)


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.integration)])
def test_ctrl_c_anywhere_at_home_leaves_no_slot_or_thread(every):
    def agent(portal):
        portal.heartbeat()
        if portal.depth == 2:
            with portal.enter(Session.reserve, tokens=1):
                portal.start(agent).result()

    async def scenario(facts):
        async with open_session(Limits(), capacity=Capacity(total=1)) as facts["root"]:
            await spawn_subagent(facts["root"], in_thread(agent))

    def check(facts):
        if "root" in facts:
            assert_no_leaks(facts["root"])
        assert not [each for each in threading.enumerate() if each.name.startswith("subagent")]

    assert interrupt_everywhere(scenario, check, every=every) > 3
