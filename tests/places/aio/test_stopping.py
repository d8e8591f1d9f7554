"""Cancels, errors and Ctrl-C end the tree, wait for its cleanup, and come out as usual."""

import asyncio
import contextlib
import subprocess
import sys

import attrs
import pytest
import trio

from nursery_guard import Limits, Session, SubagentCancelledError, aio
from tests.helpers import output_after_ctrl_c
from tests.places.aio.helpers import Hang, on_asyncio_run


async def in_the_foreground(root, hang):
    await root.spawn(hang)


async def in_the_background(root, hang):
    await root.start(hang)
    await asyncio.sleep(1000)


async def while_leaving(root, hang):
    await root.start(hang)


async def in_a_gather(root, hang):
    await asyncio.gather(root.spawn(Hang()), root.spawn(hang))


async def in_a_task_group(root, hang):
    async with asyncio.TaskGroup() as group:
        group.create_task(root.spawn(Hang()))
        group.create_task(root.spawn(hang))


each_body = pytest.mark.parametrize(
    "body", [in_the_foreground, in_the_background, while_leaving, in_a_gather, in_a_task_group]
)


async def then(hang, action):
    await hang.started.wait()
    await asyncio.sleep(0.005)
    action()


@each_body
@on_asyncio_run
async def test_a_timeout_ends_the_tree(body, log):
    hang = Hang()
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as timeout, aio.open_session() as root:
            timer = asyncio.create_task(then(hang, lambda: timeout.reschedule(0)))
            await body(root, hang)
    assert (hang.cleaned, timer.done(), log.records) == (True, True, [])


@each_body
@on_asyncio_run
async def test_the_roots_own_cancel_ends_the_block_in_silence(body, log):
    hang = Hang()
    async with aio.open_session() as root:
        session = await root.call(lambda session: session)
        token = await aio.run(trio.lowlevel.current_trio_token)
        timer = asyncio.create_task(then(hang, lambda: token.run_sync_soon(session.cancel)))
        await body(root, hang)
    assert (hang.cleaned, timer.done(), log.records) == (True, True, [])


@on_asyncio_run
async def test_a_cancel_comes_out_as_the_same_object_even_along_with_the_roots_own():
    hang, seen = Hang(), []

    async def host():
        try:
            async with aio.open_session() as root:
                await root.start(hang)
                await hang.started.wait()
                try:
                    await root.call(Session.cancel)
                    await asyncio.sleep(1000)
                except asyncio.CancelledError:
                    asyncio.current_task().cancel("from outside")
                    try:
                        await asyncio.sleep(1000)
                    except asyncio.CancelledError as cancel:
                        seen.append(cancel)
                        raise
        except asyncio.CancelledError as cancel:
            return cancel is seen[0], asyncio.current_task().cancelling(), hang.cleaned

    assert await asyncio.create_task(host()) == (True, 1, True)


@attrs.frozen
class FrozenError(Exception):
    pass


@pytest.mark.parametrize("error", [KeyError(), FrozenError(), SystemExit(), KeyboardInterrupt()])
@pytest.mark.parametrize("where", ["body", "child", "linked child"])
@on_asyncio_run
async def test_an_exception_ends_the_tree_and_comes_out_as_itself(error, where):
    async def fail(portal):
        raise error

    hang = Hang()
    with pytest.raises(type(error)) as caught:  # noqa: PT012
        async with aio.open_session() as root:
            await root.start(hang)
            await hang.started.wait()
            if where == "linked child":
                await root.start(fail, linked=True)
                await asyncio.sleep(1000)
            await (root.spawn(fail) if where == "child" else fail(root))
    assert (caught.value is error, hang.cleaned) == (True, True)


@on_asyncio_run
async def test_a_failing_sibling_in_a_task_group_ends_the_tree():
    hang = Hang()

    async def host():
        async with aio.open_session() as root:
            await root.spawn(hang)

    async def both():
        async with asyncio.TaskGroup() as group:
            group.create_task(host())
            group.create_task(then(hang, lambda: 1 / 0))

    with pytest.RaisesGroup(ZeroDivisionError):
        await asyncio.create_task(both())  # Python 3.11's TaskGroup leaves its task's count up
    assert hang.cleaned


@on_asyncio_run
async def test_a_cancel_at_any_turn_of_the_loop_leaves_nothing_behind():
    async def host():
        async with aio.open_session() as root:
            await root.spawn(Hang())

    for turns in range(0, 60, 3):
        task = asyncio.create_task(host())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()


@on_asyncio_run
async def test_every_child_that_starts_has_its_handle_come_back():
    handles, hang = [], Hang()

    async def starter(root):
        while True:
            handles.append(await root.start(hang))

    async with aio.open_session(Limits(breadth=1000, live=None, tree=None)) as root:
        for turns in range(1, 40):
            task = asyncio.create_task(starter(root))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        assert await root.call(lambda home: home.statistics().running) == len(handles)
        for handle in handles:
            handle.cancel()


@on_asyncio_run
async def test_a_call_that_outruns_its_timeout_returns_and_leaves_no_cancel_behind():
    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep(0.02)
        return "done"

    async with asyncio.timeout(0.005):
        value = await aio.run(stubborn)
    assert value == "done"
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(0.005):
            await aio.run(stubborn)
            await asyncio.sleep(1000)


