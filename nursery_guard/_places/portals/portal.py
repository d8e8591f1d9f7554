"""`Portal` and `Handle`: a session and its children, as async code elsewhere sees them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeVar, overload

from nursery_guard import SessionClosedError, Subagent
from nursery_guard._places.crossing.call_client import CallClient
from nursery_guard._places.crossing.callers import Caller, async_caller
from nursery_guard._places.portals import home_calls
from nursery_guard._places.portals.home_calls import Child, Identity
from nursery_guard._util.checks import check_amount, check_callable, check_text

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Portal:
    """The way to a session, for async code that runs outside its trio thread.

    A function given to `on_asyncio`, or an async one given to `in_process` or `on_ray`, gets a
    portal as its first argument. `aio.open_session` gives the root's.

    Everything sent through one portal takes effect in order. A call that is cancelled unwinds
    only once its work at home has stopped. If it took effect all the same, it returns, and the
    cancel arrives at the next `await`.

    If heartbeats and charges come faster than home reads them, they are merged: the latest
    `partial` stands, and the charges add up.

    Once the subagent has been told to stop, work at home runs only as far as its first
    checkpoint. Once its function has ended, calls raise `SessionClosedError`.
    """

    def __init__(
        self,
        client: CallClient,
        identity: Identity,
        make_caller: Callable[[], Caller] = async_caller,
    ) -> None:
        self._client = client
        self._identity = identity
        self._make_caller = make_caller

    def __repr__(self) -> str:
        return f"<Portal {self.name!r} ({self.id})>"

    def __reduce__(self) -> Any:
        raise TypeError("a portal works only in its own process, and each subagent gets its own")

    @property
    def id(self) -> str:
        """The session's id: its parent's, a dot and a number."""
        return self._identity.id

    @property
    def name(self) -> str:
        """The session's name, which is its function's unless it was given another."""
        return self._identity.name

    @property
    def model(self) -> str | None:
        """The model that the session was started with, if any."""
        return self._identity.model

    @property
    def depth(self) -> int:
        """The session's level in the tree. The root's is 1."""
        return self._identity.depth

    def heartbeat(self, partial: object = ...) -> None:
        """Show a sign of life, without waiting for home.

        Args:
            partial: Work so far, which becomes the `partial` of the subagent's handle.
        """
        with contextlib.suppress(SessionClosedError):
            self._client.post(home_calls.Heartbeat(partial))

    def charge(self, usd: float = 0, tokens: int = 0, *, model: str | None = None) -> None:
        """Record spending, without waiting for home. It counts after a cancel, too.

        Inside a block of `enter`, it draws on what that block has reserved. On Ray alone it waits
        until home has the charge, which an actor that died would otherwise take with it.

        Args:
            usd: Dollars spent.
            tokens: Tokens spent.
            model: The model that they were spent on, if it is not this session's.

        Raises:
            SessionClosedError: If home's trio thread has ended, so that nothing can record it.
        """
        check_amount(usd, tokens)  # home would refuse it too, but could not raise in the caller
        if model is not None:
            check_text("model", model)
        self._client.post(home_calls.Charge.of(usd, tokens, model))

    @overload
    async def spawn(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> T: ...
    @overload
    async def spawn(self, fn: Callable[..., T], /, *args: Any, **options: Any) -> T: ...
    async def spawn(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Run `fn(portal, *args)` as a subagent, and return its value or raise.

        Cancelling this cancels the child, and unwinds once the child's cleanup is done.

        Args:
            fn: The child's function. It runs in the same kind of place as this one, unless you
                give it another, as in `in_thread(fn)`.
            *args: Its arguments after the portal.
            **options: Those of `spawn_subagent`, such as `name`, `model` and `timeout`.

        Raises:
            SpawnRefusedError: If a limit says no.

        Example:
            ```python
            answers = await asyncio.gather(*(portal.spawn(research, each) for each in topics))
            ```
        """
        return await self._ask(home_calls.spawn, fn, args, options)

    @overload
    async def start(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Any
    ) -> Handle[T]: ...
    @overload
    async def start(self, fn: Callable[..., T], /, *args: Any, **options: Any) -> Handle[T]: ...
    async def start(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> Handle[Any]:
        """Start `fn(portal, *args)` as a subagent in the background.

        If the child was started, you get its handle, even if this call is cancelled meanwhile.

        Args:
            fn: The child's function, as for `spawn`.
            *args: Its arguments after the portal.
            **options: Those of `start_subagent`.

        Raises:
            SpawnRefusedError: If a limit says no.
        """
        return Handle(self, await self._ask(home_calls.start, fn, args, options))

    @overload
    async def call(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(session, *args, **kwargs)` at home, and return its value or raise.

        Its exception comes to the caller, and does not fail the session. Cancelling this cancels
        the function, and unwinds once its cleanup is done.

        Args:
            fn: A plain or trio function. If what it returns can be awaited, it is.
            *args: Its arguments after the session.
            **kwargs: Its keyword arguments.

        Example:
            ```python
            result = await portal.call(toolset.call, "task", arguments)
            ```
        """
        return await self._ask(home_calls.call, fn, args, kwargs)

    def enter(
        self,
        fn: Callable[..., AbstractAsyncContextManager[T] | AbstractContextManager[T]],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> AbstractAsyncContextManager[T]:
        """Hold the context manager `fn(session, *args, **kwargs)` open at home, for a block.

        Charges and calls made inside the block, and no others, run in the manager's context.
        The manager sees the block's exception, and can cancel the block.

        Args:
            fn: Makes a context manager, plain or trio.
            *args: Its arguments after the session.
            **kwargs: Its keyword arguments.

        Returns:
            A context manager that gives what the one at home gave. Another process gets a copy,
            or if that cannot be pickled, a stand-in that raises when it is used.

        Example:
            ```python
            async with portal.enter(quota.request, model):
                reply = await client.ask(prompt)
                portal.charge(tokens=reply.tokens)
            ```
        """
        check_callable("fn", fn)
        request = functools.partial(home_calls.enter, fn, args, kwargs)
        return self._client.enter(self._make_caller, request)

    async def _ask(self, request: Callable[..., Any], fn: object, *rest: object) -> Any:
        check_callable("fn", fn)
        return await self._client.call(self._make_caller(), functools.partial(request, fn, *rest))


class Handle(Generic[T_co]):
    """A background subagent, as `Portal.start` gives it."""

    def __init__(self, portal: Portal, child: Child) -> None:
        self._portal = portal
        self._child = child

    def __repr__(self) -> str:
        return f"<Handle {self.name!r} ({self.id})>"

    @property
    def id(self) -> str:
        """The subagent's id."""
        return self._child.id

    @property
    def name(self) -> str:
        """The subagent's name."""
        return self._child.name

    def cancel(self) -> None:
        """Cancel the subagent and its subtree, without waiting.

        The slot comes free once its cleanup is done, so `wait()` before replacing it.
        """
        with contextlib.suppress(SessionClosedError):
            self._portal._client.post(home_calls.Cancel(self._child))

    async def wait(self) -> None:
        """Return once it has ended, however it ended. Cancelling this leaves it running."""
        await self._ask(home_calls.wait, once_ended=lambda _: None)

    async def result(self) -> T_co:
        """Wait, then return its value or raise. Cancelling this leaves it running.

        Raises:
            SubagentCancelledError: If it was cancelled.
            SubagentTimeoutError: If it ran out of time, or went silent.
        """
        value: T_co = await self._ask(home_calls.result, once_ended=Subagent.result_nowait)
        return value

    async def _ask(
        self, request: Callable[..., Any], once_ended: Callable[[Subagent[Any]], Any]
    ) -> Any:
        caller = self._portal._make_caller()
        try:
            return await self._portal._client.call(caller, functools.partial(request, self._child))
        except SessionClosedError:
            # A handle outlives its tree, and a subagent that has ended is safe to read anywhere.
            subagent = self._child.reference
            if isinstance(subagent, int) or not subagent.state.ended:
                raise
        return once_ended(subagent)
