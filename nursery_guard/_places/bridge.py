"""The bridge: an asyncio loop in a thread of its own, and the two ways over it."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar, overload

import trio

from nursery_guard import SessionClosedError, current_session
from nursery_guard._places.crossing.asyncio_runner import FarLoop, current_loop, far_loop_for
from nursery_guard._places.crossing.call_client import current_client
from nursery_guard._places.crossing.call_server import CallServer, call_at_home
from nursery_guard._places.crossing.callers import AsyncioCaller
from nursery_guard._places.crossing.outcomes import Outcome, cancel_unless_interrupted
from nursery_guard._places.crossing.remote_run import RemoteRun, wait_shielded
from nursery_guard._places.crossing.task_tracker import Task, TaskFactory, TaskTracker
from nursery_guard._util.checks import check_callable
from nursery_guard._util.interrupts import protected

P = ParamSpec("P")
T = TypeVar("T")

_ENDED = "the to_asyncio() call that started this code has ended"


def open_bridge() -> contextlib.AbstractAsyncContextManager[None]:
    """From trio, run an asyncio loop in a thread, for `on_asyncio` and `to_asyncio` to use.

    However the block ends, leaving it waits for the loop's tasks, its executor and its thread.
    The executor has no limit, so tools that block cannot starve the subagents they wait for.

    Raises:
        RuntimeError: On entering, if this is not trio code, or is inside a session. There the
            bridge would close before the background subagents that need it.

    Example:
        ```python
        async with open_bridge(), open_session() as root:
            await spawn_subagent(root, on_asyncio(agent))
        ```
    """
    return _Bridge()


@protected
class _Bridge(FarLoop):
    def __init__(self) -> None:
        self._remote_runs: set[RemoteRun] = set()
        self._interruption: BaseException | None = None
        self._open = True
        self._serving = True
        """Like `_open`, but for the loop's thread, and until the last remote run is over."""

    # The trio side

    async def __aenter__(self) -> None:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError("open_bridge() is for trio code: call it under trio.run()")
        if _in_session():
            raise RuntimeError(
                "a bridge inside a session would close before its background subagents end. "
                "Open it first: async with open_bridge(), open_session() as root"
            )
        await trio.lowlevel.checkpoint()
        self._token, self._finished = trio.lowlevel.current_trio_token(), trio.Event()
        self.loop = asyncio.SelectorEventLoop()  # Windows's default would take over trio's signals
        self.loop.set_task_factory(TaskFactory())
        # Unbounded, or sync tools that wait for subagents could hold every thread that those need.
        self.loop.set_default_executor(ThreadPoolExecutor(sys.maxsize, "asyncio"))
        self._thread = threading.Thread(target=self._serve, name="asyncio bridge", daemon=True)
        self._thread.start()
        self._outer = current_loop.set(self)

    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        self._open = False
        # These belong to tasks that were started in a nursery outside the block.
        for remote_run in self._remote_runs:
            remote_run.stop(RuntimeError("the open_bridge() block ended during this call"))
        for remote_run in tuple(self._remote_runs):
            await wait_shielded(remote_run.over, self._interrupt)
        self.loop.call_soon_threadsafe(self._stop_serving)
        await wait_shielded(self._finished, self._interrupt)
        self._thread.join()  # setting `_finished` was its last act
        current_loop.reset(self._outer)
        if self._interruption is not None and self._interruption is not exc:
            raise self._interruption
        if exc is None:
            await trio.lowlevel.checkpoint_if_cancelled()

    async def attend(self, remote_run: RemoteRun) -> Outcome:
        if not self._open:
            raise RuntimeError("the open_bridge() block in which this task started has ended")
        if self._interruption is not None:
            raise self._interruption
        self._remote_runs.add(remote_run)
        try:
            return await remote_run.run()
        finally:
            self._remote_runs.remove(remote_run)

    def _interrupt(self, exc: BaseException) -> None:
        if self._interruption is None and not isinstance(exc, trio.Cancelled):
            self._interruption = exc
            for remote_run in self._remote_runs:
                remote_run.stop(exc)

    # The asyncio side

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop):  # for its way of closing
                while self._serving:
                    try:
                        self.loop.run_forever()
                    except (KeyboardInterrupt, SystemExit) as exc:
                        # From any task or callback. The loop must go on, for the others' cleanup.
                        self._token.run_sync_soon(self._interrupt, exc)
        except BaseException as exc:
            self._token.run_sync_soon(self._interrupt, exc)
        self._token.run_sync_soon(self._finished.set)

    def _stop_serving(self) -> None:
        self._serving = False
        self.loop.stop()


def _in_session() -> bool:
    try:
        current_session()
    except RuntimeError:
        return False
    return True


# The two ways over


class _OwningTracker(TaskTracker):
    """When the first task ends, all the rest are cancelled, as under `asyncio.run`."""

    def is_awaited(self, leftover: Task) -> bool:
        if not leftover.cancelling():  # another cancel now would cut its cleanup short
            leftover.cancel()
        return True


class _BridgeServer(CallServer):
    def closed_error(self) -> Exception:
        return RuntimeError(_ENDED)


@protected
async def to_asyncio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """From trio, run an asyncio function on the bridge's loop, or on an `aio` host's.

    Context variables are copied to it, and an exception crosses as the same object.

    Cancelling this cancels the function. However it ends, the tasks that it started and their
    `to_trio` calls are cancelled, and have ended when this does. So a client that keeps tasks of
    its own loses them: to share one, use `on_asyncio`. A task that is still running 5 seconds
    after a cancel is named in a warning, and cancelled again. A worker thread runs on.

    Returns:
        The value of `await fn(*args, **kwargs)`.

    Raises:
        RuntimeError: If this is not trio code, if there is no loop, or if other asyncio code
            cancelled the function's task.
    """
    check_callable("fn", fn)
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("to_asyncio() is for trio code. In asyncio, await the function itself")
    far_loop = far_loop_for("to_asyncio()")
    await trio.lowlevel.checkpoint_if_cancelled()
    value: T = await far_loop.run(lambda _: fn(*args, **kwargs), _BridgeServer(), _OwningTracker)
    return value


@overload
async def to_trio(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
async def to_trio(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
async def to_trio(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From asyncio code that trio started, run a trio function in the calling session.

    The function may be async or plain. Context variables are copied to it, so a wait in it gives
    up the session's permit. Its exception comes to the caller, and does not fail the session.
    In a worker thread, write `asyncio.run(to_trio(...))`.

    Cancelling this cancels the function, and unwinds once its cleanup is done. It always runs up
    to its first checkpoint, so a charge made in a `finally` counts.

    Returns:
        The value of `fn(*args, **kwargs)`, awaited if it can be.

    Raises:
        RuntimeError: If this is trio code, if `to_asyncio` did not start this code, or if that
            call has ended.
    """
    check_callable("fn", fn)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("to_trio() is for asyncio code. In trio, call the function itself")
    client = current_client.get()
    if client is None:
        raise RuntimeError(
            "to_trio() is for code that to_asyncio() started, and finds it by a context variable. "
            "To keep those in a thread, start it with asyncio.to_thread()"
        )
    caller = AsyncioCaller()
    try:
        outcome = await client.exchange(caller, lambda _: call_at_home(fn, *args, **kwargs))
    except SessionClosedError:
        raise RuntimeError(_ENDED) from None
    if caller.cancel is not None:
        raise cancel_unless_interrupted(caller.cancel, outcome)
    if outcome.cancelled:
        raise asyncio.CancelledError
    return outcome.unwrap()
