"""The asyncio loop, and the life of its thread."""

import asyncio
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import trio

from nursery_guard import current_session
from nursery_guard._places.crossing.asyncio_runner import FarLoop, current_loop
from nursery_guard._places.crossing.outcomes import Outcome
from nursery_guard._places.crossing.remote_run import RemoteRun, wait_shielded
from nursery_guard._places.crossing.task_tracker import TaskFactory
from nursery_guard._util.interrupts import protected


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
    return Bridge()


@protected
class Bridge(FarLoop):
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
