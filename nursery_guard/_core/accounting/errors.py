"""The core's errors. A refusal is worded for a model: what stopped it, and what to do next."""

from typing import Any, Literal

ConcurrencyGate = Literal["breadth", "live", "monitors"]
Gate = Literal["depth", "tree", "budget"] | ConcurrencyGate


def _rebuild(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    return kind.__new__(kind, *args)


class NurseryGuardError(Exception):
    """The base of every error of the library's own kinds. They can all be pickled."""

    @property
    def message(self) -> str:
        """The same text as `str(error)`."""
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ with the message, but most kinds take their fields.
        return _rebuild, (type(self), self.args), self.__dict__


class SpawnRefusedError(NurseryGuardError):
    """A gate said no. Nothing was created, and no count changed.

    The `message` is written for a model: it says what to do next.

    Attributes:
        gate: Which one: "depth", "tree", "breadth", "live", "monitors" or "budget".
        spawner_id: The session that was refused. A refusal that a child does not catch reaches
            its parent like any exception, so compare this with your own id.
        limit: The gate's limit.
        retryable: Whether waiting for one of the spawner's own subagents can help.
    """

    def __init__(
        self, message: str, gate: Gate, spawner_id: str, count: float, limit: float, retryable: bool
    ) -> None:
        super().__init__(message)
        self.gate = gate
        self.spawner_id = spawner_id
        self.limit = limit
        self.retryable = retryable
        self._count = count


class DepthLimitError(SpawnRefusedError):
    """The spawner is on the last level, or is a monitor.

    Attributes:
        depth: The spawner's level.
    """

    limit: int

    def __init__(self, *, spawner_id: str, depth: int, limit: int, monitor: bool = False) -> None:
        why = "a monitor is always the last level" if monitor else "no level may be added"
        message = (
            f"Depth limit reached: you are at level {depth} of {limit}, and {why}. "
            "Waiting will not help. Do this work yourself."
        )
        super().__init__(message, "depth", spawner_id, depth, limit, retryable=False)
        self.depth = depth


class TreeLimitError(SpawnRefusedError):
    """The tree has started all the subagents that it may.

    Attributes:
        started: How many it has started, those that have ended included.
    """

    limit: int

    def __init__(
        self, *, spawner_id: str, started: int, limit: int, wanted: int | None = None
    ) -> None:
        counts = f"{started} of {limit} subagents have been started, and finished ones still count."
        if wanted is None:
            advice = "Waiting will not help. Do the remaining work yourself."
        else:
            advice = f"This needs {wanted}, so none was begun. Use fewer items, or a higher limit."
        message = f"Tree limit reached: {counts} {advice}"
        super().__init__(message, "tree", spawner_id, started, limit, retryable=False)
        self.started = started


_CROWDED: dict[ConcurrencyGate, str] = {
    "breadth": "Breadth limit reached: you have {} of {} subagents running.",
    "live": "Live limit reached: {} of {} subagents are running in the whole tree.",
    "monitors": "Monitor limit reached: {} of {} monitors are running in the whole tree.",
}


class SubagentConcurrencyError(SpawnRefusedError):
    """Too many are alive right now: `gate` is "breadth", "live" or "monitors".

    Attributes:
        running: How many that gate counts.
    """

    gate: ConcurrencyGate
    limit: int

    def __init__(
        self, *, gate: ConcurrencyGate, spawner_id: str, running: int, limit: int, retryable: bool
    ) -> None:
        if gate == "monitors":
            advice = "Wait for one to end, or stop one that you no longer need, then try again."
        elif retryable:
            advice = "Wait for one of yours to finish and try again, or do this work yourself."
        else:
            advice = "None of them is yours, so waiting will not help. Do this work yourself."
        message = f"{_CROWDED[gate].format(running, limit)} {advice}"
        super().__init__(message, gate, spawner_id, running, limit, retryable)
        self.running = running


class BudgetExhaustedError(SpawnRefusedError):
    """A budget is used up, or has no room for a reservation or a request.

    Attributes:
        unit: "usd" or "tokens".
        used: What is spent, and for a reservation also what is reserved.
        budget_of: The id of the session that was given this budget, which for the tree's is the
            root's. It is None for a quota's cap, and for the budget of the refused start itself.
        quota: The name of the quota, if it is a quota's cap that refuses.
    """

    def __init__(
        self,
        *,
        spawner_id: str,
        unit: str,
        used: float,
        limit: float,
        wanted: float | None = None,
        which: str | None = None,
        budget_of: str | None = None,
        quota: str | None = None,
    ) -> None:
        if quota is not None:
            which = f"the quota {quota!r}"
        counts = f"{used:,.10g} of {limit:,.10g} {'dollars' if unit == 'usd' else unit}"
        if which is not None:
            counts += f" in {which}"
        if wanted is None:
            why = f"{counts} are spent. Waiting will not help."
        else:
            why = f"{counts} are spent or reserved, and this needs {wanted:,.10g}. Do not retry."
        message = f"Budget limit reached: {why} Finish with what you have."
        super().__init__(message, "budget", spawner_id, used, limit, retryable=False)
        self.unit = unit
        self.used = used
        self.budget_of = budget_of
        self.quota = quota


class SessionClosedError(NurseryGuardError):
    """Something was started under a session that has ended."""


class ResumeError(NurseryGuardError):
    """The handle to resume is not one of that parent's own subagents."""


class DeadlockError(NurseryGuardError):
    """This wait could never end, so it was given up, or never begun.

    A session counts as waiting for its live subagents and its stopping monitors, and a resumed run
    for the run before it. Inside a request, any wait that would give up the permit is refused too.
    """


class Stopped(NurseryGuardError):
    """A run was stopped from outside. `partial` is what it last gave to `heartbeat`."""

    def __init__(self, message: str, *, partial: object = None) -> None:
        super().__init__(message)
        self.partial = partial


class SubagentCancelledError(Stopped):
    """The result of a cancelled run was asked for.

    Attributes:
        partial: The last value that the run gave to `heartbeat`, or None.
    """


class WaiterCancelledError(SubagentCancelledError):
    """The run was cancelled because `Capacity.cancel_waiters` took it out of the queue."""


class SubagentTimeoutError(Stopped):
    """The subagent ran for too long, or went silent.

    Attributes:
        partial: The last value that the run gave to `heartbeat`, or None.
    """
