"""What the scripts read. All text is printable, and times are seconds from their tree's start."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rich.text import Text

from nursery_guard import State
from nursery_guard._observe.views import words
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.costs import Cost
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.report import chain_lines, compared_model_lines, summary_lines
from nursery_guard._observe.views.rows import RunRow
from nursery_guard._observe.views.summary import counts, total_usage
from nursery_guard._observe.views.timeline.charts import Chart, charts_of
from nursery_guard._util.text import safe_line, safe_text
from nursery_guard.events import Said

_NAME_WIDTH = 200
_MESSAGE_WIDTH = 1000
_ROLES = {
    "system": "System",
    "user": "Message",
    "assistant": "Reply",
    "tool_call": "Tool call",
    "tool_result": "Tool result",
}


def page_data(trees: Sequence[History], notes: Sequence[str]) -> dict[str, Any]:
    trees = [tree for tree in trees if tree.roots]
    messages: dict[str, int] = {}
    return {
        "seconds": round(max((tree.seconds for tree in trees), default=0), 6),
        "usage": _usage(total_usage(trees)),
        "notes": [safe_line(note, _MESSAGE_WIDTH) for note in notes],
        "summary": _plain(compared_model_lines(trees)) if len(trees) > 1 else [],
        "trees": [_TreeData(tree, messages).whole() for tree in trees],
        "messages": [safe_line(message, _MESSAGE_WIDTH) for message in messages],
    }


class _TreeData:
    def __init__(self, tree: History, messages: dict[str, int]) -> None:
        self._tree = tree
        self._messages = messages
        self._chain = critical_chain(tree)
        self._on_chain: defaultdict[RunRow, list[tuple[float, float]]] = defaultdict(list)
        for segment in self._chain.segments:
            stretch = self._since(segment.start), self._since(segment.end)
            self._on_chain[segment.row].append(stretch)

    def whole(self) -> dict[str, Any]:
        tree = self._tree
        return {
            "label": tree.label or _name(tree.root_id),
            "seconds": self._since(tree.now),
            "counts": counts(tree),
            "usage": _usage(tree.usage),
            "summary": _plain([*chain_lines(tree, self._chain), *summary_lines(tree)]),
            "rows": [self._row(row) for row in tree.rows()],
            "charts": [self._chart(chart) for chart in charts_of(tree)],
        }

    def _since(self, time: float) -> float:
        return round(time - (self._tree.start or 0), 6)

    def _within(self, row: RunRow, time: float) -> float:
        return self._since(min(max(time, row.start), self._tree.now))

    def _numbered(self, message: str) -> int:
        """Messages are listed once, since a spawner that retries gets one again and again."""
        return self._messages.setdefault(message, len(self._messages))

    def _row(self, row: RunRow) -> dict[str, Any]:
        now, chain = self._tree.now, self._chain
        return {
            "name": _name(row.description or row.name),
            "agent": _name(row.name) if row.description else None,
            "id": _name(row.id),
            "run": row.run,
            "level": row.level,
            "task": _name(row.task_id),
            "model": _name(row.model),
            "kind": _kind(row),
            "start": self._since(row.start),
            "end": self._since(row.until(now)),
            "outcome": "unfinished" if row.end is None else row.state,
            "error": row.error and safe_line(row.error, _MESSAGE_WIDTH),
            "own": _usage(row.own),
            "subtree": _usage(row.subtree),
            "allRuns": _usage(row.all_runs) if row.all_runs else None,
            "budget": row.budget and words.budget(row.budget),
            "transcript": _transcript(row) if row.has_content else (),
            "requests": row.requests,
            "critical": row in chain.seconds,
            "chain": self._on_chain.get(row, ()),
            "blocked": words.blocked(row, chain.blockers[row]) if row in chain.blockers else None,
            "inferred": row in chain.inferred,
            "spans": [
                (self._since(start), self._since(end), phase.activity, _name(phase.reason))
                for start, end, phase in row.spans(now)
            ],
            "refusals": [
                {
                    "time": self._within(row, refusal.time),
                    "gate": refusal.gate,
                    "name": _name(refusal.name),
                    "message": self._numbered(refusal.message),
                }
                for refusal in row.refusals
            ],
            "incidents": [
                (self._within(row, event.time), self._numbered(words.incident(event)))
                for event in row.incidents
            ],
        }

    def _chart(self, chart: Chart) -> dict[str, Any]:
        return {
            "label": _name(chart.label),
            "gate": chart.gate,
            "peak": chart.peak,
            "inDollars": chart.in_dollars,
            "counts": [(self._since(time), count) for time, count in chart.counts],
            "limits": [(self._since(time), limit) for time, limit in chart.limits],
            "queued": [(self._since(time), count) for time, count in chart.queued],
        }


def _name(text: str | None) -> str | None:
    return text and safe_line(text, _NAME_WIDTH)


def _kind(row: RunRow) -> str:
    if row.is_monitor:
        return "monitor"
    return "subagent" if row.admitted else "root"


def _usage(cost: Cost) -> dict[str, Any]:
    """The script sorts by the numbers, and shows the words."""
    if not cost:
        return {}
    money = words.money(cost)
    return {"usd": cost.usd, "tokens": cost.tokens, "unpriced": cost.unpriced, "money": money}


def _transcript(row: RunRow) -> list[tuple[str, str]]:
    """Each part's heading and text. A turn is a heading alone."""
    parts, turns = [], 0
    for event in row.transcript:
        if isinstance(event, Said):
            is_prompt = event.role == "user" and not turns
            parts.append(("Prompt" if is_prompt else _ROLES[event.role], safe_text(event.text)))
        else:
            turns += 1
            parts.append((f"Turn {turns}: {_name(words.turn(event))}", ""))
    if turns and row.state is State.COMPLETED and parts[-1][0] == _ROLES["assistant"]:
        parts[-1] = "Answer", parts[-1][1]
    return parts


def _plain(lines: Iterable[Text]) -> list[str]:
    return [line.plain for line in lines]
