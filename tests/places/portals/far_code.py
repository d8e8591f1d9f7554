"""Helpers for code that runs elsewhere. Every process loads this, so it imports little."""

import asyncio
import contextlib
import functools
import inspect
import math
import os
import time
from contextlib import asynccontextmanager

import trio

from nursery_guard import BudgetExhaustedError, aio, open_session, spawn_subagent, start_subagent
from nursery_guard.portals import Cancelled


async def sleep(session, seconds=math.inf):
    await trio.sleep(seconds)


async def nap(seconds):
    """Sleep in whatever way this place does."""
    if trio.lowlevel.in_trio_task():
        await trio.sleep(seconds)
    elif asyncio._get_running_loop() is not None:
        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)  # noqa: ASYNC251


async def hang(portal):
    """Say "hanging", and wait for a cancel."""
    portal.heartbeat("hanging")
    await portal.call(sleep)


def cleanup():
    """Trio's way of letting cleanup wait. The other places need none."""
    return (
        trio.CancelScope(shield=True) if trio.lowlevel.in_trio_task() else contextlib.nullcontext()
    )


def as_plain(body):
    if not inspect.isfunction(body):  # it has been given a place already
        return body

    @functools.wraps(body, assigned=["__name__"], updated=[])
    def plain(portal, *args):
        try:
            body(_Awaited(portal), *args).send(None)
        except StopIteration as end:
            return end.value

    return plain


class _Awaited:
    """A blocking portal or handle, with the signatures of an async one."""

    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        return getattr(self._blocking, name)

    async def spawn(self, fn, *args, **options):
        return self._blocking.spawn(as_plain(fn), *args, **options)

    async def start(self, fn, *args, **options):
        return _Awaited(self._blocking.start(as_plain(fn), *args, **options))

    async def call(self, fn, /, *args, **kwargs):
        return self._blocking.call(fn, *args, **kwargs)

    @asynccontextmanager
    async def enter(self, fn, /, *args, **kwargs):
        with self._blocking.enter(fn, *args, **kwargs) as value:
            yield value

    async def wait(self):
        self._blocking.wait()

    async def result(self):
        return self._blocking.result()


def spin(portal):
    """Report this process's id, and never yield again."""
    portal.charge(tokens=1)
    with contextlib.suppress(Cancelled):  # a prompt cancel can arrive before this call returns
        portal.heartbeat(os.getpid())
    while True:
        pass


async def in_own_trio(fn, *args):
    """Run a trio function in this place, away from home."""
    if trio.lowlevel.in_trio_task():
        return await fn(*args)
    if asyncio._get_running_loop() is not None:
        return await asyncio.to_thread(trio.run, fn, *args)
    return trio.run(fn, *args)


async def pay(session):
    session.charge(usd=1, tokens=10)


async def spend_in_a_tree(budget=None, observers=()):
    async with open_session(id="inner", budget=budget, observers=observers) as inner:
        try:
            for _ in range(40):
                await spawn_subagent(inner, pay)
        except BudgetExhaustedError as refusal:
            return refusal


async def spend_in_an_aio_tree(budget=None):
    with contextlib.suppress(BudgetExhaustedError):
        async with aio.open_session(budget=budget) as inner:
            for _ in range(40):
                await inner.spawn(pay)


async def pay_and_hang():
    async with open_session() as inner:
        child = start_subagent(inner, sleep)
        await pay(inner)
        await child.result()
