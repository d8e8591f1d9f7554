"""What a valid plan holds."""

import datetime

import attrs


@attrs.frozen
class Task:
    """One checkbox of a phase."""

    id: str
    """Its number, such as `2.1`."""
    checked: bool
    """Whether it is done."""
    content: str
    """Its text, without the id, the markers and any bold around it."""
    is_current: bool
    """Whether it is marked `← CURRENT`."""
    citation: str | None
    """The delegation that it cites, as `ref:calm-teal-heron`, if any."""


@attrs.frozen
class Phase:
    """One `## Phase N: Name [STATUS]` section."""

    number: int
    """Its number, with which its tasks' ids begin."""
    name: str
    """Its name."""
    status: str
    """`PENDING`, `IN PROGRESS`, `COMPLETE` or `BLOCKED`."""
    tasks: tuple[Task, ...]
    """Its tasks, in order. There is at least one."""


@attrs.frozen
class Decision:
    """One row of the table under `## Context & Decisions`."""

    decision: str
    """What was decided."""
    rationale: str
    """Why it was decided."""
    source: str
    """A citation, or other text such as `user`."""
    citation: str | None
    """The first citation in `source`, if it has any."""


@attrs.frozen
class Plan:
    """A valid plan."""

    text: str = attrs.field(repr=False)
    """Exactly what was parsed, notes and code blocks included."""
    status: str
    """`not-started`, `in-progress`, `complete` or `blocked`."""
    phase: int
    """The number of the phase that the work is in."""
    updated: datetime.date
    """The date in the front matter."""
    goal: str
    """The text under `## Goal`."""
    phases: tuple[Phase, ...]
    """Its phases, in order."""
    decisions: tuple[Decision, ...]
    """Its decisions, in order."""
    warnings: tuple[str, ...]
    """Slips that leave it valid, each as `line N: cause`."""

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Every task, in order."""
        return tuple(task for phase in self.phases for task in phase.tasks)

    @property
    def current(self) -> Task | None:
        """The task that is marked as current, if one is."""
        return next((task for task in self.tasks if task.is_current), None)
