"""Starting, ending and stopping."""

import contextvars
import functools
import gc
import weakref

import pytest
import trio
import trio.testing

from nursery_guard import (
    DepthLimitError,
    Limits,
    SessionClosedError,
    SubagentCancelledError,
    current_session,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from nursery_guard.testing import assert_no_leaks
from tests.helpers import fail, forever, scheduled, sleep, slow_cleanup


@scheduled
async def test_a_session_knows_its_place():
    async def inner(session):
        assert current_session() is session
        assert (session.id, session.name, session.model) == ("r.1.1", "inner", None)
        assert (session.depth, session.run, session.is_monitor) == (3, 1, False)
        assert session.root is session.parent.parent is root
        assert repr(session) == "<Session 'inner' (r.1.1) running>"
        owner = trio.lowlevel.current_task().parent_nursery.parent_task
        assert owner.name == "outer"
        assert owner.parent_nursery.parent_task is main
        return session.statistics()

    main = trio.lowlevel.current_task()
    async with open_session(id="r") as root:
        assert repr(root) == "<RootSession 'root' (r) running>"
        assert (root.name, root.depth, root.parent, current_session()) == ("root", 1, None, root)
        child = start_subagent(root, spawn_subagent, inner, name="outer", model="a/b")
        assert repr(child) == "<Subagent 'outer' (r.1) queued>"
        assert (root.model, child.partial, weakref.ref(child)()) == (None, None, child)
        assert (root.children, child.name, child.session.model) == ((child,), "outer", "a/b")
        stats = await child.result()
        assert (stats.running, stats.live, stats.started, stats.monitors) == (0, 2, 2, 0)
        assert start_subagent(root, functools.partial(sleep)).name == "subagent"
    with pytest.raises(RuntimeError, match="no current session"):
        current_session()


@scheduled
async def test_a_child_gets_a_copy_of_the_context():
    var = contextvars.ContextVar("var")

    async def swap(session):
        seen = var.get()
        var.set("child")
        return seen

    async with open_session() as root:
        var.set("first")
        child = start_subagent(root, sleep)
        var.set("second")
        early = start_subagent(child.session, swap)
        assert await spawn_subagent(root, swap) == await early.result() == var.get() == "second"


@scheduled
async def test_the_slot_is_held_until_the_subtree_ends_and_free_before_the_end_shows():
    async def parent(session):
        start_subagent(session, slow_cleanup, 3)

    async with open_session(Limits(breadth=1)) as root:
        child = start_subagent(root, parent)
        await trio.sleep(1)
        assert child.state == "waiting"
        child.cancel()
        await trio.sleep(2)
        assert (child.state, root.statistics().running) == ("stopping", 1)
        await child.wait()
        assert (trio.current_time(), child.state, root.children) == (4, "cancelled", ())
        start_subagent(root, sleep)


@scheduled
async def test_cancelled_before_it_starts_it_never_runs_and_costs_no_count():
    ran = []

    async def mark(session):
        ran.append(session)

    async with open_session(Limits(tree=2)) as root:
        child = start_subagent(root, mark)
        start_subagent(child.session, mark)
        child.session.start_soon(trio.sleep_forever)
        child.cancel()
        await child.wait()
        assert (ran, child.state, root.statistics().started) == ([], "cancelled", 0)


@pytest.mark.parametrize("fn", [lambda session: 1, trio.sleep_forever])
@scheduled(count=1)
async def test_a_function_that_cannot_be_run_costs_no_count(fn):
    async with open_session() as root:
        with pytest.raises(TypeError, match=r"must be an async function|positional argument"):
            await spawn_subagent(root, fn)
    assert root.statistics().started == 0


@scheduled(count=1)
async def test_any_callable_that_gives_an_awaitable_will_do():
    class Later:
        def __init__(self, session):
            self.session = session

        def __await__(self):
            return sleep(self.session, 1, "ok").__await__()

    async with open_session() as root:
        assert await spawn_subagent(root, Later) == "ok"


@scheduled
async def test_nothing_starts_under_an_ended_session():
    async with open_session() as root:
        child = start_subagent(root, sleep, 0)
        with pytest.raises(SessionClosedError, match="'sleep'"):  # and never trio's RuntimeError
            await keep_starting_until_closed(child.session)
    for start in (start_subagent, start_monitor):
        with pytest.raises(SessionClosedError):
            start(root, sleep)
    with pytest.raises(SessionClosedError):
        root.start_soon(trio.sleep, 1)
    assert_no_leaks(root)


async def keep_starting_until_closed(session):
    for pause in range(1, 20):
        for _ in range(pause):
            await trio.lowlevel.checkpoint()
        start_subagent(session, sleep, 0)


@pytest.mark.parametrize("outside", [False, True])
@scheduled
async def test_under_a_cancelled_session_a_start_gives_a_cancelled_handle(outside):
    with trio.CancelScope() as scope:
        async with open_session(Limits(breadth=1)) as root:
            start_subagent(root, slow_cleanup, 1)
            await trio.sleep(1)
            (scope if outside else root).cancel()
            late = start_subagent(root, fail, AssertionError())
            assert start_monitor(root, forever).session.is_monitor
            assert late.state == "cancelled"
            with (
                trio.CancelScope(shield=True),
                trio.testing.assert_checkpoints(),
                pytest.raises(SubagentCancelledError),
            ):
                await spawn_subagent(root, fail, AssertionError())
            with pytest.raises(SessionClosedError):
                start_subagent(late.session, sleep)
    assert scope.cancelled_caught == outside
    assert root.statistics().started == 1


@scheduled
async def test_a_return_waits_for_background_children_and_helpers():
    async def parent(session):
        start_subagent(session, sleep, 5)
        session.start_soon(trio.sleep, 7)
        return "done"

    async with open_session() as root:
        assert await spawn_subagent(root, parent) == "done"
        assert trio.current_time() == 7
        last = start_subagent(root, sleep, 3)
    assert (trio.current_time(), last.state) == (10, "completed")


@scheduled
async def test_a_helper_belongs_to_its_session_and_is_not_counted():
    seen = []

    async def helper():
        seen.append((current_session(), trio.lowlevel.current_task().name))

    async with open_session(Limits(tree=1)) as root:
        child = start_subagent(root, sleep)
        child.session.start_soon(helper)
    assert seen == [(child.session, f"helper of 'sleep' ({child.id})")]


@scheduled
async def test_cancel_is_idempotent_and_takes_the_subtree():
    async def parent(session):
        session.heartbeat("half")
        session.heartbeat()
        await spawn_subagent(session, forever)

    async with open_session() as root:
        child = start_subagent(root, parent)
        await trio.sleep(1)
        (grandchild,) = child.session.children
        child.cancel()
        child.cancel()
        assert child.state == grandchild.state == "stopping"
        with pytest.raises(SubagentCancelledError, match=r"'parent' .* was cancelled") as caught:
            await child.result()
        child.session.heartbeat("too late")
        child.cancel()
        assert caught.value.partial == child.partial == "half"
        assert child.state == grandchild.state == "cancelled"


@scheduled
async def test_root_cancel_ends_the_block_quietly():
    async with open_session() as root:
        child = start_subagent(root, forever)
        root.cancel()
        await trio.sleep_forever()
    assert child.state == "cancelled"


@scheduled
async def test_an_outer_deadline_cancels_the_tree_while_the_root_is_leaving():
    with trio.move_on_after(1) as scope:
        async with open_session() as root:
            child = start_subagent(root, slow_cleanup, 2)
    assert (scope.cancelled_caught, child.state, trio.current_time()) == (True, "cancelled", 3)


@scheduled
async def test_cancelling_the_caller_of_spawn_cancels_the_child_and_sees_it_out():
    async with open_session() as root:
        with trio.move_on_after(1):
            await spawn_subagent(root, slow_cleanup, 2)
        assert (trio.current_time(), root.statistics().live) == (3, 0)
        with trio.move_on_after(0):
            await spawn_subagent(root, sleep)
        assert root.statistics().started == 1


@scheduled
async def test_cancelling_any_other_wait_leaves_the_child_running():
    async with open_session() as root:
        child = start_subagent(root, sleep, 10, "ok")
        for wait in (child.wait, child.result, lambda: wait_any([child])):
            with trio.move_on_after(1):
                await wait()
        assert child.state == "running"
        assert await child.result() == "ok"


@scheduled
async def test_the_first_cause_wins():
    async def swallow(session):
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        return "late"

    async def raise_with_a_slow_child(session):
        start_subagent(session, slow_cleanup, 5)
        await fail(session, KeyError(), 0.5)

    async with open_session() as root:
        children = [start_subagent(root, fn) for fn in (swallow, raise_with_a_slow_child)]
        await trio.sleep(1)
        for child in children:
            child.cancel()
        with pytest.raises(KeyError):
            await children[1].result()
    assert [child.state for child in children] == ["cancelled", "failed"]


@scheduled
async def test_an_abort_takes_no_time_of_its_own(log):
    async def nest(session):
        await spawn_subagent(session, nest if session.depth < 9 else forever)

    async with open_session(Limits(depth=10)) as root:
        start_subagent(root, nest)
        await trio.sleep(1)
        root.cancel()
    assert (trio.current_time(), log.text) == (1, "")


@scheduled
async def test_a_monitor_counts_against_monitors_alone_and_cannot_spawn():
    async def watch(session):
        for start in (start_subagent, start_monitor):
            with pytest.raises(DepthLimitError):
                start(session, sleep)
        return session.statistics()

    async with open_session(Limits(depth=1, tree=1, breadth=1, live=1)) as root:
        stats = await start_monitor(root, watch).result()
    assert (stats.running, stats.live, stats.started, stats.monitors) == (0, 0, 0, 1)


@scheduled
async def test_a_monitor_is_cancelled_once_its_owners_function_and_subagents_have_ended():
    monitors = []

    async def owner(session):
        monitors.append(start_monitor(session, forever))
        start_monitor(session, sleep, 1)
        await spawn_subagent(session, sleep, 2)
        start_subagent(session, sleep, 3)
        session.start_soon(late_monitor, session)

    async def late_monitor(session):
        await trio.sleep(2)
        assert monitors[0].state == "running"
        await trio.sleep(2)
        monitors.append(start_monitor(session, forever))

    async with open_session() as root:
        await spawn_subagent(root, owner)
        monitors.append(start_monitor(root, forever))
    assert trio.current_time() == 6
    assert [monitor.state for monitor in monitors] == ["cancelled"] * 3


@scheduled(count=2)
async def test_the_core_keeps_no_ended_session():
    refs = []

    async def note(session, then, *args):
        refs.append(weakref.ref(session))
        await then(session, *args)

    async with open_session() as root:
        await spawn_subagent(root, note, spawn_subagent, note, sleep)
        with pytest.raises(KeyError):
            await spawn_subagent(root, note, fail, KeyError)
        with trio.move_on_after(1):
            await spawn_subagent(root, note, forever)
        await resume_subagent(root, start_subagent(root, note, sleep), note, sleep).wait()
        await trio.sleep(1)
        gc.collect()
        assert [ref() for ref in refs] == [None] * 6


@scheduled(count=1)
async def test_every_async_function_is_a_checkpoint():
    with trio.testing.assert_checkpoints():
        async with open_session():
            pass
    async with open_session() as root:
        child = start_subagent(root, sleep, 0)
        for _ in range(2):  # running, then ended
            for call in (child.wait, child.result, lambda: wait_any([child])):
                with trio.testing.assert_checkpoints():
                    await call()
        with trio.testing.assert_checkpoints():
            await spawn_subagent(root, sleep, 0)
        with trio.testing.assert_checkpoints():
            async with root.waiting():
                pass


async def test_a_call_from_another_thread_is_an_error_and_changes_nothing():
    async with open_session() as root:
        before = root.statistics()
        for call in (
            lambda: start_subagent(root, sleep),
            lambda: root.start_soon(trio.sleep, 1),
            lambda: root.charge(1),
            root.heartbeat,
            root.cancel,
        ):
            with pytest.raises(RuntimeError, match="own trio thread"):
                await trio.to_thread.run_sync(call)
        assert root.statistics() == before
    await trio.to_thread.run_sync(root.cancel)  # it has ended, so there is nothing to change


@scheduled
async def test_the_first_cause_stands_when_an_ancestor_is_cancelled_later():
    async with open_session() as root:
        child = start_subagent(root, slow_cleanup, 5, timeout=1)
        await trio.sleep(2)
        root.cancel()
    assert child.state == "timed_out"


@scheduled
async def test_a_root_that_opens_in_a_cancelled_scope_runs_its_body_and_starts_nothing():
    with trio.CancelScope() as scope:
        scope.cancel()
        async with open_session() as root:
            child = start_subagent(root, fail, AssertionError())
    assert (scope.cancelled_caught, child.state) == (True, "cancelled")


@scheduled(count=1)
async def test_after_a_nested_root_the_current_session_is_the_one_around_it_again():
    async with open_session() as outer:
        async with open_session() as inner:
            assert current_session() is inner
        assert current_session() is outer


@scheduled(count=1)
async def test_the_handle_of_an_ended_run_keeps_neither_its_context_nor_its_helpers_arguments():
    class Large:
        pass

    var = contextvars.ContextVar("var")
    async with open_session() as root:
        token = var.set(Large())
        ref = weakref.ref(var.get())
        child = start_subagent(root, sleep)
        child.session.start_soon(sleep, var.get())
        var.reset(token)
        await child.wait()
        await trio.sleep(1)
        gc.collect(1)
        assert (ref(), child.state) == (None, "completed")


@scheduled
async def test_a_root_calls_back_as_its_tree_closes():
    states = []
    async with open_session() as root:
        root.on_end(lambda: states.append(root.state))
        assert not states
    root.on_end(lambda: states.append("late"))
    assert states == ["completed", "late"]
