"""From text to a `Plan`, or to all that is wrong with it, and the plan that a store keeps."""

import re
from collections import defaultdict
from collections.abc import Container

from nursery_guard._delegation.plan.citations import check_known
from nursery_guard._delegation.plan.decisions import is_header, read_decisions
from nursery_guard._delegation.plan.findings import Findings, PlanError, in_order
from nursery_guard._delegation.plan.header import read_front
from nursery_guard._delegation.plan.model import Plan
from nursery_guard._delegation.plan.outline import Section, outline
from nursery_guard._delegation.plan.phases import is_phase, read_phases
from nursery_guard._delegation.plan.tasks import check_hidden, is_numbered_task
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected
from nursery_guard.store import Store

MAX_LENGTH = 1_000_000
_SHORTEST_GOAL = 10
_TITLES = {"goal": "goal", "context & decisions": "decisions", "context and decisions": "decisions"}


def parse_plan(text: str, store: Container[str] | None = None) -> Plan:
    """Read a plan from its Markdown.

    Any line ends, tabs, `[X]`, `*` and `+` bullets, bold, `->` and `<-`, and markers in lower
    case are all read. Code blocks, HTML comments and other sections, such as `## Notes`, stay in
    `Plan.text` and hold no tasks. A task is one line.

    A slip that could lose part of the plan is a fault:

    - a checkbox in a phase that is not a valid task;
    - a heading that is nearly a phase's, such as `### Phase 2: Build [PENDING]`;
    - a malformed citation, or a misplaced or misspelt marker;
    - a code block or a comment that is not closed;
    - a task under the goal or the decisions.

    A slip that may have been meant is a warning:

    - two phases in progress;
    - a numbered task in another section, in code or in a comment, except under `## Notes`;
    - a bullet with an id but no checkbox, or a citation on a line that is no task;
    - a table of decisions under another heading;
    - a task that ends in something like a marker, such as `(CURRENT)`.

    Args:
        text: The plan, of at most 1,000,000 characters.
        store: A `Store`, or any container of delegation ids. If it is given, every citation
            must name one of them.

    Returns:
        The plan, with its warnings.

    Raises:
        PlanError: It lists every fault with its line.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    if store is not None and (isinstance(store, str) or not isinstance(store, Container)):
        raise TypeError(f"store must be a container of delegation ids, not {store!r}")
    if len(text) > MAX_LENGTH:
        raise PlanError([f"line 1: the plan is longer than the limit of {MAX_LENGTH:,} characters"])

    found = Findings()
    front, sections = outline(text, found)
    kinds: defaultdict[str, list[Section]] = defaultdict(list)
    for section in sections:
        kind = _kind(section)
        kinds[kind].append(section)
        if kind != "phase":
            _check_strays(section, kind, found)
    last_line = (sections[-1].lines or [sections[-1].heading])[-1].number

    goal = _read_goal(kinds["goal"], last_line, found)
    decisions = [row for section in kinds["decisions"] for row in read_decisions(section, found)]
    phases = read_phases(kinds["phase"], sections, found)
    if not kinds["phase"]:
        found.fault(last_line, 'the plan has no phase; add "## Phase 1: Name [PENDING]" and a task')
    outside_notes = (line for each in sections if _kind(each) != "notes" for line in each.lines)
    check_hidden(outside_notes, phases, found)
    values = read_front(front, {phase.number for phase in phases}, found)
    if store is not None:
        prose = (line for section in sections for line in (section.heading, *section.prose))
        check_known(prose, store, found)

    if found.faults:
        raise PlanError(in_order(found.faults))
    return Plan(
        text=text,
        **values,
        goal=goal,
        phases=tuple(phases),
        decisions=tuple(decisions),
        warnings=in_order(found.warnings),
    )


@protected
async def save_plan(store: Store, text: str) -> Plan:
    """Check a plan and its citations, and then replace the session's plan with it.

    A cancel waits for the write, so the store has either the old plan or the new one, whole.

    Args:
        store: The session's store. Each citation must name a delegation in it.
        text: The plan, in Markdown.

    Returns:
        The plan that was saved.

    Raises:
        PlanError: The plan is not valid. The old plan stays.
        OSError: The disk refused the write.
    """
    check_type("store", store, Store)

    def save() -> Plan:
        plan = parse_plan(text, store)
        store.write_plan(text)
        return plan

    return await run_blocking(save)


@protected
async def read_plan(store: Store) -> Plan | None:
    """Read the session's plan. Its citations are not checked again.

    Args:
        store: The session's store.

    Returns:
        The plan, or None if none was saved.

    Raises:
        PlanError: The file was edited into a plan that is not valid.
        DamagedFileError: The file is not text.
        OSError: The machine failed, as when it is out of file descriptors.
    """
    check_type("store", store, Store)

    def read() -> Plan | None:
        text = store.read_plan()
        return None if text is None else parse_plan(text)

    return await run_blocking(read)


def _kind(section: Section) -> str:
    title = section.title.strip("*_: ").lower()
    if section.is_second_level and title in _TITLES:
        return _TITLES[title]
    if is_phase(section):
        return "phase"
    return "notes" if title == "notes" else "other"


def _read_goal(sections: list[Section], last_line: int, found: Findings) -> str:
    if not sections:
        found.fault(last_line, 'the plan has no goal; add "## Goal" and a sentence under it')
        return ""
    first, *others = sections
    for other in others:
        found.fault(other.heading.number, f"line {first.heading.number} has the goal; keep one")
    goal = "\n".join(line.text for line in first.lines if not re.fullmatch("-{3,}+", line.text))
    if len(goal) < _SHORTEST_GOAL:
        found.fault(first.heading.number, f"the goal needs at least {_SHORTEST_GOAL} characters")
    return goal


def _check_strays(section: Section, kind: str, found: Findings) -> None:
    """Tasks and decisions outside their sections are the trace of a lost or mistyped heading."""
    expected = kind == "notes"
    for line in section.prose:
        if re.match(r"[#*_\s]*+phase\s*+\d++\s*+:", line.text, re.I):
            expected = False
        elif is_numbered_task(line) and not expected:
            report = found.fault if kind in ("goal", "decisions") else found.warn
            report(
                line.number, 'this task is in no phase; put it under "## Phase N: Name [STATUS]"'
            )
        elif kind != "decisions" and is_header(line):
            found.warn(line.number, 'this table is read only under "## Context & Decisions"')
