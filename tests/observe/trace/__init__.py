"""The sample of format version 1, and the events that it holds."""

import json
from pathlib import Path

from nursery_guard import Limits, State, events
from nursery_guard.approval import Answer, Answered, Asked
from nursery_guard.trace import EventsLost

SAMPLE = Path(__file__).with_name("version-1.jsonl")

_ROOT, _CHILD = {"session_id": "r"}, {"session_id": "r.1"}
_PLACE = {"parent_id": "r", "parent_run": 1, "depth": 2, "is_monitor": False}
_COUNTS = {"running": 1, "live": 1, "started": 1, "monitors": 0}
_FULL = {"gate": "breadth", "count": 1, "limit": 1}
EVENTS = [
    events.Opened(**_ROOT, time=0, limits=Limits()),
    events.LimitsChanged(**_ROOT, time=0.5, limits=Limits(breadth=1, tree=None, live=4)),
    events.Admitted(**_CHILD, time=1, name="Zoë 🌊", model="acme/small", **_PLACE, **_COUNTS),
    events.StateChanged(**_CHILD, time=1.25, previous=State.QUEUED, state=State.RUNNING),
    events.Refused(**_ROOT, time=2, name="more", **_FULL, retryable=True, message="Wait."),
    Asked(**_ROOT, time=2, **_FULL, task="count the {moons}", reason="urgent"),
    Answered(**_ROOT, time=3, gate="breadth", answer=Answer.DENY, note='It was: "no"'),
    Answered(**_ROOT, time=3, gate="live", answer=None, note=""),
    events.Progress(**_CHILD, time=4),
    events.Progress(**_CHILD, time=4, partial="half\na draft"),
    events.Progress(**_CHILD, time=4, partial={"done": [1, 2.5, None]}),
    events.Charged(**_CHILD, time=5, model="acme/small", usd=1e-05, tokens=900),
    events.StartedReset(**_ROOT, time=5),
    EventsLost(session_id="", time=5, count=2),
    events.SlowToStop(**_CHILD, time=6, name="Zoë 🌊", stack="Task work:\n  File ..."),
    events.Ended(
        **_CHILD, time=7, state=State.FAILED, error="KeyError: 'k'", live=0, started=0, monitors=0
    ),
    events.Closed(**_ROOT, time=8, state=State.COMPLETED, error=None),
]

_REQUEST = {"attempt": 1, "status": 429, "waited": 0.5, "latency": 2.0, "usd": 0.0}
_TOKENS = {"input_tokens": 9, "cached_tokens": 4, "output_tokens": 0}
LATER_EVENTS = [
    events.Opened(**_ROOT, time=0, limits=Limits(), budget_usd=2.5, budget_tokens=900),
    events.Named(**_CHILD, time=1, task_id="task-calm-teal-heron"),
    events.PermitChanged(
        **_CHILD, time=1, permit="held", pool="acme/*", limit=2, total=None, taken_from="r.2"
    ),
    events.Throttled(**_CHILD, time=2, reason="budget", active=True),
    events.LeaseChanged(
        **_CHILD, time=2, lease="queued", number=1, model="m", rate="m", tokens_per_minute=1e4
    ),
    events.Requested(**_CHILD, time=3, model="m", **_REQUEST, **_TOKENS, error="HTTP 429"),
    events.Paused(**_CHILD, time=3, provider="acme", seconds=2.0, reason="a 429"),
    events.Said(**_CHILD, time=3, role="user", text=""),
    events.Described(**_CHILD, time=3, description="Read the tides"),
    events.FellBack(**_CHILD, time=3, previous="m", model="n", error="Slow down."),
    events.Compacted(
        **_CHILD, time=4, model="n", method="shortened", tokens_before=9, tokens_after=5
    ),
    events.StateChanged(
        **_ROOT, time=5, previous=State.WAITING, state=State.RUNNING, woken_by="r.1", woken_by_run=1
    ),
]
"""The kinds and columns that were added to version 1 after its sample was written."""


def rows_of(path):
    """As strict JSON, in which NaN and Infinity are errors."""
    return [json.loads(line, parse_constant=int) for line in path.read_bytes().splitlines()]


def feed(parser, data):
    """The events of the lines that `data` completes."""
    return [entry.event for entry in parser.parse(data)]
