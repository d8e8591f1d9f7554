"""What a valid plan holds."""

import datetime

import attrs


@attrs.frozen
class Task:
    """One checkbox. `content` is its text without the id, the markers and bold around it."""

    id: str
    checked: bool
    content: str
    is_current: bool
    citation: str | None


@attrs.frozen
class Phase:
    """`status` is PENDING, IN PROGRESS, COMPLETE or BLOCKED."""

    number: int
    name: str
    status: str
    tasks: tuple[Task, ...]


@attrs.frozen
class Decision:
    """One row of the table. `citation` is the first one in `source`, if it has any."""

    decision: str
    rationale: str
    source: str
    citation: str | None


@attrs.frozen
class Plan:
    """A valid plan. `text` is exactly what was parsed, notes and code blocks included."""

    text: str = attrs.field(repr=False)
    status: str
    phase: int
    updated: datetime.date
    goal: str
    phases: tuple[Phase, ...]
    decisions: tuple[Decision, ...]
    warnings: tuple[str, ...]

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Every task, in order."""
        return tuple(task for phase in self.phases for task in phase.tasks)

    @property
    def current(self) -> Task | None:
        """The task that is marked as current, if one is."""
        return next((task for task in self.tasks if task.is_current), None)
