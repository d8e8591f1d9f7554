"""Trees of subagents as data, and how to generate them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import attrs
from attrs.validators import in_

from nursery_guard._util.extras import require

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

FaultKind = Literal["raise", "cancel", "caller_timeout", "shielded_cleanup"]
Start = Literal["foreground", "background", "linked", "monitor"]
Pattern = Literal["map", "map_with_exceptions", "race"]


class InjectedError(Exception):
    """What a `raise` fault raises. Its argument is the id of the session."""


@attrs.frozen
class Fault:
    """Something that goes wrong in one node."""

    kind: FaultKind = attrs.field(validator=in_(get_args(FaultKind)))
    """It raises `InjectedError`, is cancelled, is given up on by its caller, or cleans up slowly
    behind a shield."""
    seconds: float = 0
    """How long after the node's start it happens. For `shielded_cleanup`, how long that takes.

    A `raise` with 0 comes from the node's function as it ends, and any other from a helper task.
    """


@attrs.frozen
class Node:
    """One subagent: it works, starts its children, waits for siblings, and works again."""

    children: tuple[Node, ...] = ()
    """The subagents that it starts."""
    start: Start = attrs.field(default="foreground", validator=in_(get_args(Start)))
    """How its parent starts it."""
    parallel: bool = False
    """Start each child from a task of its own, rather than one after the other."""
    work: float = 0
    """The seconds that each of its two spells of work takes."""
    siblings: tuple[int, ...] = ()
    """Wait for any one of these, as indexes into the parent's live children."""
    resume_after: float | None = None
    """Resume it, if it is in the background, this long after its start."""
    model: str | None = None
    """The model that it is started with, and that its requests name."""
    fault: Fault | None = None
    """What goes wrong in it. If it is retried, the fault spares the third attempt and later."""

    pattern: Pattern | None = attrs.field(
        default=None, kw_only=True, validator=in_((None, *get_args(Pattern)))
    )
    """Run all the children in one map or race, with the first child's options and attempts."""
    attempts: int = attrs.field(default=1, kw_only=True)
    """Above 1, it is retried, if it is in the foreground."""
    sends_at: tuple[float, ...] = attrs.field(default=(), kw_only=True)
    """Send a message to each live child at each of these times, counted from its own start."""
    reads: bool = attrs.field(default=False, kw_only=True)
    """Drain its inbox after each spell of work, and give each notice to `heartbeat`."""
    usd: float | None = attrs.field(default=None, kw_only=True)
    """Do each spell of work inside a request that is charged this much."""
    budget: float | None = attrs.field(default=None, kw_only=True)
    """Start it with a budget of this many dollars for its subtree, unless it is a monitor."""
    hard: bool = attrs.field(default=False, kw_only=True)
    """Whether that budget is hard."""


def faults() -> SearchStrategy[Fault]:
    """A Hypothesis strategy for faults of every kind, within the first 3 seconds.

    Raises:
        ImportError: Hypothesis is not installed.
    """
    require("hypothesis", extra="testing")
    from hypothesis import strategies as st

    return st.builds(Fault, st.sampled_from(get_args(FaultKind)), st.integers(0, 3))


def trees(
    *,
    faults: SearchStrategy[Fault] | None = None,
    models: Sequence[str | None] = (None,),
    max_nodes: int = 20,
    patterns: bool = False,
    messages: bool = False,
    spending: bool = False,
) -> SearchStrategy[Node]:
    """A Hypothesis strategy for trees, with parallel waits, sibling waits, resumes and monitors.

    Args:
        faults: A strategy such as `faults()`. Without one, nothing goes wrong.
        models: The models to choose from.
        max_nodes: The most nodes, the top one included.
        patterns: Add maps, races and retries.
        messages: Add messages from parents to their children.
        spending: Add requests that cost up to $2, and subtree budgets of up to $4.

    Raises:
        ImportError: Hypothesis is not installed.

    Example:
        ```python
        @given(trees(faults=faults(), patterns=True), st.integers())
        def test_any_tree_ends(tree, seed):
            run_seeded(scenario, tree, seed=seed)
        ```
    """
    require("hypothesis", extra="testing")
    from hypothesis import strategies as st

    fields: dict[str, SearchStrategy[Any]] = {
        "start": st.sampled_from(("foreground", "background", *get_args(Start))),
        "parallel": st.booleans(),
        "work": st.integers(0, 2),
        "siblings": st.just(()) | st.lists(st.integers(0, 3), max_size=2).map(tuple),
        "resume_after": st.none() | st.integers(0, 3),
        "model": st.sampled_from(models),
        "fault": st.none() if faults is None else st.none() | faults,
    }
    if patterns:
        fields["pattern"] = st.none() | st.sampled_from(get_args(Pattern))
        fields["attempts"] = st.integers(1, 3)
    if messages:
        fields["sends_at"] = st.lists(st.integers(0, 4), max_size=3).map(tuple)
        fields["reads"] = st.booleans()
    if spending:
        fields["usd"] = st.sampled_from((None, 0, 0.5, 1, 2))
        fields["budget"] = st.none() | st.integers(0, 4)
        fields["hard"] = st.booleans()
    # Each node picks an earlier one as its parent. Unlike recursion, that shrinks to any subtree.
    placed = st.tuples(st.builds(Node, **fields), st.integers(0, 3))
    return st.lists(placed, min_size=1, max_size=max_nodes).map(_assemble)


def _assemble(placed: list[tuple[Node, int]]) -> Node:
    nodes = [node for node, _ in placed]
    for index in range(len(nodes) - 1, 0, -1):
        parent = max(0, index - 1 - placed[index][1])
        children = (nodes[index], *nodes[parent].children)
        nodes[parent] = attrs.evolve(nodes[parent], children=children)
    return nodes[0]
