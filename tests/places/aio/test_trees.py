"""Opening a tree from asyncio, and what its subagents can count on."""

import asyncio
import contextvars
import threading

import anyio
import pytest
import trio

import nursery_guard
from nursery_guard import Budget, Capacity, Limits, Session, SessionClosedError, aio, events
from nursery_guard.agents import Agent
from nursery_guard.bridge import open_bridge, to_asyncio, to_trio
from nursery_guard.host import open_host
from nursery_guard.live import open_live_view
from nursery_guard.loop import ModelLoop
from nursery_guard.patterns import map_subagents
from nursery_guard.portals import in_thread, on_asyncio
from nursery_guard.quota import open_quota
from nursery_guard.testing import Call, Reply, ScriptedModel, assert_no_leaks
from nursery_guard.tools import Toolset
from nursery_guard.trace import open_trace, read_trace
from tests.helpers import of_kind
from tests.places.aio.helpers import Hang, on_asyncio_run


async def echo(portal, value=None):
    await asyncio.sleep(0)
    return value


@on_asyncio_run
async def test_subagents_run_on_the_hosts_own_loop_at_every_level():
    async def agent(portal):
        return asyncio.get_running_loop() if portal.depth == 3 else await portal.spawn(agent)

    async with aio.open_session(Limits(depth=3), id="root") as root:
        assert (root.id, root.name, root.model, root.depth) == ("root", "root", None, 1)
        assert await root.spawn(agent) is asyncio.get_running_loop()
        through_a_thread = in_thread(lambda portal: portal.spawn(on_asyncio(agent)))
        assert await root.spawn(through_a_thread) is asyncio.get_running_loop()


@on_asyncio_run
async def test_gather_keeps_admission_order():
    async def own_id(portal):
        return portal.id

    async with aio.open_session(Limits(breadth=40, tree=None), id="r") as root:
        ids = await asyncio.gather(*(root.spawn(own_id) for _ in range(40)))
    assert ids == [f"r.{number}" for number in range(1, 41)]


@on_asyncio_run
async def test_leaving_waits_for_background_children_whose_handles_still_work():
    async def slow(portal):
        return await asyncio.sleep(0.02, "late")

    async with aio.open_session() as root:
        handle = await root.start(slow)
    await handle.wait()
    handle.cancel()
    root.heartbeat()
    assert await handle.result() == "late"
    with pytest.raises(SessionClosedError):
        await root.spawn(slow)


@on_asyncio_run
async def test_concurrent_trees_share_one_thread_a_capacity_and_a_budget():
    capacity, budget, working = Capacity(total=1), Budget(tokens=100), []

    async def agent(portal):
        working.append(portal.id)
        await asyncio.sleep(0.002)
        assert working == [portal.id]
        portal.charge(tokens=1)
        working.clear()
        return await portal.call(lambda _: threading.current_thread())

    async def request():
        async with aio.open_session(capacity=capacity, budget=budget) as root:
            return await root.spawn(agent)

    assert len(set(await asyncio.gather(*(request() for _ in range(5))))) == 1
    await request()  # in a new trio thread
    assert budget.spent.tokens == 6


def test_loops_in_several_threads_share_the_trio_thread():
    barrier, homes = threading.Barrier(2), []

    async def main():
        async with aio.open_session() as root:
            homes.append(await root.call(lambda _: threading.current_thread()))
            barrier.wait(60)

    other = threading.Thread(target=asyncio.run, args=(main(),))
    other.start()
    asyncio.run(main())
    other.join()
    assert homes[0] is homes[1]
    assert not homes[0].is_alive()


@on_asyncio_run
async def test_context_variables_reach_children_and_calls():
    trail = contextvars.ContextVar("trail")

    async def agent(portal):
        return trail.get(), await portal.call(lambda _: trail.get())

    trail.set("before")
    async with aio.open_session() as root:
        trail.set("inside")
        assert await root.spawn(agent) == ("inside", "inside")
        assert await root.spawn(in_thread(lambda _: trail.get())) == "inside"


@on_asyncio_run
async def test_a_root_serves_tasks_that_have_none_of_its_context():
    async with aio.open_session() as root:
        stranger = asyncio.create_task(root.spawn(echo, 1), context=contextvars.Context())
        assert await stranger == 1


@on_asyncio_run
async def test_a_tree_inside_a_subagent_gives_up_that_subagents_permit():
    capacity = Capacity(total=1)

    async def outer(portal):
        async with aio.open_session(capacity=capacity) as inner:
            return await inner.spawn(echo, "inner")

    async with aio.open_session(capacity=capacity) as root:
        assert await root.spawn(outer) == "inner"


async def test_under_a_bridge_aio_uses_the_trio_run_that_is_there():
    capacity = Capacity(total=1)

    async def outer(portal):
        async with aio.open_session(capacity=capacity) as inner:
            return await inner.spawn(echo, await aio.run(threading.current_thread))

    async with open_bridge(), nursery_guard.open_session(capacity=capacity) as root:
        home = await nursery_guard.spawn_subagent(root, on_asyncio(outer))
    assert home is threading.current_thread()


@on_asyncio_run
async def test_patterns_and_the_bridges_calls_work_under_a_host():
    async def bridged(session):
        return await to_asyncio(to_trio, lambda: session.depth)

    async with aio.open_session(Limits(breadth=2)) as root:
        assert await root.call(map_subagents, on_asyncio(echo), range(7)) == list(range(7))
        assert await root.call(nursery_guard.spawn_subagent, bridged) == 2


