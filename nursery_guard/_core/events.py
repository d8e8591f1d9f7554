"""The code behind `nursery_guard.events`."""

import enum
from typing import Literal

import attrs
import trio

from nursery_guard._core.accounting.errors import Gate
from nursery_guard._core.accounting.limits import Limits


class State(enum.StrEnum):
    """Where a run is. The last four are ends, and a run reaches exactly one of them.

    ```
    queued ──► running ◄──► waiting ──► completed
       └──────────┴────────────┴──► stopping ──► failed | cancelled | timed_out
    ```

    The first cause of an end wins. The run is `stopping` from then until its cleanup is over.
    """

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    STOPPING = "stopping"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"

    @property
    def ended(self) -> bool:
        """Whether this is one of the four ends."""
        return self in _ENDS


_ENDS = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED, State.TIMED_OUT})


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events. Subclass it to `emit` your own."""

    session_id: str
    """The session that the event is about."""
    run: int = 1
    """Which run of that id: a resume keeps the id and takes the next number."""
    time: float = attrs.field(factory=trio.current_time)
    """When it happened, on trio's clock."""


@attrs.frozen(kw_only=True)
class Opened(Event):
    """The root session has opened."""

    limits: Limits
    budget_usd: float | None = None
    """The tree's budget in dollars, if it has one."""
    budget_tokens: int | None = None
    """The tree's budget in tokens, if it has one."""
    enclosing_id: str | None = None
    """The session inside which the tree was opened, if there is one."""


@attrs.frozen(kw_only=True)
class LimitsChanged(Event):
    """The host has set new limits."""

    limits: Limits


@attrs.frozen(kw_only=True)
class StartedReset(Event):
    """The host has begun a new lifetime count."""


@attrs.frozen(kw_only=True)
class Admitted(Event):
    """A run has been admitted, and is `queued`.

    `name`, `model`, `depth` and `is_monitor` are the new session's. `live`, `started` and
    `monitors` are the tree's counts, as in `Statistics`, and include this run.
    """

    parent_id: str
    parent_run: int
    name: str
    model: str | None
    depth: int
    is_monitor: bool
    running: int
    """The parent's direct subagents that hold a slot."""
    live: int
    started: int
    monitors: int
    budget_usd: float | None = None
    """The dollars of the budget that was given for this subtree, if one was."""
    budget_tokens: int | None = None
    """The tokens of that budget."""
    budget_number: int | None = attrs.field(default=None, eq=False)
    """The same for all the runs of this tree that share that `Budget` object."""


@attrs.frozen(kw_only=True)
class Refused(Event):
    """This session tried to start `name`, and `gate` stood at `count` of `limit`."""

    name: str
    gate: Gate
    count: float
    limit: float
    retryable: bool
    message: str


@attrs.frozen(kw_only=True)
class StateChanged(Event):
    """A run is now in `state`, which is `running`, `waiting` or `stopping`, after `previous`.

    The change that starts a run is delivered in the run's own task, just before its function.
    """

    previous: State
    state: State
    woken_by: str | None = None
    """On leaving `waiting`: the id of the last subagent whose end it waited for and saw.

    This is None after a wait that the library cannot see into, or one that was given up.
    """
    woken_by_run: int | None = None
    """Which run of that id."""


@attrs.frozen(kw_only=True)
class PermitChanged(Event):
    """A run is now `queued` for its `Capacity` permit, has it `held`, or has let it go `free`."""

    permit: Literal["queued", "held", "free"]
    pool: str | None
    """The pool's name, as in `CapacityStatistics.pools`."""
    limit: int | None
    """The pool's limit."""
    total: int | None
    """The capacity's limit on all its pools together."""
    taken_from: str | None = None
    """If it had to queue: the id of the session whose permit it got, which may be in another tree.

    This is None if it was served because a pause ended or a limit was raised.
    """


@attrs.frozen(kw_only=True)
class Throttled(Event):
    """A task of this run has entered a `Session.throttled` block, or has left it."""

    reason: str
    active: bool
    """True on entering, and False on leaving."""


