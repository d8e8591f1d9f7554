"""`BlockingPortal` and `BlockingHandle`, which drive their async twins without an event loop."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeVar, overload

import trio

from nursery_guard._places.crossing.call_client import CallClient
from nursery_guard._places.crossing.callers import ThreadCaller
from nursery_guard._places.crossing.outcomes import CANCELLED, Outcome
from nursery_guard._places.portals.home_calls import Arguments, Function, Identity
from nursery_guard._places.portals.portal import Handle, Portal

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class BlockingPortal:
    """A `Portal` without `await`, for plain functions. Any thread may use it.

    A function given to `in_thread`, or a plain one given to `in_process` or `on_ray`, gets one as
    its first argument.

    Once the subagent has been told to stop, every method raises `Cancelled`. A heartbeat or a
    charge is recorded first. While that exception is unwinding, as in a `finally`, calls go
    through, and their work at home runs as far as its first checkpoint.
    """

    def __init__(self, client: CallClient, identity: Identity, body: ThreadCaller) -> None:
        self._body = body
        self._portal = Portal(client, identity, lambda: ThreadCaller(body))

    def __repr__(self) -> str:
        return f"<BlockingPortal {self.name!r} ({self.id})>"

    def __reduce__(self) -> Any:
        return self._portal.__reduce__()

    @property
    def id(self) -> str:
        """The session's id: its parent's, a dot and a number."""
        return self._portal.id

    @property
    def name(self) -> str:
        """The session's name, which is its function's unless it was given another."""
        return self._portal.name

    @property
    def model(self) -> str | None:
        """The model that the session was started with, if any."""
        return self._portal.model

    @property
    def depth(self) -> int:
        """The session's level in the tree. The root's is 1."""
        return self._portal.depth

    def heartbeat(self, partial: object = ...) -> None:
        """Show a sign of life, as `Portal.heartbeat` does. Call it often, to notice a cancel."""
        self._portal.heartbeat(partial)
        self._raise_if_cancelled()

    def charge(self, usd: float = 0, tokens: int = 0, *, model: str | None = None) -> None:
        """Record spending, as `Portal.charge` does. It counts even if it raises `Cancelled`."""
        self._portal.charge(usd, tokens, model=model)
        self._raise_if_cancelled()

    @overload
    def spawn(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> T: ...
    @overload
    def spawn(self, fn: Callable[..., T], /, *args: Any, **options: Any) -> T: ...
    def spawn(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Run `fn(portal, *args)` as a subagent and return its value, as `Portal.spawn` does."""
        return _drive_outside_trio(self._portal.spawn(fn, *args, **options))

    @overload
    def start(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Any
    ) -> BlockingHandle[T]: ...
    @overload
    def start(self, fn: Callable[..., T], /, *args: Any, **options: Any) -> BlockingHandle[T]: ...
    def start(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> BlockingHandle[Any]:
        """Start `fn(portal, *args)` as a subagent in the background, as `Portal.start` does."""
        return BlockingHandle(self, _drive_outside_trio(self._portal.start(fn, *args, **options)))

    @overload
    def call(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(session, *args, **kwargs)` at home, as `Portal.call` does."""
        return _drive_outside_trio(self._portal.call(fn, *args, **kwargs))

    def enter(
        self,
        fn: Callable[..., AbstractAsyncContextManager[T] | AbstractContextManager[T]],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> AbstractContextManager[T]:
        """Hold a context manager open at home for a `with` block, as `Portal.enter` does.

        Another thread is inside the block only if it runs in a copy of the block's context.
        """
        return Driven(self._portal.enter(fn, *args, **kwargs), _drive_outside_trio)

    def _raise_if_cancelled(self) -> None:
        ThreadCaller(self._body).raise_if_cancelled()


class BlockingHandle(Generic[T_co]):
    """A background subagent, as `BlockingPortal.start` gives it."""

    def __init__(self, portal: BlockingPortal, handle: Handle[T_co]) -> None:
        self._portal = portal
        self._handle = handle

    def __repr__(self) -> str:
        return f"<BlockingHandle {self.name!r} ({self.id})>"

    @property
    def id(self) -> str:
        """The subagent's id."""
        return self._handle.id

    @property
    def name(self) -> str:
        """The subagent's name."""
        return self._handle.name

    def cancel(self) -> None:
        """Cancel the subagent and its subtree, without waiting."""
        self._handle.cancel()
        self._portal._raise_if_cancelled()

    def wait(self) -> None:
        """Return once it has ended, however it ended."""
        _drive_outside_trio(self._handle.wait())

    def result(self) -> T_co:
        """Wait, then return its value or raise, as `Handle.result` does."""
        return _drive_outside_trio(self._handle.result())


def as_async(portal: Portal | BlockingPortal) -> Portal:
    """This and `as_blocking` are for a client that does not choose where it is called."""
    if isinstance(portal, Portal):
        return portal
    return Portal(portal._portal._client, portal._portal._identity)


def as_blocking(portal: Portal | BlockingPortal) -> BlockingPortal:
    if isinstance(portal, BlockingPortal):
        return portal
    return BlockingPortal(portal._client, portal._identity, ThreadCaller())


class Driven(Generic[T]):
    """An async context manager whose waits all block the thread, for a plain `with`."""

    def __init__(self, manager: AbstractAsyncContextManager[T], run: Callable[..., Any]) -> None:
        self._manager = manager
        self._run = run

    def __enter__(self) -> T:
        value: T = self._run(self._manager.__aenter__())
        return value

    def __exit__(self, *exc_info: Any) -> bool:
        return bool(self._run(self._manager.__aexit__(*exc_info)))


def _drive_outside_trio(coroutine: Coroutine[Any, Any, T]) -> T:
    if trio.lowlevel.in_trio_run():
        coroutine.close()
        raise RuntimeError(
            "a BlockingPortal would block this trio thread. At home, use the session itself. "
            "Anywhere else, go through trio.to_thread.run_sync"
        )
    return drive(coroutine)


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose waits all block the thread, and which therefore never yields."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise AssertionError("a blocking call yielded")


def run_plain(fn: Function, args: Arguments, portal: BlockingPortal) -> Outcome:
    """Run a subagent's plain function in this thread."""
    try:
        with portal._body.interruptible():
            portal._raise_if_cancelled()
            value = fn(portal, *args)
            if inspect.iscoroutine(value):
                value.close()
                raise TypeError(
                    f"{fn!r} was run as a plain function, but it returned a coroutine. Give an "
                    "`async def` function to on_asyncio, in_process or on_ray"
                )
            return Outcome(value)
    except BaseException as error:
        return Outcome.of_exception(error)
    return CANCELLED
