import asyncio
import contextvars
import sys

import anyio
import pytest
import trio
import trio.testing

from nursery_guard import (
    Budget,
    Capacity,
    DepthLimitError,
    Limits,
    current_session,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.bridge import open_bridge, to_asyncio, to_trio
from tests.places.bridge.helpers import Flag, bridged, throw


async def test_arguments_and_values_cross_both_ways():
    async def in_trio(a, *, fn):
        await trio.lowlevel.checkpoint()
        return a + fn

    async def in_asyncio(a, *, fn):
        await asyncio.sleep(0)
        return await to_trio(in_trio, a, fn=fn), await to_trio(trio.lowlevel.in_trio_task)

    async with bridged():
        with trio.testing.assert_checkpoints():
            assert await to_asyncio(in_asyncio, 1, fn=2) == (3, True)


@pytest.mark.parametrize("error", [ValueError(), TimeoutError(), ExceptionGroup("", [OSError()])])
async def test_an_exception_crosses_both_ways_as_itself(error):
    async with bridged():
        with pytest.raises(type(error)) as caught:
            await to_asyncio(to_trio, throw, error)
    assert caught.value is error


async def test_a_refusal_reaches_the_tool_and_does_not_fail_the_session(log):
    async def tool(session):
        with pytest.raises(DepthLimitError) as caught:
            await to_trio(spawn_subagent, session, agent)
        return caught.value.spawner_id

    async def agent(session):
        return await to_asyncio(tool, session)

    async with bridged(Limits(depth=2), id="root") as root:
        assert await spawn_subagent(root, agent) == "root.1"
    assert log.records == []


async def test_context_variables_are_copied_both_ways():
    trail = contextvars.ContextVar("trail")

    async def in_asyncio():
        trail.set(trail.get() + " asyncio")
        return await asyncio.create_task(to_trio(lambda: (trail.get(), current_session())))

    async with bridged() as root:
        trail.set("trio")
        assert await to_asyncio(in_asyncio) == ("trio asyncio", root)
        assert trail.get() == "trio"


def test_anyio_finds_the_right_library_on_each_side():
    async def in_asyncio():
        await anyio.sleep(0.001)
        await to_trio(anyio.sleep, 0)

    async def main():
        async with bridged():
            await to_asyncio(in_asyncio)

    anyio.run(main, backend="trio")


async def test_heartbeats_and_charges_land_and_draw_a_reservation_down():
    async def work(session):
        await to_trio(session.heartbeat, "half")
        await to_trio(session.charge, tokens=30)

    async def agent(session):
        with session.reserve(tokens=100):
            await to_asyncio(work, session)
            return session.budget.held.tokens

    async with bridged(budget=Budget(tokens=1000)) as root:
        child = start_subagent(root, agent)
        assert (await child.result(), child.partial) == (70, "half")


async def test_one_permit_serves_three_levels_of_parallel_tools():
    async def fan_out(session):
        if session.depth == 4:
            return 1
        calls = [to_trio(spawn_subagent, session, agent) for _ in range(2)]
        return sum(await asyncio.gather(*calls))

    async def agent(session):
        assert session.capacity.statistics().pools[None].holders == (session.id,)
        return await to_asyncio(fan_out, session)

    async with bridged(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, agent) == 4


async def test_sync_tools_can_nest_deeper_than_a_usual_thread_pool():
    def tool(levels):
        return levels and 1 + asyncio.run(to_trio(agent, levels - 1))

    async def agent(levels):
        return await to_asyncio(asyncio.to_thread, tool, levels)

    async with bridged():
        assert await agent(33) == 33


async def test_a_background_child_of_a_tool_outlives_the_call_and_the_body():
    go = trio.Event()

    async def child(session):
        await go.wait()
        return await to_asyncio(asyncio.sleep, 0, "late")

    async with bridged() as root:
        handle = await to_asyncio(to_trio, start_subagent, root, child)
        go.set()
    assert handle.result_nowait() == "late"


async def test_a_tree_inside_an_outer_call_shares_that_calls_tasks():
    async def tree(requests):
        async with open_session() as root:
            for _ in range(2):
                await spawn_subagent(root, lambda _: to_asyncio(ask, requests))

    async def ask(requests):
        await requests.put(None)
        await requests.join()

    async def serve(requests):
        while True:
            await requests.get()
            requests.task_done()

    async def host():
        server = asyncio.create_task(serve(requests := asyncio.Queue()))
        await to_trio(tree, requests)
        return server

    async with open_bridge():
        assert (await to_asyncio(host)).cancelled()


async def test_a_call_from_the_wrong_side_says_so():
    async with bridged():
        with pytest.raises(RuntimeError, match=r"to_trio\(\) is for asyncio code"):
            await to_trio(print)
        with pytest.raises(RuntimeError, match=r"to_asyncio\(\) is for trio code"):
            await to_asyncio(to_asyncio, asyncio.sleep, 0)
        with pytest.raises(RuntimeError, match=r"open_bridge\(\) is for trio code"):
            await to_asyncio(open_bridge().__aenter__)


async def test_code_that_no_call_started_cannot_reach_trio():
    def stranger():
        with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
            asyncio.run(to_trio(print))

    async with bridged():
        await to_asyncio(lambda: asyncio.get_running_loop().run_in_executor(None, stranger))
        await to_asyncio(to_trio, trio.to_thread.run_sync, stranger)


async def test_a_thread_that_outlives_its_call_cannot_reach_trio():
    started, returned, refused = Flag(), Flag(), Flag()

    def tool():
        started.set()
        returned.wait()
        with pytest.raises(RuntimeError, match="has ended"):
            asyncio.run(to_trio(sys.exit))
        refused.set()

    async def abandon():
        task = asyncio.create_task(asyncio.to_thread(tool))
        await started.seen_in_asyncio()
        return task

    async with bridged():
        await to_asyncio(abandon)
        returned.set()
    assert refused.is_set()


async def test_a_function_of_the_wrong_kind_is_a_type_error():
    async with bridged():
        with pytest.raises(TypeError, match="must be a function"):
            await to_asyncio(3)
        with pytest.raises(TypeError, match="must be a function"):
            await to_asyncio(to_trio, 3)
        with pytest.raises(TypeError, match="must be an async function"):
            await to_asyncio(int)
