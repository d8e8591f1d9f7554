"""The threads in which the library does its own blocking work."""

import threading

import pytest
import trio

from nursery_guard._util.blocking import clock_is_held, run_blocking
from nursery_guard.testing import run_seeded


async def test_the_thread_has_ended_when_its_value_or_error_arrives():
    assert not (await run_blocking(threading.current_thread)).is_alive()
    with pytest.raises(ValueError, match="invalid literal"):
        await run_blocking(int, "seven")


async def test_nothing_starts_under_a_cancel():
    calls = []
    with trio.CancelScope() as scope:
        scope.cancel()
        await run_blocking(calls.append, 1)
    assert (scope.cancelled_caught, calls) == (True, [])


async def test_a_cancel_waits_for_the_work_and_keeps_its_value():
    token, cancelled = trio.lowlevel.current_trio_token(), threading.Event()

    def work():
        token.run_sync_soon(scope.cancel)
        token.run_sync_soon(cancelled.set)
        return cancelled.wait(60)

    with trio.CancelScope() as scope:
        value = await run_blocking(work)
    assert value is True


def test_abandoned_work_holds_no_clock_and_may_outlive_the_run():
    release, threads = threading.Event(), []

    def work(token, scope):
        threads.append(threading.current_thread())
        token.run_sync_soon(scope.cancel)
        release.wait(60)

    async def scenario():
        with trio.CancelScope() as scope:
            await run_blocking(work, trio.lowlevel.current_trio_token(), scope, abandon=True)
        return clock_is_held()

    assert run_seeded(scenario, seed=0) is False
    assert threads[0].is_alive()
    release.set()
    threads[0].join()  # an exception in it would fail the test
