"""The admission limits of one tree."""

import attrs

from nursery_guard._util.checks import MAX_DEPTH, check_int, check_limit


@attrs.frozen(kw_only=True)
class Limits:
    """How large a tree may grow. `None` switches a limit off, except `depth`.

    The gates are checked in the order of the fields, and the budgets last. A full gate never
    queues: it raises a `SpawnRefusedError`.

    Raises:
        ValueError: A limit is below 1, or `depth` is above 10.
    """

    depth: int = 5
    """Levels, from 1 to 10. The root is level 1, so 1 forbids spawning."""
    tree: int | None = 200
    """Subagents ever started in the tree."""
    breadth: int | None = 8
    """One spawner's direct subagents alive now."""
    live: int | None = None
    """Subagents alive now in the whole tree."""
    monitors: int | None = 3
    """Monitors alive now in the whole tree."""

    def __attrs_post_init__(self) -> None:
        check_int("depth", self.depth, high=MAX_DEPTH)
        for name in ("tree", "breadth", "live", "monitors"):
            check_limit(name, getattr(self, name))
