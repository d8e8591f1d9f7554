"""Keeping Ctrl-C out of the library's own code, and letting it into the user's.

Trio decides by the innermost marked frame of the running task. So it is enough to mark each way in
(a public function, or the function of a task that we start) and each way out to the user's code.
A Ctrl-C that arrives in protected code is raised at the main task's next checkpoint.
"""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, ParamSpec, TypeVar

from trio.lowlevel import disable_ki_protection, enable_ki_protection

T = TypeVar("T")
P = ParamSpec("P")
Protected = TypeVar("Protected", bound=Callable[..., Any])


def protected(target: Protected) -> Protected:
    """Protect a function, or every method that a class defines."""
    members = vars(target).values() if isinstance(target, type) else [target]
    for member in members:
        if inspect.isfunction(member):
            enable_ki_protection(member)
    return target


@disable_ki_protection
def call_user(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call the user's plain function from protected code, so that Ctrl-C can interrupt it."""
    return fn(*args, **kwargs)


@disable_ki_protection
async def await_user(fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """The same for an async function."""
    return await fn(*args, **kwargs)


def protected_contextmanager(
    fn: Callable[P, Iterator[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """`contextlib.contextmanager`, except that Ctrl-C cannot leave it half entered or half left."""
    make = contextlib.contextmanager(fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Manager(make(*args, **kwargs))

    return wrapper


def protected_asynccontextmanager(
    fn: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """The same for `contextlib.asynccontextmanager`."""
    make = contextlib.asynccontextmanager(fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _AsyncManager(make(*args, **kwargs))

    return wrapper


@protected
class _Manager(Generic[T]):
    """Wraps a manager made by contextlib, whose own frames are not protected."""

    def __init__(self, manager: AbstractContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return self._manager.__enter__()

    def __exit__(self, *exc_info: Any) -> bool | None:
        return self._manager.__exit__(*exc_info)


@protected
class _AsyncManager(Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._manager.__aexit__(*exc_info)
