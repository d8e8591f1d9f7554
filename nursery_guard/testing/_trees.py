"""Trees of subagents as data: how to generate them, and how to play one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, get_args

import attrs
import trio

from nursery_guard import (
    DeadlockError,
    NurseryGuardError,
    Session,
    SpawnRefusedError,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from nursery_guard._util.extras import require

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

FaultKind = Literal["raise", "cancel", "caller_timeout", "shielded_cleanup"]
Start = Literal["foreground", "background", "linked", "monitor"]


class InjectedError(Exception):
    """What a `raise` fault raises."""


@attrs.frozen
class Fault:
    """Something that goes wrong after `seconds`; for `shielded_cleanup`, how long that takes."""

    kind: FaultKind
    seconds: float = 0


@attrs.frozen
class Node:
    """One subagent: it works, starts its children, waits for siblings, and works again."""

    children: tuple[Node, ...] = ()
    start: Start = "foreground"
    parallel: bool = False
    """Start each child from a task of its own, rather than one after the other."""
    work: float = 0
    siblings: tuple[int, ...] = ()
    """Wait for any one of these, as indexes into the parent's live children."""
    resume_after: float | None = None
    """Resume it, if it is in the background, this long after its start."""
    model: str | None = None
    fault: Fault | None = None


def faults() -> SearchStrategy[Fault]:
    """A Hypothesis strategy for faults."""
    require("hypothesis", extra="testing")
    from hypothesis import strategies as st

    return st.builds(Fault, st.sampled_from(get_args(FaultKind)), st.integers(0, 3))


def trees(
    *,
    faults: SearchStrategy[Fault] | None = None,
    models: Sequence[str | None] = (None,),
    max_nodes: int = 20,
) -> SearchStrategy[Node]:
    """A Hypothesis strategy for trees. They have faults only if given a strategy for them."""
    require("hypothesis", extra="testing")
    from hypothesis import strategies as st

    childless = st.builds(
        Node,
        start=st.sampled_from(("foreground", "background", *get_args(Start))),
        parallel=st.booleans(),
        work=st.integers(0, 2),
        siblings=st.just(()) | st.lists(st.integers(0, 3), max_size=2).map(tuple),
        resume_after=st.none() | st.integers(0, 3),
        model=st.sampled_from(models),
        fault=st.none() if faults is None else st.none() | faults,
    )
    # Each node picks an earlier one as its parent. Unlike recursion, that shrinks to any subtree.
    placed = st.tuples(childless, st.integers(0, 3))
    return st.lists(placed, min_size=1, max_size=max_nodes).map(_assemble)


def _assemble(placed: list[tuple[Node, int]]) -> Node:
    nodes = [node for node, _ in placed]
    for index in range(len(nodes) - 1, 0, -1):
        parent = max(0, index - 1 - placed[index][1])
        children = (nodes[index], *nodes[parent].children)
        nodes[parent] = attrs.evolve(nodes[parent], children=children)
    return nodes[0]


async def play(session: Session, node: Node) -> None:
    """Act out `node` in `session`, carrying on past refusals and its children's failures."""
    fault = node.fault
    try:
        if fault and fault.kind in ("raise", "cancel"):
            session.start_soon(_strike, session, fault)
        await trio.sleep(node.work)
        if node.parallel:
            async with trio.open_nursery() as nursery:
                for child in node.children:
                    nursery.start_soon(_launch, session, child)
        else:
            for child in node.children:
                await _launch(session, child)
        if node.siblings and session.parent:
            live = session.parent.children
            with contextlib.suppress(DeadlockError):
                await wait_any(live[index % len(live)] for index in node.siblings)
        await trio.sleep(node.work)
        if fault and fault.kind == "raise" and not fault.seconds:
            raise InjectedError(session.id)
    finally:
        if fault and fault.kind == "shielded_cleanup":
            with trio.CancelScope(shield=True):
                await trio.sleep(fault.seconds)
                await _launch(session, Node())


async def _strike(session: Session, fault: Fault) -> None:
    await trio.sleep(fault.seconds)
    if fault.kind == "cancel":
        session.cancel()
    elif fault.seconds:
        raise InjectedError(session.id)


async def _launch(parent: Session, node: Node) -> None:
    fault = node.fault
    patience = fault.seconds if fault and fault.kind == "caller_timeout" else float("inf")
    with contextlib.suppress(NurseryGuardError, InjectedError), trio.move_on_after(patience):
        if node.start == "foreground":
            await spawn_subagent(parent, play, node, model=node.model)
        elif node.start == "monitor":
            start_monitor(parent, play, node)
        else:
            linked = node.start == "linked"
            child = start_subagent(parent, play, node, model=node.model, linked=linked)
            if node.resume_after is not None:
                await trio.sleep(node.resume_after)
                with contextlib.suppress(SpawnRefusedError):
                    child = resume_subagent(parent, child, play, Node(work=node.work))
            if patience != float("inf"):
                await child.result()
