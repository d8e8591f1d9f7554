"""Keeping Ctrl-C out of the library's own code, and letting it into the user's.

Trio decides by the innermost marked frame of the running task. So it is enough to mark each way in
(a public function, or the function of a task that we start) and each way out to the user's code.
A Ctrl-C that arrives in protected code is raised at the main task's next checkpoint.
"""

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import FunctionType, MethodType, TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from trio.lowlevel import disable_ki_protection, enable_ki_protection

from nursery_guard._util.exceptions import is_a, set_traceback

T = TypeVar("T")
P = ParamSpec("P")
Protected = TypeVar("Protected", bound=Callable[..., Any])

_protected: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def protected(target: Protected) -> Protected:
    """Protect a function, or every method that a class defines."""
    members = vars(target).values() if isinstance(target, type) else [target]
    for member in members:
        if inspect.isfunction(member):
            _protected.add(enable_ki_protection(member))
    return target


def is_protected(fn: object) -> bool:
    """Whether it is a function or method that `protected` has marked, and so is our own."""
    function = fn.__func__ if type(fn) is MethodType else fn
    return type(function) is FunctionType and function in _protected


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
    """`contextlib.contextmanager`, without its two faults.

    Ctrl-C can leave contextlib's managers half entered or half left. They also assign to the
    `__traceback__` of an exception that passes through, and so replace one that is frozen.
    """
    steps = cast("Callable[P, Generator[T, None, None]]", fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Manager(steps(*args, **kwargs))

    return wrapper


def protected_asynccontextmanager(
    fn: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """The same for `contextlib.asynccontextmanager`."""
    steps = cast("Callable[P, AsyncGenerator[T, None]]", fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _AsyncManager(steps(*args, **kwargs))

    return wrapper


@protected
class _Manager(Generic[T]):
    def __init__(self, steps: Generator[T, None, None]) -> None:
        self._steps = steps

    def __enter__(self) -> T:
        return next(self._steps)

    def __exit__(
        self, kind: object, exc: BaseException | None, frames: TracebackType | None
    ) -> bool:
        try:
            next(self._steps) if exc is None else self._steps.throw(exc)
        except StopIteration:
            return True
        except BaseException as raised:
            if _passed_through(exc, frames, raised):
                return False
            raise
        raise RuntimeError("a context manager's generator must yield only once")


@protected
class _AsyncManager(Generic[T]):
    def __init__(self, steps: AsyncGenerator[T, None]) -> None:
        self._steps = steps

    async def __aenter__(self) -> T:
        return await anext(self._steps)

    async def __aexit__(
        self, kind: object, exc: BaseException | None, frames: TracebackType | None
    ) -> bool:
        try:
            await (anext(self._steps) if exc is None else self._steps.athrow(exc))
        except StopAsyncIteration:
            return True
        except BaseException as raised:
            if _passed_through(exc, frames, raised):
                return False
            raise
        raise RuntimeError("a context manager's generator must yield only once")


def _passed_through(
    exc: BaseException | None, frames: TracebackType | None, raised: BaseException
) -> bool:
    """Whether the block's own exception came back out. If so, it gets its traceback back."""
    if exc is None:
        return False
    # Python wraps these two as they leave a generator.
    is_stop = is_a(exc, StopIteration) or is_a(exc, StopAsyncIteration)
    if raised is exc or (is_stop and raised.__cause__ is exc):
        set_traceback(exc, frames)
        return True
    return False
