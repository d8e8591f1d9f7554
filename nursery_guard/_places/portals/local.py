"""The two places in home's own process: a thread, and an asyncio loop."""

import contextvars
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

import trio

from nursery_guard import Session
from nursery_guard._places.crossing.asyncio_runner import far_loop_for, forget_async_library
from nursery_guard._places.crossing.call_client import CallClient, current_client
from nursery_guard._places.crossing.callers import ThreadCaller
from nursery_guard._places.crossing.outcomes import Outcome
from nursery_guard._places.crossing.remote_run import RemoteRun
from nursery_guard._places.crossing.task_tracker import TaskTracker
from nursery_guard._places.crossing.wire_messages import Kind, Message
from nursery_guard._places.portals.blocking_portal import BlockingPortal, run_plain
from nursery_guard._places.portals.home_calls import (
    Arguments,
    Function,
    Place,
    Placed,
    SessionServer,
)
from nursery_guard._places.portals.nested_trees import set_current_portal
from nursery_guard._places.portals.portal import Portal
from nursery_guard._util.blocking import ClockHold
from nursery_guard._util.logs import logger

T = TypeVar("T")
Args = TypeVarTuple("Args")


def in_thread(
    fn: Callable[[BlockingPortal, *Args], T],
) -> Callable[[Session, *Args], Coroutine[Any, Any, T]]:
    """Make a subagent's function that runs the plain `fn(portal, *args)` in a thread.

    Each run gets a new thread, so no pool can fill up with parents that wait for their children.
    Context variables are copied to it.

    A thread cannot be killed. After a cancel, its next use of the portal raises `Cancelled`, and
    the subagent keeps its slot until `fn` has returned.

    Args:
        fn: Takes a `BlockingPortal`, and then the arguments of the spawn.

    Example:
        ```python
        def agent(portal, prompt):
            portal.heartbeat()
            return client.ask(prompt)


        answer = await spawn_subagent(root, in_thread(agent), "Why tides?")
        ```
    """
    return Placed(_InThread(), fn)


def on_asyncio(
    fn: Callable[[Portal, *Args], Awaitable[T]],
) -> Callable[[Session, *Args], Coroutine[Any, Any, T]]:
    """Make a subagent's function that awaits `fn(portal, *args)` in an asyncio task.

    The task runs on the host's own loop if the tree was opened through `aio`, or else on the loop
    of `open_bridge`. With neither, the subagent fails with `RuntimeError`. Context variables are
    copied to it.

    A cancel cancels that task once, and again after each `stop_grace`. The subagent keeps its slot
    until the task has ended, and so have any tasks that it started and that are being cancelled.
    Its other tasks are left alone, since a shared client may own them.

    Args:
        fn: Takes a `Portal`, and then the arguments of the spawn.

    Example:
        ```python
        async with open_bridge(), open_session() as root:
            answer = await spawn_subagent(root, on_asyncio(agent), "Why tides?")
        ```
    """
    return Placed(OnAsyncio(), fn)


class OnAsyncio(Place):
    name = "on_asyncio"

    async def run(self, server: SessionServer, fn: Function, args: Arguments) -> Any:
        far_loop = far_loop_for("on_asyncio()")

        def body(client: CallClient) -> Any:
            portal = Portal(client, server.identity)
            set_current_portal(portal, client)
            return fn(portal, *args)

        with ClockHold():
            return await far_loop.run(body, server, TaskTracker)


class _InThread(Place):
    name = "in_thread"

    async def run(self, server: SessionServer, fn: Function, args: Arguments) -> Any:
        with ClockHold() as hold:
            runner = _ThreadRunner(server, fn, args, hold)
            try:
                outcome = await RemoteRun(runner, server).run()
            finally:
                runner.join()
        if outcome.cancelled:
            raise RuntimeError("this subagent was not cancelled, but its function raised a cancel")
        return outcome.unwrap()


class _ThreadRunner:
    def __init__(
        self, server: SessionServer, fn: Function, args: Arguments, hold: ClockHold
    ) -> None:
        self._server = server
        self._fn = fn
        self._args = args
        self._hold = hold
        self._body = ThreadCaller()
        self._finished = False
        self._named_as_slow = False
        self._blocked_on: int | None = None
        """The call for which the subagent's own thread is waiting. Time may pass meanwhile."""

    # At home

    def start(self, remote_run: RemoteRun) -> None:
        self._remote_run = remote_run
        self._token = trio.lowlevel.current_trio_token()
        self._home = CallClient.to_thread(self._token, self._server.receive).send
        self._client = CallClient(self._send_home)
        self._server.send = self._send_far
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._main,),
            name=f"subagent {self._server.identity.id}",
            daemon=True,
        )
        self._thread.start()

    def cancel(self) -> None:
        self._body.interrupt()

    def escalate(self) -> None:
        """A thread cannot be made to stop, so say where it is, once."""
        if self._named_as_slow:
            return
        self._named_as_slow = True
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame is not None:
            stack = "".join(traceback.format_stack(frame))
            logger.warning("the thread of %s has not stopped:\n%s", self._thread.name, stack)

    def _send_far(self, message: Message) -> None:
        if message.number == self._blocked_on:
            self._blocked_on = None
            self._hold.set(True)
        self._client.receive(message)

    def _receive_from_own_thread(self, message: Message) -> None:
        self._blocked_on = message.number
        self._hold.set(False)
        self._server.receive(message)

    def _finish(self, outcome: Outcome) -> None:
        self._finished = True
        self._remote_run.far_ended(outcome)

    def join(self) -> None:
        """This blocks home, so it comes last, when the thread has had the most time to exit."""
        if self._finished:  # asking for `_finish` was the thread's last act
            self._thread.join()

    # In the thread

    def _send_home(self, message: Message) -> None:
        waits = message.kind in (Kind.CALL, Kind.LEAVE)
        if waits and threading.current_thread() is self._thread:
            self._token.run_sync_soon(self._receive_from_own_thread, message)
        else:
            self._home(message)

    def _main(self) -> None:
        current_client.set(self._client)
        forget_async_library()
        portal = BlockingPortal(self._client, self._server.identity, self._body)
        set_current_portal(portal, self._client)
        outcome = run_plain(self._fn, self._args, portal)
        self._token.run_sync_soon(self._finish, outcome)
