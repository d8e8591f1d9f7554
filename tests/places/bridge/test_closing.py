import asyncio
import contextlib
import signal
import sys
import threading
import time

import pytest
import trio

from nursery_guard import open_session, spawn_subagent, start_subagent
from nursery_guard.bridge import open_bridge, to_asyncio, to_trio
from nursery_guard.testing import assert_no_leaks
from tests.helpers import output_after_ctrl_c
from tests.places.bridge.helpers import LONG, Flag, Hang, throw


async def test_a_bridge_is_needed_and_belongs_outside_the_session():
    async with open_session():
        with pytest.raises(RuntimeError, match="needs a bridge"):
            await to_asyncio(asyncio.sleep, 0)
        with pytest.raises(RuntimeError, match="Open it first"):
            await open_bridge().__aenter__()


async def test_an_error_in_the_body_leaves_as_itself_and_the_loop_is_closed():
    async def get_loop():
        return asyncio.get_running_loop()

    error = KeyError()
    with pytest.raises(KeyError) as caught:  # noqa: PT012
        async with open_bridge():
            loop = await to_asyncio(get_loop)
            raise error
    assert caught.value is error
    assert loop.is_closed()


async def test_a_cancelled_block_still_waits_for_its_worker_threads():
    done = Flag()

    async def leave_a_thread():
        asyncio.get_running_loop().run_in_executor(None, lambda: (time.sleep(0.02), done.set()))

    with trio.CancelScope() as scope:
        async with open_bridge():
            await to_asyncio(leave_a_thread)
            scope.cancel()
    assert (scope.cancelled_caught, done.is_set()) == (True, True)


async def test_a_task_that_escapes_the_block_is_seen_out_and_told_why():
    hang = Hang()

    async def escapee():
        with pytest.raises(RuntimeError, match="ended during this call"):
            await to_asyncio(hang.in_asyncio)
        with pytest.raises(RuntimeError, match="has ended"):
            await to_asyncio(hang.in_asyncio)

    async with trio.open_nursery() as nursery:
        async with open_bridge():
            nursery.start_soon(escapee)
            await hang.started.seen_in_trio()
        assert hang.cleaned


async def test_closing_does_not_cut_short_a_cleanup_that_is_under_way():
    hang = Hang()

    async def escapee():
        with scope, contextlib.suppress(RuntimeError):
            await to_asyncio(hang.in_asyncio)

    async with trio.open_nursery() as nursery, open_bridge():
        scope = trio.CancelScope()
        nursery.start_soon(escapee)
        await hang.started.seen_in_trio()
        scope.cancel()
        await hang.cleaning.seen_in_trio()
    assert hang.cleaned


async def test_asyncio_code_cannot_stop_the_loop():
    async def stop():
        asyncio.get_running_loop().stop()
        return await asyncio.sleep(0.001, "still here")

    async with open_bridge():
        assert await to_asyncio(stop) == "still here"


async def in_a_tool_task(error):
    await asyncio.gather(throw(error), return_exceptions=True)
    await asyncio.sleep(LONG)


async def in_a_callback(error):
    def callback():
        raise error

    asyncio.get_running_loop().call_soon(callback)
    await asyncio.sleep(LONG)


async def in_trio_work(error):
    with contextlib.suppress(BaseException):
        await to_trio(throw, error)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("where", [throw, in_a_tool_task, in_a_callback, in_trio_work])
async def test_an_interruption_on_either_side_ends_the_tree_and_leaves_unwrapped(kind, where):
    error, sibling = kind(), Hang()
    with pytest.raises(kind) as caught:  # noqa: PT012
        async with open_bridge(), open_session() as root:
            start_subagent(root, lambda _: to_asyncio(sibling.in_asyncio))
            await sibling.started.seen_in_trio()
            await spawn_subagent(root, lambda _: to_asyncio(where, error))
    assert caught.value is error
    assert sibling.cleaned
    assert_no_leaks(root)


async def test_an_interruption_beats_an_error_in_cleanup_which_is_logged(log):
    error = OSError()

    async def work():
        try:
            await to_trio(sys.exit)
        finally:
            raise error

    async with open_bridge():
        with pytest.raises(SystemExit):
            await to_asyncio(work)
    assert log.errors() == [error]


async def test_an_exit_between_calls_is_not_lost():
    async def get_loop():
        return asyncio.get_running_loop()

    with pytest.raises(SystemExit):
        async with open_bridge():
            (await to_asyncio(get_loop)).call_soon_threadsafe(sys.exit)


def test_ctrl_c_during_cleanup_waits_for_it_and_is_not_lost():
    hang = Hang()

    async def work():
        try:
            await hang.in_asyncio()
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await to_trio(int)

    async def main():
        async with open_bridge():
            with trio.CancelScope() as scope:
                await to_asyncio(lambda: asyncio.gather(work(), to_trio(scope.cancel)))

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert hang.cleaned


PROGRAM = """
import asyncio, signal, threading, trio
from nursery_guard import open_session, spawn_subagent
from nursery_guard.bridge import open_bridge, to_asyncio, to_trio

async def think(session):
    try:
        if session.depth < 3:
            await to_trio(spawn_subagent, session, agent)
        print("ready", flush=True)
        await asyncio.sleep(60)
    finally:
        await asyncio.sleep(0.001)
        print("cleaned", session.depth)

async def agent(session):
    await to_asyncio(think, session)

async def main():
    async with open_bridge(), open_session() as root:
        await agent(root)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(main)
except KeyboardInterrupt:
    print("threads", threading.active_count())
"""


def test_a_real_ctrl_c_unwinds_every_level_from_the_bottom_up():
    output = output_after_ctrl_c(PROGRAM, timeout=LONG)
    assert output.splitlines() == ["cleaned 3", "cleaned 2", "cleaned 1", "threads 1"]
