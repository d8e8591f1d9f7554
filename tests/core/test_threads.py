"""Misuse from another thread is a clear error, before anything changes."""

import asyncio
import contextlib
import contextvars

import pytest
import trio

from nursery_guard import (
    Budget,
    Capacity,
    Limits,
    SessionLocal,
    Usage,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
    wait_any,
)
from tests.helpers import forever, sleep

WRONG_THREAD = "can be used only in its own trio thread"


def run_outside_the_tree(fn, *args):
    return contextvars.Context().run(trio.run, fn, *args)


async def enter(manager):
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(manager, "__enter__"):
            stack.enter_context(manager)
        else:
            await stack.enter_async_context(manager)


async def in_a_tree_of_its_own(**options):
    async with open_session() as root:
        try:
            start_subagent(root, sleep, 0, **options)
        finally:
            assert root.statistics().started == 0


def refuse(session):
    raise AssertionError("the factory was called")


MISUSES = {
    "spawn": lambda root, child: spawn_subagent(root, sleep),
    "wait": lambda root, child: child.wait(),
    "result": lambda root, child: child.result(),
    "wait_any": lambda root, child: wait_any([child]),
    "waiting": lambda root, child: enter(root.waiting()),
    "throttled": lambda root, child: enter(root.throttled()),
    "reserve": lambda root, child: enter(root.reserve(usd=1)),
    "expense": lambda root, child: enter(root.expense(usd=1)),
    "observe": lambda root, child: enter(root.observe(print)),
    "observe_nested": lambda root, child: root.observe_nested(print),
    "savings": lambda root, child: enter(root.savings()),
    "translate_failure": lambda root, child: root.translate_failure(print),
    "watch_room": lambda root, child: enter(root.watch_room(print)),
    "waiting, in no session": lambda root, child: contextvars.Context().run(root.waiting),
    "on_end": lambda root, child: child.on_end(print),
    "emit": lambda root, child: root.emit(events.Event(session_id="r")),
    "set_limits": lambda root, child: root.set_limits(Limits(depth=1)),
    "reset_started": lambda root, child: root.reset_started(),
    "local.set": lambda root, child: SessionLocal("n").set(root, 1),
    "local.get": lambda root, child: SessionLocal("n", factory=refuse).get(root),
    "resize": lambda root, child: root.capacity.resize(total=2),
    "on_resize": lambda root, child: root.capacity.on_resize(print),
    "pause": lambda root, child: root.capacity.pause("paused", 9),
    "unpaused": lambda root, child: root.capacity.unpaused("p/a"),
    "cancel_waiters": lambda root, child: root.capacity.cancel_waiters(),
    "permit": lambda root, child: enter(root.capacity.permit("p/a")),
    "shared capacity": lambda root, child: enter(open_session(capacity=root.capacity)),
    "shared budget": lambda root, child: enter(open_session(budget=root.budget)),
    "subtree's budget": lambda root, child: in_a_tree_of_its_own(budget=root.budget),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
async def test_a_second_trio_thread_is_refused(misuse):
    async def elsewhere():
        with pytest.raises(RuntimeError, match=WRONG_THREAD):
            await misuse(root, child)

    def snapshot():
        stats = root.statistics()
        return stats, stats.epoch, root.limits, root.capacity.statistics(), root.budget.held

    async with open_session(capacity=Capacity(total=1), budget=Budget(usd=1)) as root:
        root.capacity.pause("paused", 1)
        child = start_subagent(root, forever)
        await trio.testing.wait_all_tasks_blocked()
        before = snapshot(), root.capacity.paused_until("paused")
        await trio.to_thread.run_sync(run_outside_the_tree, elsewhere)
        assert (snapshot(), root.capacity.paused_until("paused")) == before
        root.cancel()


@pytest.mark.parametrize("name", ["spawn", "wait", "waiting", "expense", "permit"])
async def test_asyncio_in_another_thread_gets_the_same_error(name):
    async def elsewhere():
        with pytest.raises(RuntimeError, match=WRONG_THREAD):
            await MISUSES[name](root, child)

    async with open_session(capacity=Capacity()) as root:
        child = start_subagent(root, forever)
        await trio.to_thread.run_sync(asyncio.run, elsewhere())
        root.cancel()


async def test_a_wait_that_was_made_here_cannot_be_entered_there():
    async with open_session() as root:
        with pytest.raises(RuntimeError, match=WRONG_THREAD):
            await trio.to_thread.run_sync(trio.run, enter, root.waiting())


@pytest.mark.parametrize("shared", [Capacity, Budget])
async def test_the_error_names_what_is_shared(shared):
    options = {shared.__name__.lower(): shared()}
    async with open_session(**options):
        with pytest.raises(RuntimeError, match=f"^another thread is using this {shared.__name__},"):
            await trio.to_thread.run_sync(run_outside_the_tree, enter, open_session(**options))


async def test_a_pause_or_a_permit_alone_keeps_a_capacity_in_its_thread():
    paused, lent = Capacity(), Capacity()
    paused.pause("p", 60)
    async with lent.permit(None):
        for capacity in (paused, lent):
            with pytest.raises(RuntimeError, match=WRONG_THREAD):
                await trio.to_thread.run_sync(capacity.resize)


async def test_one_thread_after_another_may_use_the_same_objects():
    capacity, budget, own = Capacity(total=1), Budget(usd=9), Budget(usd=9)

    async def use():
        async with open_session(capacity=capacity, budget=budget) as root:
            capacity.pause("p", 0)
            await capacity.unpaused("p/a")
            async with capacity.permit(None):
                start_subagent(root, sleep, 0, budget=own).session.charge(usd=1)
        return root

    await use()
    closed = await trio.to_thread.run_sync(trio.run, use)
    await use()
    closed.charge(usd=1)
    assert (budget.spent, own.spent) == (Usage(usd=4), Usage(usd=3))


async def test_a_closed_tree_cannot_charge_a_budget_that_has_moved_to_another_thread():
    budget = Budget(usd=1)
    async with open_session(budget=budget) as closed:
        pass
    async with open_session(budget=budget):
        with pytest.raises(RuntimeError, match=WRONG_THREAD):
            await trio.to_thread.run_sync(closed.charge, 1)
    assert budget.spent == Usage()


async def test_a_tree_in_a_thread_leaves_the_session_that_started_the_thread_alone():
    async def own_tree():
        async with open_session() as root:
            await spawn_subagent(root, look)

    async def look(session):
        states.append(outer.state)

    states = []
    async with open_session() as outer:
        await trio.to_thread.run_sync(trio.run, own_tree)
    assert states == ["running"]


def test_under_asyncio_the_error_names_the_way_out():
    with pytest.raises(RuntimeError) as caught:
        asyncio.run(enter(open_session()))
    assert str(caught.value) == (
        "open_session needs trio: start the program with trio.run, or under asyncio use "
        "nursery_guard.aio.open_session"
    )


async def test_a_session_says_which_threads_may_use_it():
    async with open_session() as root:
        assert root.is_in_this_thread
        assert not await trio.to_thread.run_sync(lambda: root.is_in_this_thread)
    assert await trio.to_thread.run_sync(lambda: root.is_in_this_thread)


async def test_savings_are_changed_only_in_their_own_thread():
    async with open_session(budget=Budget(usd=1)) as root:
        with root.savings() as savings, pytest.raises(RuntimeError, match=WRONG_THREAD):
            await trio.to_thread.run_sync(savings.keep, Usage(1))
