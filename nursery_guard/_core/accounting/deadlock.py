"""Whether one more wait would close a cycle.

A node ends only after all of its waits have, and a wait ends when any one of its targets has.
The graph has no deadlock before the new wait, so only what depends on the waiter can get stuck.
"""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

Node = TypeVar("Node")


def would_deadlock(
    waiter: Node,
    targets: Collection[Node],
    waits_on: Callable[[Node], Iterable[tuple[Node, Collection[Node]]]],
) -> bool:
    """`waits_on(node)` gives each wait that has `node` as a target, as (waiter, targets)."""
    waits: dict[Node, list[Collection[Node]]] = {waiter: [targets]}
    dependents = [waiter]
    for node in dependents:
        for other, its_targets in waits_on(node):
            if other not in waits:
                dependents.append(other)
            waits.setdefault(other, []).append(its_targets)

    # Suppose that they are all stuck, then let go of those whose every wait has a way out.
    stuck = set(dependents)
    while stuck.issuperset(targets):
        free = {node for node in stuck if not any(map(stuck.issuperset, waits[node]))}
        if not free:
            return True
        stuck -= free
    return False
