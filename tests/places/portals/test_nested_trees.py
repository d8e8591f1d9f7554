"""A tree that far code opens for itself spends from the budgets at home."""

import asyncio
import contextvars
import functools

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    SubagentCancelledError,
    Usage,
    aio,
    current_session,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._places.portals.nested_trees import current_portal
from nursery_guard.bridge import to_asyncio, to_trio
from nursery_guard.portals import in_thread, on_asyncio
from tests.helpers import of_kind
from tests.places.portals.far_code import (
    in_own_trio,
    pay_and_hang,
    sleep,
    spend_in_a_tree,
    spend_in_an_aio_tree,
)
from tests.places.portals.places import PROCESS, RAY, THREAD, each_of, everywhere, reaches, tree


def assert_spent_three(root, trace):
    assert root.budget.spent == root.statistics().subtree == Usage(3, 30)
    assert [each.usd for each in of_kind(trace, events.Charged)] == [1, 1, 1]


@everywhere
@pytest.mark.parametrize("again", [False, True])
async def test_the_budget_at_home_counts_each_charge_once_and_refuses(place, again):
    async def agent(portal, budget):
        return await in_own_trio(spend_in_a_tree, budget)

    trace = []
    async with tree(
        budget=Budget(usd=3), capacity=Capacity(total=1), observers=[trace.append]
    ) as root:
        child = start_subagent(root, place(agent), root.budget if again else None)
        refusal = await child.result()
    assert (refusal.spawner_id, refusal.budget_of, refusal.used) == ("inner", root.id, 3)
    assert_spent_three(root, trace)
    assert child.session.statistics().own == Usage()
    permits = [each.permit for each in of_kind(trace, events.PermitChanged)]
    assert permits == ["held", "free"]


@each_of(THREAD, PROCESS, RAY)
async def test_so_it_does_for_a_tree_opened_through_aio(place):
    def agent(portal, budget):
        return asyncio.run(spend_in_an_aio_tree(budget))

    trace = []
    async with tree(budget=Budget(usd=3), observers=[trace.append]) as root:
        await spawn_subagent(root, place.put(agent), root.budget)
    assert_spent_three(root, trace)


@pytest.mark.parametrize("way", ["aio", "call", "to_trio", "bridge thread", "two threads"])
async def test_so_it_does_by_every_other_way(way):
    async def through_call(portal):
        await portal.call(lambda _: spend_in_a_tree())

    async def middle():
        async with open_session() as inner:
            await spawn_subagent(inner, in_thread(lambda _: trio.run(spend_in_a_tree)))

    agent = {
        "aio": on_asyncio(lambda _: spend_in_an_aio_tree()),
        "call": on_asyncio(through_call),
        "to_trio": lambda _: to_asyncio(to_trio, spend_in_a_tree),
        "bridge thread": lambda _: to_asyncio(in_own_trio, spend_in_a_tree),
        "two threads": in_thread(lambda _: trio.run(middle)),
    }[way]
    trace = []
    async with tree(budget=Budget(usd=3), observers=[trace.append]) as root:
        await spawn_subagent(root, agent)
    assert_spent_three(root, trace)


async def test_an_observer_of_both_trees_hears_each_charge_once():
    trace = []
    spend = functools.partial(spend_in_a_tree, observers=[trace.append])
    async with tree(budget=Budget(usd=3), observers=[trace.append]) as root:
        await spawn_subagent(root, in_thread(lambda _: trio.run(spend)))
    assert_spent_three(root, trace)


@everywhere
async def test_requests_and_reservations_are_held_at_home(place):
    async def request(session, began):
        async with session.expense(usd=2) as expense:
            began.append("request")
            await trio.sleep(0.05)
            session.charge(usd=0.5)
            began.append(expense.charged.usd)

    async def own_tree():
        began = []
        async with open_session(budget=Budget(usd=50)) as inner:
            with inner.reserve(usd=2), pytest.raises(BudgetExhaustedError), inner.reserve(usd=2):
                pass
            start_subagent(inner, request, began)
            start_subagent(inner, request, began)
        return began, inner.budget.spent.usd

    async def agent(portal):
        return await in_own_trio(own_tree)

    async with tree(budget=Budget(usd=3)) as root:
        assert await spawn_subagent(root, place(agent)) == (["request", 0.5] * 2, 1)
    assert (root.budget.spent.usd, root.budget.held.usd) == (1, 0)


