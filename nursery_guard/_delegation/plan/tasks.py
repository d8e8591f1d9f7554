"""The lines of a phase."""

import difflib
import re
from collections.abc import Iterable

import attrs

from nursery_guard._delegation.plan.citations import ID, check_spelling
from nursery_guard._delegation.plan.findings import Findings, quoted
from nursery_guard._delegation.plan.model import Phase, Task
from nursery_guard._delegation.plan.outline import CHECKBOX, PlanLine

_LEFT, _RIGHT = r"(?:←|<--?)\s*+", r"(?:→|->)\s*+"
_TASK = re.compile(
    r"[-*+]\s*+\[(?P<box>[\sxX])\]\s*+(?P<bold>\*\*|__)?"
    r"(?P<id>(?P<phase>[0-9]{1,9})\.[0-9]{1,9})[.:]?(?=\s|\*\*|__|$)(?P<rest>.*)"
)
# An id after a broken box (`[done]`, `[x`, `( )`), or after none.
_NEAR_TASK = re.compile(
    r"[-*+\s]*+(?P<box>\[[^\]]{0,12}\]|.{0,3}[\[\]].{0,3}?|\([ xX]?\))?[\s*_]*+"
    r"(?<![0-9])(?P<phase>[0-9]{1,9})\.[0-9]++[\s*_:]"
)
_BURIED = re.compile(r"\[[ xX]\][\s*_]*+[0-9]++\.[0-9]")
_CURRENT = re.compile(rf"(?:\*\*|__|`)?{_LEFT}[*_`]*+current[*_`.]*+(?=$|\s*+{_RIGHT}`?ref:)", re.I)
_CITED = re.compile(rf"{_RIGHT}[*`]*+(ref:{ID})[*`]*+(?:__)?\.?$")
_CITES = re.compile(rf"{_RIGHT}[*`]*+ref(?:\s*+:|[\s-]{ID})", re.I)
_POINTED_AT = re.compile(rf"{_LEFT}[*_`]*+(\w{{5,9}}+)(\W*+$)?")
_ALMOST_MARKED = re.compile(
    rf"(?:\bCURRENT|[(\[]current[)\]]|←.{{0,10}}|\bref:{ID}|{_RIGHT}.{{0,6}}{ID})\W*+$"
)
_MARKERS = "a task ends with at most one → `ref:word-word-word` and then ← CURRENT"


def is_numbered_task(line: PlanLine) -> bool:
    return bool(_TASK.match(line.text))


def check_hidden(lines: Iterable[PlanLine], phases: list[Phase], found: Findings) -> None:
    """Two blocks left open read as one that is closed, and only the tasks in it give that away."""
    ids = {task.id for phase in phases for task in phase.tasks}
    next_phase = max((phase.number for phase in phases), default=0) + 1
    for line in lines:
        match = line.is_hidden and _TASK.match(line.text.removeprefix("<!--").lstrip())
        if match and match["id"] not in ids and int(match["phase"]) <= next_phase:
            found.warn(line.number, f"task {match['id']} is not read: it is in code or a comment")


@attrs.define
class TaskReader:
    """Reads phase after phase, and remembers what must be unique among them."""

    _found: Findings
    _lines: dict[str, int] = attrs.Factory(dict)
    _current: str | None = None

    def read(self, line: PlanLine, phase: int | None) -> Task | None:
        """The task on this line, if it has one. `phase` is None under a broken heading."""
        match = _TASK.match(line.text)
        if not match:
            self._check_other(line, phase)
            return None
        task = _task(match)
        self._check_content(task, line.number)
        self._check_unique(task, line.number)
        if phase is not None and int(match["phase"]) != phase:
            self._found.fault(
                line.number,
                f"task {task.id} is in phase {phase}, so its id must begin with {phase}; "
                "renumber it, or put it under its own phase's heading",
            )
        return task

    def _check_other(self, line: PlanLine, phase: int | None) -> None:
        near = _NEAR_TASK.match(line.text)
        if near and int(near["phase"]) != phase:  # a number such as a version, and no id
            near = None
        example = f'"- [ ] {1 if phase is None else phase}.1 text"'
        if CHECKBOX.match(line.text) or (near and near["box"]) or _buries_task(line.text):
            self._found.fault(
                line.number,
                f"{quoted(line.text)} is not a task; write {example}, with [x] if it is done",
            )
        elif _CURRENT.search(line.text) or _CITES.match(line.text):
            self._found.fault(line.number, "this marker is not on a task; move it to a task's line")
        elif near:
            self._found.warn(line.number, f"not read as a task, which would be written {example}")
        elif _CITED.search(line.text):
            self._found.warn(line.number, "this citation belongs to no task; a task is one line")

    def _check_content(self, task: Task, line: int) -> None:
        if not task.content:
            self._found.fault(line, f"task {task.id} has no text; say what is to be done")
        if _buries_task(task.content):
            self._found.fault(line, "this line has a second task; give each a line of its own")
            return
        before = len(self._found.faults)
        check_spelling(task.content, line, self._found, prose=not _CITES.search(task.content))
        if len(self._found.faults) > before:
            return
        if _CITES.search(task.content) or _has_broken_current(task.content):
            self._found.fault(
                line, f"task {task.id} has a misplaced or misspelt marker; {_MARKERS}"
            )
        elif _ALMOST_MARKED.search(task.content[-100:]):
            self._found.warn(line, f"the end of task {task.id} is read as plain text; {_MARKERS}")

    def _check_unique(self, task: Task, line: int) -> None:
        first = self._lines.setdefault(task.id, line)
        if first != line:
            self._found.fault(
                line, f"the id {task.id} is already used on line {first}; renumber it"
            )
        if task.is_current and self._current:
            self._found.fault(line, f"{self._current} is already current; keep one ← CURRENT")
        elif task.is_current:
            self._current = f"task {task.id} on line {line}"


def _task(match: re.Match[str]) -> Task:
    text, is_current = _CURRENT.subn("", match["rest"], count=1)
    text = text.strip()
    cited = _CITED.search(text)
    if cited:
        text = text[: cited.start()]
    if match["bold"]:  # it closes after the id, after some of the text, or after the markers
        text = text.replace(match["bold"], "", 1).removeprefix(":")
    text = text.strip()
    if text.startswith("**") and text.endswith("**") and text.count("**") == 2:
        text = text[2:-2].strip()
    citation = cited[1] if cited else None
    return Task(match["id"], match["box"] in "xX", text, bool(is_current), citation)


def _buries_task(text: str) -> bool:
    """Whether a box and an id come later in the line, other than as inline code."""
    return bool(_BURIED.search(re.sub(r"`[^`]*+`", "", text)))


def _has_broken_current(content: str) -> bool:
    """In `x <- current value` the arrow is only text, but not in `x <- CURRENT now`."""
    return any(
        word == "CURRENT" or (end is not None and _resembles_current(word))
        for word, end in (match.groups() for match in _POINTED_AT.finditer(content))
    )


def _resembles_current(word: str) -> bool:
    return bool(difflib.get_close_matches(word.lower(), ["current"], cutoff=0.8))
