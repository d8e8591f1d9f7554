"""The obvious way to cap a tree, and the small tree on which it deadlocks."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio

from nursery_guard._util.checks import check_int

T = TypeVar("T")
Args = TypeVarTuple("Args")


class NaiveSupervisor:
    """One semaphore for a whole tree. It is here to be compared with, not to be used.

    A parent keeps its slot while it waits for a child. Once such parents hold every slot, no child
    can start, and no parent can end.

    Args:
        cap: The semaphore's number of slots.

    Example:
        ```python
        run_seeded(two_parents, NaiveSupervisor(2).spawn, "root", seed=0)  # DeadlockDetected
        ```
    """

    def __init__(self, cap: int) -> None:
        check_int("cap", cap)
        self._semaphore = trio.Semaphore(cap)
        self._spawned: Counter[object] = Counter()
        self._parents: dict[str, str] = {}
        """The parent of each child that is queued or running."""
        self._holders: set[str] = set()

    async def spawn(
        self, parent: object, fn: Callable[[Any, *Args], Awaitable[T]], *args: *Args
    ) -> T:
        """Wait for a slot, then return `await fn(child, *args)`. A cancel frees the slot.

        It is called like `spawn_subagent`, but ids such as `"root.1"` stand in for sessions.
        """
        self._spawned[parent] += 1
        child = f"{parent}.{self._spawned[parent]}"
        self._parents[child] = str(parent)
        try:
            async with self._semaphore:
                self._holders.add(child)
                return await fn(child, *args)
        finally:
            self._holders.discard(child)
            del self._parents[child]

    def describe_waits(self) -> list[str]:
        """Say who is waiting for whom right now, with one sentence for each that waits."""
        children: dict[str, list[str]] = {}
        for child, parent in sorted(self._parents.items()):
            children.setdefault(parent, []).append(child)

        sentences = []
        for parent, awaited in children.items():
            holds = " holds a slot, and" if parent in self._holders else ""
            sentences.append(f"{parent}{holds} waits for {' and '.join(awaited)}")
        holders = " and ".join(sorted(self._holders))
        for child in self._parents.keys() - self._holders:
            sentences.append(f"{child} waits for a slot, held by {holders}")
        return sorted(sentences)


async def two_parents(spawn: Callable[..., Awaitable[object]], root: object) -> list[str]:
    """Start two parents at level 2. Once both are running, each waits for a child at level 3.

    With a cap of 2, this deadlocks under `NaiveSupervisor` in every task order.

    Args:
        spawn: `spawn_subagent`, or any function that is called like it.
        root: The first argument for `spawn`: a session, or an id for `NaiveSupervisor.spawn`.

    Returns:
        The levels that finished, sorted: `["L2", "L2", "L3", "L3"]`.
    """
    arrived = []
    both_running = trio.Event()
    finished = []

    async def child(session: object) -> None:
        finished.append("L3")

    async def parent(session: object) -> None:
        arrived.append(session)
        if len(arrived) == 2:
            both_running.set()
        await both_running.wait()
        await spawn(session, child)
        finished.append("L2")

    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(spawn, root, parent)
    return sorted(finished)
