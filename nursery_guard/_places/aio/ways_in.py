"""The three ways from an asyncio program into trio."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeVar, overload

import trio

import nursery_guard
from nursery_guard._places.aio.trio_thread import client_of_shared_thread, under_shared_thread
from nursery_guard._places.crossing.asyncio_runner import FarLoop, current_loop
from nursery_guard._places.crossing.blocks import Block
from nursery_guard._places.crossing.call_client import CallClient, current_client
from nursery_guard._places.crossing.call_server import CallServer, PendingCall, call_at_home
from nursery_guard._places.crossing.callers import AsyncioCaller
from nursery_guard._places.crossing.task_tracker import TaskFactory
from nursery_guard._places.portals.home_calls import SessionServer
from nursery_guard._places.portals.local import OnAsyncio
from nursery_guard._places.portals.nested_trees import PortalEnclosure, set_current_portal
from nursery_guard._util.checks import check_callable
from nursery_guard._util.enclosure import far_session
from nursery_guard._util.interrupts import protected_asynccontextmanager, protected_contextmanager
from nursery_guard.portals import Portal

T = TypeVar("T")

TICK = 0.1
"""Seconds. ipykernel acts on an interrupt only when something else wakes its loop."""


def open_session(*args: Any, **options: Any) -> AbstractAsyncContextManager[Portal]:
    """Open a tree from asyncio. It takes the arguments of `nursery_guard.open_session`.

    Leaving the block waits for the background children. If the block raises or is cancelled, they
    are cancelled first, and the exception comes out as it is once their cleanup is done. So
    `asyncio.timeout`, a `TaskGroup` and Ctrl-C work as usual. If the tree is cancelled from within,
    or a linked child fails, the task that runs the block is cancelled.

    Before Python 3.13, a `TaskGroup` whose child has failed can leave its task marked as being
    cancelled. A tree that stops itself then raises `CancelledError` in that task, and logs the real
    error. A subagent that started the task cancels it. So if you handle a group's failure and carry
    on, run the group in a task of its own.

    Observers are called in the trio thread.

    Returns:
        A context manager that gives the root's `Portal`. What it spawns runs on this loop.

    Example:
        ```python
        async with aio.open_session(Limits(depth=3), budget=Budget(usd=5)) as root:
            answer = await root.spawn(agent, "Why tides?")
        ```
    """
    return _hold(lambda: nursery_guard.open_session(*args, **options), _RootBlock)


def enter(
    context_manager: AbstractAsyncContextManager[T] | AbstractContextManager[T],
) -> AbstractAsyncContextManager[T]:
    """Hold a trio context manager open in the trio thread, for a block of asyncio code.

    The manager sees the block's exception or cancel, and can cancel the block.

    Args:
        context_manager: Not yet entered, such as `open_trace(path)`, `open_quota(...)` or
            `open_host(...)`.

    Returns:
        A context manager that gives the same value. That value belongs to the trio thread: pass
        it to `open_session`, or use it through `run` or a portal.

    Example:
        ```python
        async with aio.enter(open_host(config)) as host:
            answer = await aio.run(host.run, "Why tides?")
        ```
    """
    return _hold(lambda: context_manager, Block)


@overload
async def run(trio_fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
@overload
async def run(trio_fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
async def run(trio_fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a trio function, async or plain, in the trio thread, and return its value or raise.

    Cancelling this cancels the function, and unwinds once its cleanup is done. If the function
    returns all the same, so does this, and the cancel arrives at the next `await`.

    Args:
        trio_fn: The function. Any `on_asyncio` subagents under it run on this loop.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Raises:
        RuntimeError: This is trio code, which can call the function itself.
    """
    check_callable("trio_fn", trio_fn)
    with _way_home() as (client, arrive):

        async def request(_: PendingCall) -> Any:
            arrive()
            return await call_at_home(trio_fn, *args, **kwargs)

        return await client.call(AsyncioCaller(), request)


@protected_asynccontextmanager
async def _hold(make_manager: Callable[[], Any], block: type[Block]) -> AsyncIterator[Any]:
    with _way_home() as (client, arrive):

        async def request(pending: PendingCall) -> bool:
            arrive()
            return await block(pending).hold(make_manager())

        async with client.enter(AsyncioCaller, request) as value:
            yield value


class _RootBlock(Block):
    """Gives the far code a portal, whose calls stop when the root does."""

    def furnish(self, value: Any) -> tuple[Portal, CallServer]:
        server = SessionServer(value, OnAsyncio())
        client = CallClient.to_thread(trio.lowlevel.current_trio_token(), server.receive)
        server.send = client.receive
        portal = Portal(client, server.identity)
        set_current_portal(portal, client)  # the block takes on this context
        return portal, server


@protected_contextmanager
def _way_home() -> Iterator[tuple[CallClient, Callable[[], None]]]:
    """Yield the client to trio, and a function for the request to call once it is there."""
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("nursery_guard.aio is for asyncio code. In trio, do without it")
    with _hosting(asyncio.get_running_loop()) as far_loop:
        around = far_session.get()

        def arrive() -> None:
            current_loop.set(far_loop)
            if isinstance(around, PortalEnclosure) and not around.shares_memory:
                far_session.set(around)  # this process's trio thread is still far from home

        client = current_client.get()
        if client is not None and not under_shared_thread.get():
            # Some other trio run started this code, and its sessions are in this context.
            yield client, arrive
        else:
            with client_of_shared_thread() as client:
                yield client, arrive


# What the host's loop needs while trio works for it. This runs in the loop's thread.


class _HostFactory(TaskFactory):
    """Wraps the loop's own task factory, and so also marks the loop as one that is in use."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop.get_task_factory())
        self.far_loop = FarLoop(loop)
        self.users = 0
        self._ticker: asyncio.TimerHandle | None = None
        loop.set_task_factory(self)
        if "ipykernel" in sys.modules:
            self._tick()

    def _tick(self) -> None:
        self._ticker = self.far_loop.loop.call_later(TICK, self._tick)

    def remove(self) -> None:
        if self._ticker is not None:
            self._ticker.cancel()
        if self.far_loop.loop.get_task_factory() is self:
            self.far_loop.loop.set_task_factory(self.inner)


@protected_contextmanager
def _hosting(loop: asyncio.AbstractEventLoop) -> Iterator[FarLoop]:
    """Make the loop fit to run subagents. The last user to leave puts it back as it was."""
    factory: object = loop.get_task_factory()
    if not isinstance(factory, _HostFactory):
        factory = _HostFactory(loop)
    factory.users += 1
    try:
        yield factory.far_loop
    finally:
        factory.users -= 1
        if not factory.users:
            factory.remove()
