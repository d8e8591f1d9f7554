"""What a history adds up to."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs

from nursery_guard import State, Usage
from nursery_guard._views.history import NOTHING, History, Row


@attrs.define
class ModelTotals:
    runs: int = 0
    queued: float = 0
    """Seconds that they waited to start, in all."""
    usage: Usage = NOTHING


def peaks(history: History) -> dict[str, tuple[int, int | None]]:
    """For every gate: its highest count, and its limit at that time."""
    limits = attrs.asdict(history.limits)
    return {gate: history.peaks.get(gate, (0, limit)) for gate, limit in limits.items()}


def seconds_in(row: Row, state: State, now: float) -> float:
    return sum(end - start for start, end, each in row.spans(now) if each is state)


def by_model(history: History) -> dict[str | None, ModelTotals]:
    totals: defaultdict[str | None, ModelTotals] = defaultdict(ModelTotals)
    for row in history.rows():
        if row.admitted and not row.is_monitor:
            totals[row.model].runs += 1
            totals[row.model].queued += seconds_in(row, State.QUEUED, history.now)
    for model, usage in history.usage.items():
        totals[model].usage = usage
    return dict(totals)


def critical_chain(history: History) -> list[Row]:
    """The runs that set the total time, in order, each before those that set its own."""
    if not history.roots:
        return []
    longest = max(history.roots, key=lambda root: root.until(history.now) - root.start)
    return list(_chain(longest, history.now))


def _chain(row: Row, now: float) -> Iterator[Row]:
    """Go back from the end: the last child that it waited for, the last before that began, ..."""
    yield row
    links, before = [], row.until(now)
    for child in sorted(row.children, key=lambda child: (-child.until(now), child.start)):
        held_up = row.state is not State.RUNNING if child.end is None else child.awaited
        if held_up and not child.is_monitor and child.start < child.until(now) <= before:
            links.append(child)
            before = child.start
    for child in reversed(links):
        yield from _chain(child, now)


def as_data(history: History, lost: int) -> dict[str, Any]:
    """What `view --json` prints. Times are seconds from the first event."""
    zero, now = history.start or 0, history.now

    def session(row: Row) -> dict[str, Any]:
        return {
            "id": row.id,
            "run": row.run,
            "parent_id": row.parent and row.parent.id,
            "parent_run": row.parent and row.parent.run,
            "name": row.name,
            "model": row.model,
            "is_monitor": row.is_monitor,
            "state": row.state,
            "error": row.error,
            "start": row.start - zero,
            "end": None if row.end is None else row.end - zero,
            "queued": seconds_in(row, State.QUEUED, now),
            "running": seconds_in(row, State.RUNNING, now),
            "waiting": seconds_in(row, State.WAITING, now),
            "own": _usage(row.own),
            "subtree": _usage(row.subtree),
        }

    return {
        "seconds": now - zero,
        "peaks": {gate: {"peak": n, "limit": most} for gate, (n, most) in peaks(history).items()},
        "refusals": dict(history.refusals),
        "approvals": dict(history.answers),
        "models": [
            {
                "model": model,
                "runs": each.runs,
                "queued": each.queued,
                **_usage(each.usage),
            }
            for model, each in by_model(history).items()
        ],
        "critical_chain": [{"id": row.id, "run": row.run} for row in critical_chain(history)],
        "lost_events": lost,
        "faults": list(history.faults.values()),
        "sessions": [session(row) for row in history.rows()],
    }


def _usage(usage: Usage) -> dict[str, float]:
    return {"usd": round(usage.usd, 12), "tokens": usage.tokens}
