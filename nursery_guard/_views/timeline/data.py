"""What the scripts read. Times are seconds from the first event, and all text is printable."""

from collections.abc import Sequence
from typing import Any

from nursery_guard import Usage
from nursery_guard._util.text import one_line
from nursery_guard._views.history import History, Row
from nursery_guard._views.summary import critical_chain
from nursery_guard._views.timeline.concurrency import Chart, charts

_NAME_WIDTH = 200
_MESSAGE_WIDTH = 1000


def page_data(history: History, notes: Sequence[str]) -> dict[str, Any]:
    zero = history.start or 0
    chain = set(critical_chain(history))
    messages: dict[str, int] = {}  # numbered, since a retrying spawner gets one again and again

    def since(time: float) -> float:
        return round(time - zero, 6)

    def row_data(row: Row) -> dict[str, Any]:
        return {
            "name": one_line(row.name, _NAME_WIDTH),
            "id": one_line(row.id, _NAME_WIDTH),
            "run": row.run,
            "level": row.level,
            "model": row.model and one_line(row.model, _NAME_WIDTH),
            "kind": _kind(row),
            "critical": row in chain,
            "start": since(row.start),
            "end": since(row.until(history.now)),
            "outcome": "unfinished" if row.end is None else row.state,
            "error": row.error and one_line(row.error, _MESSAGE_WIDTH),
            "own": _usage(row.own),
            "subtree": _usage(row.subtree),
            "spans": [(since(a), since(b), state) for a, b, state in row.spans(history.now)],
            "refusals": [
                (
                    since(min(max(each.time, row.start), history.now)),
                    each.gate,
                    one_line(each.name, _NAME_WIDTH),
                    messages.setdefault(each.message, len(messages)),
                )
                for each in row.refusals
            ],
        }

    def chart_data(chart: Chart) -> dict[str, Any]:
        return {
            "label": chart.label,
            "gate": chart.gate,
            "peak": chart.peak,
            "counts": [(since(time), count) for time, count in chart.counts],
            "limits": [(since(time), limit) for time, limit in chart.limits],
        }

    rows = [row_data(row) for row in history.rows()]
    usages = history.usage.values()
    return {
        "seconds": since(history.now),
        "usage": _usage(Usage(sum(u.usd for u in usages), sum(u.tokens for u in usages))),
        "notes": [one_line(note, _MESSAGE_WIDTH) for note in notes],
        "rows": rows,
        "messages": [one_line(message, _MESSAGE_WIDTH) for message in messages],
        "charts": [chart_data(chart) for chart in charts(history)],
    }


def _kind(row: Row) -> str:
    if row.is_monitor:
        return "monitor"
    return "subagent" if row.admitted else "root"


def _usage(usage: Usage) -> str:
    parts = [f"{usage.tokens:,} tokens"] * bool(usage.tokens)
    return ", ".join(parts + [f"${usage.usd:,.4f}"] * bool(usage.usd))