@everywhere
async def test_a_hard_budget_stops_the_tree_without_a_kill(place, caplog):
    async def agent(portal):
        await in_own_trio(pay_and_hang)

    async with tree(budget=Budget(usd=1, hard=True), stop_grace=60) as root:
        with pytest.raises(SubagentCancelledError, match="budget is used up"):
            await spawn_subagent(root, place(agent))
    assert not caplog.records


def test_a_hard_budget_stops_a_tree_under_a_root_that_it_never_cancels():
    async def main():
        async with aio.open_session(budget=Budget(usd=1, hard=True)):
            with pytest.raises(SubagentCancelledError, match="budget is used up"):
                await in_own_trio(pay_and_hang)

    asyncio.run(main())


async def test_a_cancel_reaches_a_threads_tree():
    async def own_tree(portal):
        async with open_session() as inner:
            child = start_subagent(inner, sleep)
            child.on_end(lambda: ends.append(child.state))
            await trio.to_thread.run_sync(portal.heartbeat, "open")

    ends = []
    async with tree() as root:
        child = start_subagent(root, in_thread(lambda portal: trio.run(own_tree, portal)))
        await reaches(child, "open")
        child.cancel()
    assert ends == ["cancelled"]


async def test_a_tree_that_outlives_the_portals_function_is_cancelled():
    async def own_tree(report_open):
        async with open_session() as inner:
            children.append(start_subagent(inner, sleep))
            report_open()

    async def agent(portal):
        loop, is_open = asyncio.get_running_loop(), asyncio.Event()
        report_open = functools.partial(loop.call_soon_threadsafe, is_open.set)
        context = contextvars.copy_context()
        thread = loop.run_in_executor(None, context.run, trio.run, own_tree, report_open)
        thread.add_done_callback(lambda done: done.exception())
        await is_open.wait()

    children = []
    async with tree() as root:
        await spawn_subagent(root, on_asyncio(agent))
    assert children[0].state == "cancelled"


async def test_a_call_from_inside_a_threads_tree_runs_in_the_portals_session():
    async def own_tree(portal):
        async with open_session():
            assert current_portal() is None
            return await trio.to_thread.run_sync(portal.call, lambda _: current_session())

    async with tree() as root:
        child = start_subagent(root, in_thread(lambda portal: trio.run(own_tree, portal)))
        assert await child.result() is child.session


@everywhere
async def test_far_code_finds_its_own_portal_and_home_finds_none(place):
    async def child(portal):
        return current_portal().id

    async def agent(portal):
        at_home = await portal.call(lambda _: current_portal())
        return current_portal().id, await portal.spawn(child), at_home

    async with tree(id="r") as root:
        assert await spawn_subagent(root, place(agent)) == ("r.1", "r.1.1", None)


def test_asyncio_code_finds_its_portal_in_tasks_threads_and_the_roots_block():
    async def find():
        return current_portal()

    async def everywhere_here(portal):
        found = await find(), await asyncio.create_task(find())
        assert {*found, await asyncio.to_thread(current_portal)} == {portal}
        assert await aio.run(current_portal) is None

    async def agent(portal):
        async with aio.open_session() as inner:
            await everywhere_here(inner)
        await everywhere_here(portal)

    async def main():
        async with aio.open_session() as root:
            await everywhere_here(root)
            await root.spawn(agent)
        assert current_portal() is None

    asyncio.run(main())


@everywhere
async def test_a_request_has_only_the_room_that_is_left_at_home(place):
    async def own_tree():
        async with open_session() as inner, inner.expense(usd=5) as expense:
            return expense.has_room(Usage(3)), expense.has_room(Usage(3.01))

    async def agent(portal):
        return await in_own_trio(own_tree)

    async with tree(budget=Budget(usd=3)) as root:
        assert await spawn_subagent(root, place(agent)) == (True, False)
