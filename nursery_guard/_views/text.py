"""A history as lines of text."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice

from rich.text import Text

from nursery_guard import State, Usage
from nursery_guard._util.status import shown_limit, status_words
from nursery_guard._util.text import one_line
from nursery_guard._views.history import NOTHING, History, Row
from nursery_guard._views.summary import by_model, critical_chain, peaks, seconds_in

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
_MOST_LINKS = 12


def tree_lines(history: History, room: int, now: float | None = None) -> Iterator[Text]:
    """The tree, folded to `room` lines. What is alive comes first, and upper levels do."""
    now = history.now if now is None else now
    roots = history.roots[: max(1, room // 2)]
    room -= len(roots) + (len(roots) < len(history.roots))
    shown: dict[Row, list[Row]] = {root: [] for root in roots}
    shares = max(3, room // 4), room  # so that at first one wide parent leaves room for the others
    for pick in (lambda row: row.alive), _ended:
        for most in shares:
            todo = deque(roots)
            while todo and room > 0:
                listed = shown[row := todo.popleft()]
                fresh = (child for child in pick(row) if child not in shown)
                for child in list(islice(fresh, max(0, min(room, most - len(listed))))):
                    listed.append(child)
                    shown[child], room = [], room - 1
                todo.extend(listed)
    for root in roots:
        yield from _branch(root, shown, now, "", "")
    if len(roots) < len(history.roots):
        yield Text(f"(+{len(history.roots) - len(roots)} more without a parent)", "dim")


def _ended(row: Row) -> Iterator[Row]:
    """The ended children, newest first, with those that went wrong before the rest."""
    yield from (child for child in reversed(row.children) if child.error is not None)
    yield from (
        child for child in reversed(row.children) if child.end is not None and child.error is None
    )


def _branch(
    row: Row, shown: dict[Row, list[Row]], now: float, lead: str, indent: str
) -> Iterator[Text]:
    line = Text.assemble((lead, "dim"), _name(row), " ", (row.state, _STYLES[row.state]))
    line.append(f" {_time(row.until(now) - row.start)}")
    if row.own != NOTHING:
        line.append(f" · {_usage(row.own)}")
    if row.subtree != row.own:
        line.append(f" · subtree {_usage(row.subtree)}")
    children = sorted(shown[row], key=lambda child: (child.start, len(child.id), child.id))
    if folded := len(row.children) + row.forgotten - len(children):
        line.append(f" (+{folded:,} folded)", "dim")
    if row.error is not None:
        line.append(f" {one_line(row.error, 100)}", "red")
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


def summary_lines(history: History) -> Iterator[Text]:
    ends = Counter(row.state for row in history.rows() if row.admitted)
    yield Text.assemble(("Subagents: ", "bold"), _counts(ends))
    yield Text("Peaks against the limits", "bold")
    for gate, (peak, limit) in peaks(history).items():
        yield Text(f"  {gate:<9}{peak} of {shown_limit(limit)}")
    yield Text("Refusals" if history.refusals else "Refusals: none", "bold")
    for gate, count in history.refusals.most_common():
        yield Text(f"  {gate:<9}{count}, such as: {one_line(history.first_refusal[gate], 300)}")
    if history.answers:
        yield Text.assemble(("Approvals: ", "bold"), _counts(history.answers))
    if models := by_model(history):
        yield Text("By model", "bold")
    for model, each in models.items():
        yield Text(
            f"  {one_line(model or 'no model', 60)}: runs {each.runs:,}, "
            f"queued {_time(each.queued)} in all, {_usage(each.usage)}"
        )


def chain_lines(history: History) -> Iterator[Text]:
    now, chain = history.now, critical_chain(history)
    # A parent takes at least as long as its child and comes before it, so it is never the one cut.
    longest = set(heapq.nlargest(_MOST_LINKS, chain, key=lambda row: row.until(now) - row.start))
    yield Text("The chain that set the total time", "bold")
    for row in filter(longest.__contains__, chain):
        states = State.QUEUED, State.RUNNING, State.WAITING, State.STOPPING
        parts = [f"{s} {_time(time)}" for s in states if (time := seconds_in(row, s, now)) >= 0.001]
        total = _time(row.until(now) - row.start)
        line = Text(f"{'  ' * row.level}{_name(row)} ({one_line(row.id, 60)}) {total}")
        yield line.append(f"  {', '.join(parts)}" if parts else "", "dim")
    if len(chain) > len(longest):
        yield Text(f"  and {len(chain) - len(longest):,} shorter ones", "dim")


def _name(row: Row) -> str:
    marks = " (monitor)" * row.is_monitor + f" (run {row.run})" * (row.run > 1)
    return one_line(row.name, 40) + marks


def _counts(counts: Counter[str] | Counter[State]) -> str:
    ranked = counts.most_common()
    return ", ".join(f"{count:,} {kind}" for kind, count in ranked) or "none"


def _time(seconds: float) -> str:
    if seconds < 0.0995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 599.95:
        return f"{seconds:.1f}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m"


def _usage(usage: Usage) -> str:
    return f"{usage.tokens:,} tokens" + (f", ${usage.usd:,.4f}" if usage.usd else "")
