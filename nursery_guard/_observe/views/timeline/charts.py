"""What every chart is made of.

A count over time is a step function, with the value that held once everything at that instant had
happened.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

Steps = list[tuple[float, float]]
"""Each time at which a count changed, with its value from then on."""


@attrs.frozen
class Chart:
    label: str
    counts: Steps
    peak: float
    gate: str | None = None
    limits: Sequence[tuple[float, float | None]] = ()
    queued: Steps = attrs.Factory(list)
    """How many were waiting for the thing that is counted."""
    in_dollars: bool = False


def running_total(changes: Iterable[tuple[float, float]]) -> Steps:
    total: float = 0
    after = {}
    for time, change in sorted(changes):
        total += change
        after[time] = total
    return as_steps(after)


def as_steps(after: Mapping[float, float]) -> Steps:
    """Keep the instants at which the count changed. What is unfinished never comes to its end."""
    steps: Steps = []
    for time, count in after.items():
        if time < math.inf and count != (steps[-1][1] if steps else 0):
            steps.append((time, count))
    return steps


def peak_of(steps: Steps) -> float:
    return max((count for _, count in steps), default=0)