@attrs.frozen(kw_only=True)
class LeaseChanged(Event):
    """A request is now `queued` at the gate, has its lease `held`, or has let it go `free`."""

    lease: Literal["queued", "held", "free"]
    number: int
    """The same in each event of one request, and unique within its session."""
    model: str
    rate: str | None
    """The name of the rate or pool that applies, if any does. The three limits are its own."""
    concurrent: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    tokens: int = 0
    """The estimate, and once it is `free`, what it counts against the rate in the end."""
    taken_from: str | None = None
    """If it had to queue: the id of the session whose request made room for it, if one did."""
    quota: str | None = None
    """The name of the quota whose cap in dollars is nearest, if any has a cap."""
    quota_usd: float | None = None
    """That cap."""
    quota_spent: float | None = None
    """What all the users of that quota are known to have spent."""


@attrs.frozen(kw_only=True)
class Paused(Event):
    """Requests to `provider` are held back for the next `seconds`."""

    provider: str
    seconds: float
    reason: str | None
    """Why this run paused it. This is None if the run only found it paused."""


@attrs.frozen(kw_only=True)
class Requested(Event):
    """One attempt at a model request has ended, however it ended."""

    model: str
    """The model that was really called."""
    attempt: int
    """Counted from 1 for each reply that is asked of each model."""
    status: int | None
    """The HTTP status, or None if there was no response."""
    waited: float
    """Seconds at the request gate, before it was sent."""
    latency: float
    """Seconds from sending it until now."""
    input_tokens: int
    """All of the input, the cached part included."""
    cached_tokens: int
    output_tokens: int
    """All of the output, thinking included."""
    usd: float
    provider: str | None = None
    """Who served it, if that is known. A model's name alone does not say."""
    unpriced: bool = False
    """True if its cost is not known. Then `usd` is 0, and does not mean that it was free."""
    replayed: bool = False
    """Its reply came from a journal, so `usd` was charged to the budgets but not paid again."""
    journal_entry: int | None = None
    """If it was replayed: the `number` of the journal's entry."""
    error: str | None = None
    """Why it gave no usable reply, if it did not."""


@attrs.frozen(kw_only=True)
class Said(Event):
    """One part of a conversation with a model: a message, a tool call or a tool's result.

    Only an observer whose `wants_content` attribute is true is told of it. What is new in a request
    comes just before its `Requested`, and the reply just after. What a later request repeats is
    not told again.
    """

    role: Literal["system", "user", "assistant", "tool_call", "tool_result"]
    text: str


@attrs.frozen(kw_only=True)
class FellBack(Event):
    """A conversation goes on with `model`, because `previous` failed for good."""

    previous: str
    model: str
    error: str


@attrs.frozen(kw_only=True)
class Compacted(Event):
    """A conversation was made shorter, to fit its model's context window."""

    model: str
    method: Literal["shortened", "summarised"]
    """Whether tool results were cut, or old turns were replaced by a summary."""
    tokens_before: int
    """An estimate, as is `tokens_after`."""
    tokens_after: int


@attrs.frozen(kw_only=True)
class Named(Event):
    """A model knows this session as `task_id`."""

    task_id: str


@attrs.frozen(kw_only=True)
class Described(Event):
    """The model that started this run described its job in these few words."""

    description: str


@attrs.frozen(kw_only=True)
class Progress(Event):
    """A heartbeat, with the value given to it, if any."""

    partial: object = None


@attrs.frozen(kw_only=True)
class Charged(Event):
    """This session has spent this much more, or a tree that was opened inside it has.

    An observer of both trees hears of such a charge once, from the inner tree.
    """

    model: str | None
    usd: float
    tokens: int


@attrs.frozen(kw_only=True)
class SlowToStop(Event):
    """A run's own code is still going `stop_grace` seconds after it was told to stop.

    `stack` shows where each of its tasks is. A run is named at most once.
    """

    name: str
    stack: str


@attrs.frozen(kw_only=True)
class Ended(Event):
    """A run has ended, once for each `Admitted`. It is delivered in the run's own task.

    `live`, `started` and `monitors` are the tree's counts, as in `Statistics`, after this end.
    """

    state: State
    error: str | None
    """The type and text of the exception that ended it, if one did."""
    live: int
    started: int
    monitors: int
    error_lines: str | None = attrs.field(default=None, eq=False, repr=False)
    """A line for each exception in `error`, and for each of their causes: its first with text."""


@attrs.frozen(kw_only=True)
class Closed(Event):
    """The root session has ended. This is the tree's last event."""

    state: State
    error: str | None
    error_lines: str | None = attrs.field(default=None, eq=False, repr=False)
    """As in `Ended`."""