@on_asyncio_run
async def test_a_request_holds_its_own_tasks_charges_and_not_a_siblings():
    inside, done = asyncio.Event(), asyncio.Event()

    async def sibling(portal, quota):
        await inside.wait()
        portal.charge(tokens=100)
        async with portal.enter(quota.request, "m", tokens=5):
            portal.charge(tokens=5)
        await portal.spawn(echo)
        done.set()

    async def agent(portal, quota):
        task = asyncio.create_task(sibling(portal, quota))
        async with portal.enter(Session.expense, tokens=10) as expense:
            inside.set()
            await done.wait()
            await asyncio.to_thread(portal.charge, tokens=3)
        await task
        return expense.charged.tokens

    async with aio.enter(open_quota()) as quota, aio.open_session() as root:
        assert await root.spawn(agent, quota) == 3


@on_asyncio_run
async def test_a_trace_is_whole_once_its_block_is_left(tmp_path):
    path = tmp_path / "run.jsonl"
    async with aio.enter(open_trace(path)) as trace, aio.open_session(observers=[trace]) as root:
        await root.spawn(echo)
    recorded = list(read_trace(path))
    assert len(of_kind(recorded, events.Ended)) == len(of_kind(recorded, events.Closed)) == 1


@on_asyncio_run
async def test_a_toolset_and_a_loop_are_called_through_a_portal():
    async def agent(portal, prompt):
        return f"{prompt} at depth {portal.depth}"

    helper = Agent("helper", "Helps.", on_asyncio(agent))
    task = {"subagent_type": "helper", "description": "Help", "prompt": "Here"}
    model = ScriptedModel([Call("task", task), "Done."])
    async with aio.open_session() as root:
        toolset = await root.call(Toolset, [helper])
        loop = ModelLoop(toolset, "acme/small", transport=model)
        result = await root.call(toolset.call, "task", task)
        answer = await root.spawn(in_thread(lambda portal: portal.call(loop.run, "Go")))
    assert "Here at depth 2" in result.text
    assert "Here at depth 3" in model.requests[-1].last
    assert answer == "Done."


@on_asyncio_run
async def test_a_host_is_entered_and_run(tmp_path):
    model = ScriptedModel([Reply("Hello.")])
    async with aio.enter(open_host(model="m", store=tmp_path, transport=model)) as host:
        assert await aio.run(host.run, "Hi") == "Hello."
    assert_no_leaks(host.root)


@on_asyncio_run
async def test_run_takes_plain_and_async_functions_and_raises_their_errors():
    assert await aio.run(trio.lowlevel.in_trio_task)
    assert await aio.run(trio.sleep, 0) is None
    with pytest.raises(ValueError, match="invalid literal"):
        await aio.run(int, "seven")


@on_asyncio_run
async def test_a_bad_argument_raises_as_it_does_in_trio():
    with pytest.raises(TypeError, match="limits must be a Limits"):
        async with aio.open_session(3):
            pass
    with pytest.raises(TypeError, match="only a context manager"):
        async with aio.enter(3):
            pass


@on_asyncio_run
async def test_a_plain_function_is_pointed_to_in_thread():
    async with aio.open_session() as root:
        with pytest.raises(TypeError, match=r"write in_thread\(fn\)"):
            await root.spawn(lambda portal: None)


async def test_trio_code_is_told_that_it_needs_no_aio():
    with pytest.raises(RuntimeError, match="is for asyncio code"):
        await aio.run(print)


@on_asyncio_run
async def test_the_hosts_task_factory_keeps_working_and_is_put_back():
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    loop.set_task_factory(factory)
    async with aio.open_session():
        task = asyncio.create_task(asyncio.sleep(0))
        await task
    assert (made, loop.get_task_factory()) == ([task], factory)
    loop.set_task_factory(None)


def test_an_anyio_host_can_cancel_a_tree():
    async def main():
        hang = Hang()
        with anyio.CancelScope() as scope:
            async with aio.open_session() as root:
                await root.start(hang)
                await hang.started.wait()
                scope.cancel()
                await root.call(lambda _: anyio.sleep_forever())
        return scope.cancelled_caught, hang.cleaned

    assert anyio.run(main) == (True, True)


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="new in Python 3.12")
@on_asyncio_run
async def test_anyio_still_works_on_a_loop_whose_tasks_are_eager():
    async def timed_out():
        with anyio.move_on_after(0.001):
            await anyio.sleep_forever()

    async def agent(portal):
        async with anyio.create_task_group() as group:
            group.start_soon(timed_out)
        return await asyncio.gather(portal.spawn(echo, 1), portal.spawn(echo, 2))

    loop = asyncio.get_running_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    async with aio.open_session() as root:
        assert await agent(root) == await root.spawn(agent) == [1, 2]
    assert loop.get_task_factory() is asyncio.eager_task_factory
    loop.set_task_factory(None)


@on_asyncio_run
async def test_a_trio_manager_that_is_entered_directly_points_to_enter(tmp_path):
    for manager in (open_trace(tmp_path / "run.jsonl"), open_live_view()):
        with pytest.raises(RuntimeError, match=r"needs trio.*aio\.enter\(open_"):
            async with manager:
                pass
    assert not (tmp_path / "run.jsonl").exists()


@on_asyncio_run
async def test_asyncio_code_that_is_sent_home_is_told_where_it_ran():
    async with aio.open_session() as root:
        with pytest.raises(RuntimeError, match=r"ran under trio.*on_asyncio"):
            await root.call(lambda _: asyncio.sleep(1))
