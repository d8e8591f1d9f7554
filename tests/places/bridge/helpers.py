"""The bridge needs the real clock, so these tests keep in step by flags, never by sleeping."""

import asyncio
import threading
from contextlib import asynccontextmanager

import trio

from nursery_guard import open_session
from nursery_guard.bridge import open_bridge, to_asyncio
from nursery_guard.testing import assert_no_leaks

LONG = 30
"""Seconds. Only a test that is failing waits this long."""


@asynccontextmanager
async def bridged(*args, **options):
    """A root under a bridge, which must leave no asyncio task and no slot behind."""
    with trio.fail_after(LONG):
        async with open_bridge():
            async with open_session(*args, **options) as root:
                yield root
            assert await to_asyncio(other_tasks) == set()
    assert_no_leaks(root)


async def other_tasks():
    return asyncio.all_tasks() - {asyncio.current_task()}


class Flag(threading.Event):
    async def seen_in_trio(self):
        assert await trio.to_thread.run_sync(self.wait, LONG)

    async def seen_in_asyncio(self):
        assert await asyncio.to_thread(self.wait, LONG)


class Hang:
    """Work for either side that never ends, and whose cleanup takes a moment."""

    def __init__(self):
        self.started, self.cleaning, self.cleaned = Flag(), Flag(), False

    async def in_trio(self, *_):
        try:
            self.started.set()
            await trio.sleep_forever()
        finally:
            self.cleaning.set()
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
            self.cleaned = True

    async def in_asyncio(self, *_):
        try:
            self.started.set()
            await asyncio.sleep(2 * LONG)
        finally:
            self.cleaning.set()
            await asyncio.sleep(0.01)
            self.cleaned = True


async def cancel_at(flag, fn, *args):
    """Run `to_asyncio(fn, *args)`, and cancel it once the flag is set."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(to_asyncio, fn, *args)
        await flag.seen_in_trio()
        nursery.cancel_scope.cancel()


async def throw(error):
    raise error
