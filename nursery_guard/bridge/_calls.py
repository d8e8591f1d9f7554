"""One `to_asyncio` call, which is a visit, and the `to_trio` calls inside it, its errands.

Invariants:

- Each method runs on one side only, and reaches the other through that side's queue of callbacks.
  Both queues keep their order.
- A visit is over once its asyncio tasks and its errands have all ended, and takes no errand then.
- Errands are shielded, and cancelled by the visit after it has cancelled the asyncio side. Or a
  framework could take a cancelled tool for a failed one, and go back to its model.
- No exception enters the nursery or a future, so none is wrapped or replaced.
"""

import asyncio
import contextlib
import contextvars
import inspect
import sys
from collections.abc import Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from nursery_guard.bridge._asyncio_tasks import Family
from nursery_guard.bridge._failures import graver, is_asyncio_cancel, log_lost

current_visit: contextvars.ContextVar["Visit | None"] = contextvars.ContextVar(
    "visit", default=None
)


@attrs.define(eq=False)
class Call:
    """A function to run on the other side, and what came of it."""

    fn: Callable[[], Any]
    context: contextvars.Context = attrs.Factory(contextvars.copy_context)
    returned: bool = False
    value: Any = None
    error: BaseException | None = None


@attrs.define(eq=False)
class Errand(Call):
    """Made in the task that waits for it, whose loop may be a worker thread's own."""

    scope: trio.CancelScope = attrs.Factory(lambda: trio.CancelScope(shield=True))
    loop: asyncio.AbstractEventLoop = attrs.Factory(asyncio.get_running_loop)
    ended: asyncio.Event = attrs.Factory(asyncio.Event)

    def report(self) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed, so nobody is waiting
            self.loop.call_soon_threadsafe(self.ended.set)


class Visit:
    def __init__(self, loop: asyncio.AbstractEventLoop, call: Call) -> None:
        self._loop, self._call = loop, call
        self._token = trio.lowlevel.current_trio_token()
        self._family = Family(on_end=lambda: self._token.run_sync_soon(self._family_ended))
        self._family_alive = True
        self._errands: set[Errand] = set()
        self._stopped_by: BaseException | None = None
        self.over = trio.Event()

    # The asyncio side

    async def _main(self) -> None:
        current_visit.set(self)
        if sniffio := sys.modules.get("sniffio"):  # anyio.run leaves "trio" in the context
            sniffio.current_async_library_cvar.set(None)
        call = self._call
        try:
            awaitable = call.fn()
            if not inspect.isawaitable(awaitable):
                raise TypeError(f"fn must be an async function, but it returned {awaitable!r}")
            call.value, call.returned = await awaitable, True
        except BaseException as exc:
            call.error = exc

    async def send(self, errand: Errand) -> Any:
        """Have trio run the errand. If this is cancelled, cancel that, and still see it out."""
        self._token.run_sync_soon(self._start_errand, errand)
        cancelled = None
        while not errand.ended.is_set():
            try:
                await errand.ended.wait()
            except asyncio.CancelledError as exc:
                if cancelled is None:  # anyio repeats a cancel at every turn of the loop
                    cancelled = exc
                    self._token.run_sync_soon(errand.scope.cancel)
        if cancelled is not None:  # it must win, because asyncio does not deliver it again
            log_lost(errand.error)
            raise cancelled
        if errand.error is not None:
            raise errand.error
        if not errand.returned:
            raise asyncio.CancelledError
        return errand.value

    # The trio side

    async def run(self) -> Any:
        call = self._call
        async with trio.open_nursery() as self._nursery:
            self._loop.call_soon_threadsafe(self._family.start, self._main(), context=call.context)
            await see_out(self.over, self.stop)
        error = None if is_asyncio_cancel(call.error) else call.error
        if self._stopped_by is not None:
            raise graver(self._stopped_by, error)
        if error is not None:
            raise error
        if not call.returned:  # a CancelledError is no Exception, and would end the whole tree
            raise RuntimeError("other asyncio code cancelled this call's task") from call.error
        return call.value

    def stop(self, why: BaseException) -> None:
        """Cancel both sides, and have `run` raise this."""
        if self._stopped_by is not None:
            self._stopped_by = graver(self._stopped_by, why)
            return
        self._stopped_by = why
        if self._family_alive:
            self._loop.call_soon_threadsafe(self._family.cancel)
        self._cancel_errands()

    def _start_errand(self, errand: Errand) -> None:
        if not self._family_alive:
            errand.error = RuntimeError("the to_asyncio() call that started this code has ended")
            errand.report()
            return
        if self._stopped_by is not None:
            errand.scope.cancel()
        self._errands.add(errand)
        errand.context.run(self._nursery.start_soon, self._run_errand, errand)

    @enable_ki_protection
    async def _run_errand(self, errand: Errand) -> None:
        current_visit.set(None)
        try:
            with errand.scope:
                errand.value, errand.returned = await _call_in_trio(errand.fn), True
        except Exception as error:
            errand.error = error
        except BaseException as interruption:  # no tool or framework may swallow Ctrl-C
            self.stop(interruption)
        errand.report()
        self._errands.remove(errand)
        self._end_if_empty()

    def _family_ended(self) -> None:
        self._family_alive = False
        self._cancel_errands()  # those of worker threads
        self._end_if_empty()

    def _cancel_errands(self) -> None:
        for errand in self._errands:
            errand.scope.cancel()

    def _end_if_empty(self) -> None:
        if not (self._family_alive or self._errands):
            self.over.set()


async def see_out(event: trio.Event, stop: Callable[[BaseException], object]) -> None:
    """Wait for the event, come what may. A cancellation or a Ctrl-C is handed to `stop`."""
    shield = False
    while not event.is_set():
        try:
            with trio.CancelScope(shield=shield):
                await event.wait()
        except (trio.Cancelled, KeyboardInterrupt) as exc:
            shield = True
            stop(exc)


@disable_ki_protection
async def _call_in_trio(fn: Callable[[], Any]) -> Any:
    result = fn()
    return await result if inspect.isawaitable(result) else result
