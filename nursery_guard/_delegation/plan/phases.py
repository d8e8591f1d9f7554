"""Phase headings, including those that were meant to be one."""

import itertools
import re

from nursery_guard._delegation.plan.findings import Findings, quoted
from nursery_guard._delegation.plan.model import Phase
from nursery_guard._delegation.plan.outline import CHECKBOX, MARKER, Section
from nursery_guard._delegation.plan.tasks import TaskReader, is_numbered_task

_TITLE = re.compile(r"phase ?([0-9]{1,9}) ?:(.*)(\[[^\[\]]{1,20}\])", re.I)
_NUMBERED = re.compile(r"[\W_]*+(?:[^\W\d]++\W*+)?([0-9]{1,9})")
_SUBHEADING = re.compile(r"#{3,}+\s")
_TASK_TITLE = re.compile(r"[\W_]*+(?:(?:task|step)\W*+[0-9]|[0-9]++\.[0-9])", re.I)
_FORM = '"## Phase N: Name [STATUS]", where STATUS is PENDING, IN PROGRESS, COMPLETE or BLOCKED'


def is_phase(section: Section) -> bool:
    """Whether it was meant as one. `## Phase 2 notes` was not, unless it holds checkboxes."""
    title = section.title
    named, marked = re.match(r"[\W_]*+phase(?![a-z])", title, re.I), MARKER.search(title)
    numbered = _NUMBERED.match(title)
    if (marked and (named or numbered)) or (named and numbered and ":" in title):
        return True
    if named or marked:
        return any(CHECKBOX.match(line.text) for line in section.prose)
    return bool(numbered) and any(map(is_numbered_task, section.prose))


def read_phases(sections: list[Section], outline: list[Section], found: Findings) -> list[Phase]:
    """Read these sections of the outline as phases.

    Broken phases are given too, where they have a number, so that one slip is one fault.
    """
    following = {each.heading.number: after for each, after in itertools.pairwise(outline)}
    phases = []
    reader = TaskReader(found)
    lines: dict[int, int] = {}
    in_progress = None
    for section in sections:
        at = section.heading.number
        number, name, status = _read_heading(section, found)
        before = len(found.faults)
        tasks = tuple(filter(None, (reader.read(line, number) for line in section.prose)))
        if number is None:
            continue
        if not tasks and len(found.faults) == before:
            found.fault(at, _no_task(section, following.get(at), number))
        if lines.setdefault(number, at) != at:
            found.fault(at, f"phase {number} already begins on line {lines[number]}; renumber it")
        if status == "IN PROGRESS" and in_progress is not None:
            found.warn(at, f"phases {in_progress} and {number} are both in progress")
        elif status == "IN PROGRESS":
            in_progress = number
        phases.append(Phase(number, name, status, tasks))
    return phases


def _no_task(section: Section, following: Section | None, number: int) -> str:
    example = f'"- [ ] {number}.1 text"'
    headings = [line for line in section.prose if _SUBHEADING.match(line.text)]
    if following is not None and _TASK_TITLE.match(following.title):
        headings.append(following.heading)
    if not headings:
        return f"phase {number} has no task; add one, as {example}"
    return (
        f"phase {number} has no task, because a heading such as {quoted(headings[0].text)} "
        f"on line {headings[0].number} is not one; write each task as {example}"
    )


def _read_heading(section: Section, found: Findings) -> tuple[int | None, str, str]:
    title = _TITLE.fullmatch(section.title)
    if section.is_second_level and title:
        name, marker = title[2].strip(), MARKER.match(title[3])
        if name and marker:
            return int(title[1]), name, re.sub("[_-]", " ", marker[1].upper())
    heading = section.heading
    found.fault(heading.number, f"{quoted(heading.text)} is not a phase heading; write {_FORM}")
    numbered = _NUMBERED.match(section.title)
    return int(numbered[1]) if numbered else None, "", ""
