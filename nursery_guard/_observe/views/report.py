"""What a tree or a sweep adds up to, as lines of text."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from nursery_guard import State
from nursery_guard._observe.views.chain import Chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import NOTHING, Row
from nursery_guard._observe.views.safe_text import safe_line
from nursery_guard._observe.views.summary import by_model, peaks, total_usage
from nursery_guard._observe.views.tree_drawing import STYLES
from nursery_guard._observe.views.words import blocked, duration, name_of, spending
from nursery_guard._util.status import shown_limit

_MOST_LINKS = 12


def summary_lines(history: History) -> Iterator[Text]:
    ends = Counter(row.state for row in history.rows() if row.admitted)
    yield Text.assemble(("Subagents: ", "bold"), _counts(ends))
    yield Text("Peaks against the limits", "bold")
    for gate, (peak, limit) in peaks([history]).items():
        yield Text(f"  {gate:<9}{peak} of {shown_limit(limit)}")
    yield Text("Refusals" if history.refusals else "Refusals: none", "bold")
    for gate, count in history.refusals.most_common():
        yield Text(f"  {gate:<9}{count}, such as: {safe_line(history.first_refusal[gate], 300)}")
    if history.answers:
        yield Text.assemble(("Approvals: ", "bold"), _counts(history.answers))
    yield from _model_lines([history], "By model")


def sweep_lines(trees: Sequence[History]) -> Iterator[Text]:
    """One line for each tree, and their sums."""
    yield Text.assemble((f"All {len(trees):,} trees: ", "bold"), spending(total_usage(trees)))
    for tree in trees:
        root = tree.roots[0]
        line = Text.assemble(f"  {tree.label} ", (root.status.value, STYLES[root.status]))
        line.append(f" {duration(tree.seconds)}")
        if tree.usage != NOTHING:
            line.append(f" · {spending(tree.usage)}")
        if root.error is not None:
            line.append(f" {safe_line(root.error, 200)}", "red")
        yield line
    yield from _model_lines(trees, "By model, in all trees")


def _model_lines(trees: Sequence[History], heading: str) -> Iterator[Text]:
    models = by_model(trees)
    if models:
        yield Text(heading, "bold")
    for model, totals in models.items():
        parts = []
        if totals.runs:
            parts += [f"runs {totals.runs:,}", f"queued {duration(totals.queued)} in all"]
        if totals.requests:
            parts += [
                f"requests {totals.requests:,}",
                f"429s {totals.rate_limited:,}",
                f"retries {totals.retries:,}",
                f"at the gate {duration(totals.gate_seconds)}",
            ]
        if totals.usage != NOTHING or not parts:  # else its runs may have paid under another model
            parts.append(spending(totals.usage))
        yield Text(f"  {safe_line(model or 'no model', 60)}: {', '.join(parts)}")


def chain_lines(history: History, chain: Chain) -> Iterator[Text]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for segment in chain.segments:
        doing = " ".join(filter(None, (segment.phase.activity, segment.phase.reason)))
        seconds[safe_line(doing, 60)] += segment.end - segment.start
    longest_first = sorted(seconds.items(), key=lambda item: -item[1])
    heading = Text("The chain that set the total time", "bold")
    yield heading.append(f"  {_times(longest_first)}".rstrip(), "not bold dim")
    # A parent has at least its child's time and comes before it, so it is never the one cut.
    longest = set(heapq.nlargest(_MOST_LINKS, chain.rows, key=chain.seconds.__getitem__))
    for row in chain.rows:
        if row in longest:
            yield _link_line(row, chain, history.now)
    if len(chain.rows) > len(longest):
        yield Text(f"  and {len(chain.rows) - len(longest):,} shorter ones", "dim")
    if not history.records_waits:
        yield Text("  This trace is too old to tell who held a permit, or who waited for whom.")


def _link_line(row: Row, chain: Chain, now: float) -> Text:
    total, share = duration(row.until(now) - row.start), duration(chain.seconds[row])
    notes = [_times(row.seconds(now).items())]
    if share != total:
        notes.append(f"{share} on the chain")
    if row in chain.blockers:
        notes.append(blocked(row, chain.blockers[row]))
    if row in chain.inferred:
        notes.append("inferred")
    ids = ", ".join(safe_line(id, 60) for id in (row.id, row.task_id) if id is not None)
    line = Text(f"{'  ' * row.level}{name_of(row)} ({ids}) {total}")
    return line.append(f"  {' · '.join(filter(None, notes))}".rstrip(), "dim")


def _times(times: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{doing} {duration(seconds)}" for doing, seconds in times if seconds >= 0.001)


def _counts(counts: Counter[str] | Counter[State]) -> str:
    ranked = counts.most_common()
    return ", ".join(f"{count:,} {kind}" for kind, count in ranked) or "none"
