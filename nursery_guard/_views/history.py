"""What happened in a tree, folded from its events."""

from __future__ import annotations

from collections import Counter

import attrs

from nursery_guard import Limits, State, Usage, events


@attrs.define(eq=False)
class Row:
    """One run."""

    id: str
    name: str
    start: float
    state: State
    parent: Row | None = None
    end: float | None = None
    children: list[Row] = attrs.Factory(list)


@attrs.define
class History:
    """An observer."""

    limits: Limits = attrs.Factory(Limits)
    now: float = 0
    roots: list[Row] = attrs.Factory(list)
    rows: dict[tuple[str, int], Row] = attrs.Factory(dict)
    peaks: Counter[str] = attrs.Factory(Counter)
    refusals: Counter[str] = attrs.Factory(Counter)
    usage: dict[str | None, Usage] = attrs.Factory(dict)
    """By model."""
    first_refusal: dict[str, str] = attrs.Factory(dict)

    def __call__(self, event: events.Event) -> None:
        self.now = event.time
        key = event.session_id, event.run
        match event:
            case events.Opened():
                self.limits = event.limits
                self.rows[key] = Row(event.session_id, "root", event.time, State.RUNNING)
                self.roots.append(self.rows[key])
                self.peaks["depth"] = 1
            case events.LimitsChanged():
                self.limits = event.limits
            case events.Admitted():
                parent = self.rows[event.parent_id, event.parent_run]
                self.rows[key] = Row(event.session_id, event.name, event.time, State.QUEUED, parent)
                parent.children.append(self.rows[key])
                self.peaks |= Counter(
                    depth=0 if event.is_monitor else event.depth,
                    tree=event.started,
                    breadth=event.running,
                    live=event.live,
                    monitors=event.monitors,
                )
            case events.Refused():
                self.refusals[event.gate] += 1
                self.first_refusal.setdefault(event.gate, event.message)
            case events.Charged():
                used = self.usage.get(event.model, Usage())
                self.usage[event.model] = Usage(used.usd + event.usd, used.tokens + event.tokens)
            case events.StateChanged():
                self.rows[key].state = event.state
            case events.Ended() | events.Closed():
                self.rows[key].state, self.rows[key].end = event.state, event.time
