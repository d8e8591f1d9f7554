"""What one tree or several add up to, as lines of text."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain as chained
from itertools import islice

from rich.text import Text

from nursery_guard import State
from nursery_guard._observe.views.chain import Chain, critical_chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import FOR_PERMIT, FOR_PERMIT_BACK, RunRow
from nursery_guard._observe.views.summary import budgets, by_model, counts, peaks, total_usage
from nursery_guard._observe.views.tree_drawing import STYLES, tree_lines
from nursery_guard._observe.views.words import (
    blocked,
    budget,
    duration,
    holders,
    name_of,
    spending,
)
from nursery_guard._util.amounts import counted, dollars
from nursery_guard._util.status import shown_limit
from nursery_guard._util.text import safe_line

_MOST_LINKS = 12
_MOST_LISTED = 20
"""Of budgets, of paused providers and of models. The JSON has them all."""
_MOST_DRAWN = 10
"""With more trees than this, the text has only their comparison."""


def report_lines(trees: Sequence[History], rows: int) -> Iterator[Text]:
    """All that `view` prints, with each tree folded to `rows` lines."""
    if len(trees) > 1:
        yield from _comparison_lines(trees)
    if len(trees) > _MOST_DRAWN:
        yield Text("Use --html or --json to see inside each of so many trees.", "dim")
        return
    for tree in trees:
        if len(trees) > 1:
            yield Text.assemble("\n", (f"Tree {tree.label}", "bold underline"))
        yield from tree_lines(tree, rows)
        yield from summary_lines(tree)
        yield from chain_lines(tree, critical_chain(tree))


def summary_lines(history: History) -> Iterator[Text]:
    ends = {row.id: row.state for row in history.subagent_runs}  # each one's last
    resumes = len(history.subagent_runs) - len(ends)
    besides = (resumes, "resume"), (len(history.monitor_runs), "monitor")
    others = "".join(f" · {counted(count, noun)}" for count, noun in besides if count)
    yield Text.assemble(("Subagents: ", "bold"), _counts(Counter(ends.values())), others)
    yield Text("Peaks against the limits", "bold")
    for gate, (peak, limit) in peaks([history]).items():
        yield Text(f"  {gate:<9}{peak} of {shown_limit(limit)}")
    yield Text("Refusals" if history.refusals else "Refusals: none", "bold")
    for gate, count in history.refusals.most_common():
        yield Text(f"  {gate:<9}{count}, such as: {safe_line(history.first_refusal[gate], 300)}")
    if history.answers:
        yield Text.assemble(("Approvals: ", "bold"), _counts(history.answers))
    uses = (f"{holders(use)}: {budget(use)}" for use in budgets(history))
    yield from _listed("Budgets", chained(_quota_lines(history), uses))
    yield from _listed("Pauses", _pause_lines(history))
    yield from _listed("By model", _model_lines([history]))


def _listed(heading: str, lines: Iterator[str]) -> Iterator[Text]:
    first = list(islice(lines, _MOST_LISTED))
    if first:
        yield Text(heading, "bold")
    yield from (Text(f"  {line}") for line in first)
    if next(lines, None) is not None:
        yield Text("  and more, which --json lists", "dim")


def _quota_lines(history: History) -> Iterator[str]:
    latest = {event.quota: event for _, event in history.lease_changes}
    for name, event in latest.items():
        if name is not None and (event.quota_spent or not history.usage.unpriced):
            used = f"{dollars(event.quota_spent or 0)} of {dollars(event.quota_usd or 0)}"
            yield f"the quota {safe_line(name, 60)}: {used}, by all its users"


def _pause_lines(history: History) -> Iterator[str]:
    for provider, pauses in history.pauses.items():
        seconds = sum(min(pause.end, history.now) - pause.start for pause in pauses)
        reasons = (pause.reason for pause in pauses if pause.reason)
        reason = next(reasons, "the host, or a 429 in another tree or process, paused it")
        times = f"{counted(len(pauses), 'time')}, {duration(seconds)} in all"
        yield f"{safe_line(provider, 60)}: {times}, because {safe_line(reason, 300)}"


def _comparison_lines(trees: Sequence[History]) -> Iterator[Text]:
    """One line for each tree, and their sums."""
    yield Text.assemble((f"All {len(trees):,} trees: ", "bold"), spending(total_usage(trees)))
    for tree in trees:
        root = tree.roots[0]
        line = Text.assemble(f"  {tree.label} ", (root.status.value, STYLES[root.status]))
        line.append(f" {duration(tree.seconds)}")
        line.append("".join(f", {of} {count:,}" for of, count in counts(tree).items() if count))
        if tree.usage:
            line.append(f" · {spending(tree.usage)}")
        if root.error is not None:
            line.append(f" {safe_line(root.error, 200)}", "red")
        yield line
    yield from compared_model_lines(trees)


def compared_model_lines(trees: Sequence[History]) -> Iterator[Text]:
    return _listed("By model, in all trees", _model_lines(trees))


def _model_lines(trees: Sequence[History]) -> Iterator[str]:
    for model, totals in sorted(by_model(trees).items(), key=lambda item: -item[1].usage.usd):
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
        if totals.usage or not parts:  # else its runs may have paid under another model
            parts.append(spending(totals.usage))
        yield f"{safe_line(model or 'no model', 60)}: {', '.join(parts)}"


def chain_lines(history: History, chain: Chain) -> Iterator[Text]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for segment in chain.segments:
        doing = " ".join(filter(None, (segment.phase.activity, segment.phase.reason)))
        seconds[safe_line(doing, 60)] += segment.end - segment.start
    longest_first = sorted(seconds.items(), key=lambda item: -item[1])
    heading = Text("The chain that set the total time", "bold")
    times = _times(longest_first)
    if held := _seconds_behind_permits(chain):
        times += f" · for {duration(held)} of it, the next run was queued for a permit"
    yield heading.append(f"  {times}".rstrip(), "not bold dim")
    # A parent has at least its child's time and comes before it, so it is never the one cut.
    longest = set(heapq.nlargest(_MOST_LINKS, chain.rows, key=chain.seconds.__getitem__))
    for row in chain.rows:
        if row in longest:
            yield _link_line(row, chain, history.now)
    if len(chain.rows) > len(longest):
        yield Text(f"  and {len(chain.rows) - len(longest):,} shorter ones", "dim")
    if not history.records_waits:
        yield Text("  This trace is too old to tell who held a permit, or who waited for whom.")


def _seconds_behind_permits(chain: Chain) -> float:
    """The chain shows a queue for permits as its holders' work, each part of which may be short."""
    for_permits = FOR_PERMIT, FOR_PERMIT_BACK
    in_the_way = {row for row, each in chain.blockers.items() if each.phase.reason in for_permits}
    return sum(each.end - each.start for each in chain.segments if each.row in in_the_way)


def _link_line(row: RunRow, chain: Chain, now: float) -> Text:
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