@on_asyncio_run
async def test_a_swallowed_cancel_comes_again_after_the_grace_period(log):
    started = asyncio.Event()

    async def stubborn(portal):
        started.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
        await asyncio.sleep(1000)

    async with aio.open_session(stop_grace=0.02) as root:
        await root.start(stubborn)
        await started.wait()
        with contextlib.suppress(asyncio.CancelledError):
            await root.call(Session.cancel)
            await asyncio.sleep(1000)
        await asyncio.sleep(1000)
    assert "in stubborn" in log.text


@on_asyncio_run
async def test_the_rest_of_a_cancelled_gather_is_waited_for():
    slow = Hang()

    async def agent(portal):
        await asyncio.gather(asyncio.sleep(1000), slow())

    async with aio.open_session() as root:
        handle = await root.start(agent)
        await slow.started.wait()
        handle.cancel()
        with pytest.raises(SubagentCancelledError):
            await handle.result()
        assert slow.cleaned


@pytest.mark.parametrize("cancelled", [False, True])
@on_asyncio_run
async def test_a_task_that_a_shared_client_started_is_left_alone(cancelled):
    hang, tasks = Hang(), []

    async def agent(portal):
        tasks.append(asyncio.create_task(asyncio.sleep(1000)))
        await (hang() if cancelled else asyncio.sleep(0))

    async with aio.open_session() as root:
        handle = await root.start(agent)
        if cancelled:
            await hang.started.wait()
            handle.cancel()
    assert (tasks[0].done(), tasks[0].cancelling()) == (False, 0)
    tasks[0].cancel()
    await asyncio.wait(tasks)


@on_asyncio_run
async def test_a_shared_task_in_the_middle_of_its_own_timeout_is_let_go():
    hang, tasks = Hang(), []

    async def shared():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await hang()
        await asyncio.sleep(1000)

    async def agent(portal):
        tasks.append(asyncio.create_task(shared()))
        while not tasks[0].cancelling():  # noqa: ASYNC110
            await asyncio.sleep(0)

    async with aio.open_session(stop_grace=0.2) as root:
        await root.spawn(agent)
    assert (hang.cleaned, tasks[0].done()) == (True, False)
    tasks[0].cancel()
    await asyncio.wait(tasks)


@on_asyncio_run
async def test_a_task_that_its_own_subagent_cancelled_is_seen_out_however_long_it_cleans_up():
    async def tool():
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(1000)

    async def agent(portal):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.001):
                await asyncio.gather(asyncio.sleep(1000), tool())

    async with aio.open_session(stop_grace=0.02) as root:
        await root.spawn(agent)
        assert asyncio.all_tasks() == {asyncio.current_task()}


@on_asyncio_run
async def test_a_timeout_comes_out_though_the_roots_own_cancel_cuts_its_cleanup_short():
    async def retry(root):
        try:
            await asyncio.sleep(1000)
        finally:
            await root.call(Session.cancel)
            await asyncio.sleep(1000)

    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as timeout, aio.open_session() as root:
            timeout.reschedule(0)
            try:
                raise ConnectionError
            except ConnectionError:  # this hides the first cancel from the second's context
                await retry(root)


@on_asyncio_run
async def test_a_task_group_that_failed_in_a_task_of_its_own_hides_no_later_error():
    async def fail(portal):
        raise ConnectionError

    async def fan_out(root):
        async with asyncio.TaskGroup() as group:
            group.create_task(root.spawn(fail))

    with pytest.raises(ConnectionError):  # noqa: PT012
        async with aio.open_session() as root:
            with pytest.RaisesGroup(ConnectionError):
                await asyncio.create_task(fan_out(root))
            await root.start(fail, linked=True)
            await asyncio.sleep(1000)


@on_asyncio_run
async def test_closing_an_async_generator_ends_its_tree():
    hang = Hang()

    async def stream():
        async with aio.open_session() as root:
            await root.start(hang)
            await hang.started.wait()
            yield

    async with contextlib.aclosing(stream()) as items:
        await anext(items)
    assert hang.cleaned


PROGRAM = """
import asyncio, signal, threading
from nursery_guard import aio

async def agent(portal):
    try:
        if portal.depth < 3:
            await portal.spawn(agent)
        print("ready", flush=True)
        await asyncio.sleep(60)
    finally:
        await asyncio.sleep(0.001)
        print("cleaned", portal.depth)

async def main():
    async with aio.open_session() as root:
        await agent(root)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    print("threads", threading.active_count())
"""


def test_a_real_ctrl_c_unwinds_every_level_from_the_bottom_up():
    output = output_after_ctrl_c(PROGRAM, timeout=60)
    assert output.splitlines() == ["cleaned 3", "cleaned 2", "cleaned 1", "threads 1"]


ABANDONING = """
import asyncio, gc
from nursery_guard import aio

async def agent(portal):
    asyncio.get_running_loop().stop()
    await asyncio.sleep(1000)

async def main(agent):
    async with aio.open_session(stop_grace=0.01) as root:
        print(await root.spawn(agent), flush=True)

loop = asyncio.new_event_loop()
loop.create_task(main(agent))
loop.run_forever()
loop.close()
gc.collect()
asyncio.run(main(lambda portal: asyncio.sleep(0, "still working")))
"""


@pytest.mark.integration
def test_an_abandoned_loop_holds_up_neither_later_trees_nor_the_exit():
    done = subprocess.run([sys.executable, "-c", ABANDONING], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"still working\n")
