"""The two places outside home's process. Their modules load only when they are used."""

import os
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple, overload

from nursery_guard import Session
from nursery_guard._places.portals.blocking_portal import BlockingPortal
from nursery_guard._places.portals.home_calls import Placed
from nursery_guard._places.portals.portal import Portal
from nursery_guard._util.extras import require

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_SILENCE = 30.0
PLACEMENT_TIMEOUT = 120.0


@overload
def in_process(
    fn: Callable[[Portal, *Args], Awaitable[T]], *, max_silence: float = ...
) -> Callable[[Session, *Args], Coroutine[Any, Any, T]]: ...
@overload
def in_process(
    fn: Callable[[BlockingPortal, *Args], T], *, max_silence: float = ...
) -> Callable[[Session, *Args], Coroutine[Any, Any, T]]: ...
def in_process(fn: Callable[..., Any], *, max_silence: float = MAX_SILENCE) -> Any:
    """Make a subagent's function that runs `fn(portal, *args)` in a new Python process.

    The process has home's import path, directory, environment and output. What crosses the link
    is pickled with cloudpickle, so closures and functions in `__main__` work, on copies of their
    variables. A `Budget`, `Capacity`, `SessionLocal`, quota, toolset or model loop stays at home,
    and is used through the portal. The time that it takes to start is not silence.

    The process gets a stand-in for such an object, which becomes the real one when it is sent home.
    Importing the object's module would make another. A `Budget` that the process makes moves home
    when it is first sent. A function from `__main__` runs on a copy of its globals even when it is
    sent home. If over 128 heartbeats and charges are waiting for home, the process waits.

    After a cancel, a process that has not ended within `stop_grace` is killed. Whenever it ends,
    so does all that is left in its process group. If home dies, the group is killed at once.
    This needs a POSIX system.

    The subagent fails with `SubagentLostError` if its process dies or falls silent, with
    `UnpicklableError` if its function, arguments or result cannot cross, and with
    `PlacementError` if it has not started after two minutes.

    Args:
        fn: An `async def` function runs under trio, and takes a `Portal`. A plain one takes a
            `BlockingPortal`.
        max_silence: Seconds after which each end gives the other up. A thread keeps the link
            alive, so raise this only for single calls that hold the GIL for longer.

    Example:
        ```python
        answer = await spawn_subagent(root, in_process(solve), puzzle, timeout=60)
        ```
    """
    if os.name != "posix":
        raise NotImplementedError("in_process() needs a POSIX system, such as Linux or macOS")
    from nursery_guard._places.portals.process import InProcess

    return Placed(InProcess(max_silence, PLACEMENT_TIMEOUT), fn)


@overload
def on_ray(
    fn: Callable[[Portal, *Args], Awaitable[T]], **ray_options: Any
) -> Callable[[Session, *Args], Coroutine[Any, Any, T]]: ...
@overload
def on_ray(
    fn: Callable[[BlockingPortal, *Args], T], **ray_options: Any
) -> Callable[[Session, *Args], Coroutine[Any, Any, T]]: ...
def on_ray(
    fn: Callable[..., Any],
    *,
    max_silence: float = MAX_SILENCE,
    placement_timeout: float = PLACEMENT_TIMEOUT,
    **ray_options: Any,
) -> Any:
    """Make a subagent's function that runs `fn(portal, *args)` in a new Ray actor.

    It behaves as `in_process` does. Call `ray.init()` first, and have this library installed on
    every node. What the subagent spawns gets an actor with the same options, unless it is given
    a place of its own. It needs the `ray` extra.

    Args:
        fn: As for `in_process`.
        max_silence: As for `in_process`.
        placement_timeout: Seconds to wait for Ray to place the actor, after which the subagent
            fails with `PlacementError`. The wait is not silence, but `timeout` counts it.
        **ray_options: Ray's options for an actor, such as `num_gpus`, `resources` and
            `runtime_env`. `num_cpus` is 0 unless you give it.

    Raises:
        ValueError: For an option that would name the actor, restart it, or let it outlive its run.

    Example:
        ```python
        score = await spawn_subagent(root, on_ray(evaluate, num_gpus=1), checkpoint)
        ```
    """
    require("ray", extra="ray")
    from nursery_guard._places.portals.ray import OnRay

    return Placed(OnRay(max_silence, placement_timeout, ray_options), fn)
