"""The table of decisions."""

import re

from nursery_guard._delegation.plan.citations import CITATION, check_spelling
from nursery_guard._delegation.plan.findings import Findings
from nursery_guard._delegation.plan.model import Decision
from nursery_guard._delegation.plan.outline import PlanLine, Section

_COLUMNS = ("decision", "rationale", "source")
_HEADER = "| Decision | Rationale | Source |"


def read_decisions(section: Section, found: Findings) -> list[Decision]:
    decisions = []
    columns: list[str] = []
    last_row = -1
    for line in section.prose:
        follows_row = line.number == last_row + 1 and "|" in line.text
        if is_header(line):
            columns = _names(line)
        elif not (line.text.startswith("|") or follows_row):
            continue
        elif not columns:
            found.fault(line.number, f"the table must begin with the header {_HEADER}")
            columns = list(_COLUMNS)
        elif line.text.strip("|-: \t"):  # or else it is the rule under the header
            decision = _read_row(line, columns, found)
            if decision is not None:
                decisions.append(decision)
        last_row = line.number
    if not columns and any(re.match(r"(?:[-*+]|\d++\.)\s", line.text) for line in section.prose):
        found.fault(section.heading.number, f"put the decisions in a table headed {_HEADER}")
    return decisions


def is_header(line: PlanLine) -> bool:
    return "|" in line.text and set(_COLUMNS) <= set(_names(line))


def _names(line: PlanLine) -> list[str]:
    return [cell.strip("*_").lower() for cell in _cells(line)]


def _cells(line: PlanLine) -> list[str]:
    cells = re.split(r"(?<!\\)\|", line.text.removeprefix("|"))
    return [cell.strip().replace(r"\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


def _read_row(line: PlanLine, columns: list[str], found: Findings) -> Decision | None:
    cells = _cells(line)
    if len(cells) > len(columns):
        found.fault(line.number, r"this row has more cells than the header; write | in text as \|")
        return None
    row = dict(zip(columns, cells, strict=False))
    decision, rationale, source = (row.get(name, "") for name in _COLUMNS)
    if not decision:
        found.fault(line.number, "this row names no decision; fill it in or remove the row")
    if not re.search(r"\w", source):
        found.fault(
            line.number,
            'this row has no source; give a citation, or other text such as "user"',
        )
    check_spelling(source, line.number, found)
    citation = CITATION.search(source)
    return Decision(decision, rationale, source, citation[0] if citation else None)
