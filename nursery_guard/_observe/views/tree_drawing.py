"""A tree's rows as lines of text, folded to fit."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from rich.text import Text

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import RunRow
from nursery_guard._observe.views.words import duration, name_of, spending
from nursery_guard._util.status import status_words
from nursery_guard._util.text import safe_line

STYLES = {
    "queued": "yellow",
    "running": "bold green",
    "throttled": "cyan",
    "waiting": "blue",
    "stopping": "magenta",
    "completed": "dim",
    "failed": "red",
    "cancelled": "magenta",
    "timed_out": "red",
}


def tree_lines(history: History, room: int, now: float | None = None) -> Iterator[Text]:
    """The tree, folded to `room` lines. What is alive comes first, and upper levels do."""
    now = history.now if now is None else now
    roots = history.roots[: max(1, room // 2)]
    room -= len(roots) + (len(roots) < len(history.roots))
    shown: dict[RunRow, list[RunRow]] = {root: [] for root in roots}
    shares = max(3, room // 4), room  # so that at first one wide parent leaves room for the others
    for pick in (lambda row: row.alive), _ended:
        for most in shares:
            todo = deque(roots)
            while todo and room > 0:
                row = todo.popleft()
                listed = shown[row]
                fresh = (child for child in pick(row) if child not in shown)
                for child in list(islice(fresh, max(0, min(room, most - len(listed))))):
                    listed.append(child)
                    shown[child], room = [], room - 1
                todo.extend(listed)
    for root in roots:
        yield from _branch(root, shown, now, "", "")
    if len(roots) < len(history.roots):
        yield Text(f"(+{len(history.roots) - len(roots)} more without a parent)", "dim")


def _ended(row: RunRow) -> Iterator[RunRow]:
    """The ended children, newest first, with those that went wrong before the rest."""
    yield from (child for child in reversed(row.children) if child.error is not None)
    yield from (
        child for child in reversed(row.children) if child.end is not None and child.error is None
    )


def _branch(
    row: RunRow, shown: dict[RunRow, list[RunRow]], now: float, lead: str, indent: str
) -> Iterator[Text]:
    line = Text.assemble((lead, "dim"), name_of(row), " ")
    if row.task_id is not None:
        line.append(f"{safe_line(row.task_id, 60)} ", "dim")
    line.append(row.status.value, STYLES[row.status])
    line.append(f" {duration(row.until(now) - row.start)}")
    if row.own:
        line.append(f" · {spending(row.own)}")
    if row.subtree != row.own:
        line.append(f" · subtree {spending(row.subtree)}")
    if row.all_runs:
        line.append(f" · all runs {spending(row.all_runs)}")
    children = sorted(shown[row], key=lambda child: (child.start, len(child.id), child.id))
    folded = len(row.children) + row.forgotten - len(children)
    if folded:
        line.append(f" (+{folded:,} folded)", "dim")
    if row.error is not None:
        line.append(f" {safe_line(row.error, 200)}", "red")
    yield line
    for child in children:
        branch, stem = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from _branch(child, shown, now, indent + branch, indent + stem)


def footer(history: History) -> Text:
    """The status line, and what is left of the tree limit."""
    own = history.roots[0].alive if history.roots else ()
    running = len({child.id for child in own if not child.is_monitor})
    status = status_words(history.limits, running, history.live, history.monitors)
    most = history.limits.tree
    left = (
        "no tree limit"
        if most is None
        else f"{max(0, most - history.started)} of {most} starts left"
    )
    return Text(" · ".join(filter(None, (status, left))), "bold")
