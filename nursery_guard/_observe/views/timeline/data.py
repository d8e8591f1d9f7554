"""What the scripts read. All text is printable, and times are seconds from their tree's start."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.text import Text

from nursery_guard import State
from nursery_guard._observe.views import words
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.costs import Cost
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.report import chain_lines, compared_model_lines, summary_lines
from nursery_guard._observe.views.rows import Incident, RunRow
from nursery_guard._observe.views.summary import counts, total_usage
from nursery_guard._observe.views.timeline.charts import Chart, charts_of
from nursery_guard._util.text import safe_line, safe_text
from nursery_guard.events import Refused, Requested, Said

_Fields = Iterator[tuple[str, Any]]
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
        """What a row has none of is left out, and the script fills it in."""
        now = self._tree.now
        data = {
            "name": _name(row.description or row.name),
            "id": _name(row.id),
            "run": row.run,
            "level": row.level,
            "kind": row.kind,
            "start": self._since(row.start),
            "end": self._since(row.until(now)),
            "outcome": "unfinished" if row.end is None else row.state,
            "spans": [
                (self._since(start), self._since(end), phase.activity, _name(phase.reason))
                for start, end, phase in row.spans(now)
            ],
        }
        data.update(_labels(row))
        data.update(_spending(row))
        data.update(self._troubles(row))
        data.update(self._part_in_chain(row))
        return data

    def _troubles(self, row: RunRow) -> _Fields:
        if row.error:
            yield "error", safe_line(row.error, _MESSAGE_WIDTH)
        if row.refusals:
            yield "refusals", [self._refusal(row, refusal) for refusal in row.refusals]
        if row.incidents:
            yield "incidents", [self._incident(row, incident) for incident in row.incidents]

    def _refusal(self, row: RunRow, refusal: Refused) -> dict[str, Any]:
        return {
            "time": self._within(row, refusal.time),
            "gate": refusal.gate,
            "name": _name(refusal.name),
            "message": self._numbered(refusal.message),
        }

    def _incident(self, row: RunRow, incident: Incident) -> tuple[float, int]:
        return self._within(row, incident.time), self._numbered(words.incident(incident))

    def _part_in_chain(self, row: RunRow) -> _Fields:
        chain = self._chain
        if row in chain.seconds:
            yield "critical", True
            yield "chain", self._on_chain[row]
        if row in chain.blockers:
            yield "blocked", words.blocked(row, chain.blockers[row])
        if row in chain.inferred:
            yield "inferred", True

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


def _labels(row: RunRow) -> _Fields:
    if row.description:
        yield "agent", _name(row.name)
    if row.task_id:
        yield "task", _name(row.task_id)
    if row.model or row.requests:
        # A run that uses an SDK was given no model, and one that fell back has used two.
        called = (each.model for each in row.transcript if isinstance(each, Requested))
        yield "model", _name(", ".join(dict.fromkeys(filter(None, [row.model, *called]))))


def _spending(row: RunRow) -> _Fields:
    """Its costs, and the requests that it paid for."""
    if row.subtree:
        yield "own", _usage(row.own)
        yield "subtree", _usage(row.subtree)
    if row.all_runs:
        yield "allRuns", _usage(row.all_runs)
    if row.budget:
        yield "budget", words.budget(row.budget)
    if row.requests:
        yield "requests", row.requests
    if row.transcript and row.has_content:
        yield "transcript", _transcript(row)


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
