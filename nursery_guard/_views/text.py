"""A history as lines of text."""

from collections import deque
from collections.abc import Iterator

import attrs
from rich.text import Text

from nursery_guard import State
from nursery_guard._text import one_line
from nursery_guard._views.history import History, Row

_STYLES = {
    State.QUEUED: "yellow",
    State.RUNNING: "bold green",
    State.WAITING: "blue",
    State.STOPPING: "magenta",
    State.COMPLETED: "dim",
    State.FAILED: "red",
    State.CANCELLED: "magenta",
    State.TIMED_OUT: "red",
}


def tree_lines(history: History, room: int) -> Iterator[Text]:
    """The tree, folded to about `room` rows. Upper levels are shown first."""
    shown: set[Row] = set()
    todo = deque(history.roots)
    while todo and len(shown) < room:
        row = todo.popleft()
        shown.add(row)
        todo.extend(row.children[: max(3, room // 4)])
    for root in history.roots:
        yield from _branch(history, root, shown, "", "")


def _branch(history: History, row: Row, shown: set[Row], lead: str, indent: str) -> Iterator[Text]:
    seconds = (history.now if row.end is None else row.end) - row.start
    line = Text.assemble(
        (lead, "dim"), one_line(row.name, 40), " ", (row.state, _STYLES[row.state])
    )
    line.append(f" {seconds:.1f}s")
    children = [child for child in row.children if child in shown]
    if folded := len(row.children) - len(children):
        line.append(f" (+{folded} folded)", "dim")
    yield line
    for child in children:
        branch, stem = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from _branch(history, child, shown, indent + branch, indent + stem)


def summary_lines(history: History) -> Iterator[Text]:
    yield Text("Peaks against the limits", "bold")
    for gate, limit in attrs.asdict(history.limits).items():
        yield Text(f"  {gate:<9}{history.peaks[gate]} of {'∞' if limit is None else limit}")
    yield Text("Refusals" if history.refusals else "Refusals: none", "bold")
    for gate, count in history.refusals.most_common():
        yield Text(f"  {gate:<9}{count}, such as: {one_line(history.first_refusal[gate], 300)}")
    if history.usage:
        yield Text("Usage", "bold")
    for model, used in history.usage.items():
        yield Text(
            f"  {one_line(model or 'no model', 60)}: {used.tokens:,} tokens, ${used.usd:.4f}"
        )
