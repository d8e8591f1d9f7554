"""Front matter: flat `key: value` lines, of which three are ours."""

import datetime
import re
from collections.abc import Callable, Container
from typing import Any

from nursery_guard._delegation.plan.findings import Findings, quoted
from nursery_guard._delegation.plan.outline import PlanLine

_STATUSES = ("not-started", "in-progress", "complete", "blocked")
_QUOTES = "\"'“”\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"


def read_front(front: list[PlanLine], phases: Container[int], found: Findings) -> dict[str, Any]:
    """The values of `status`, `phase` and `updated`. Each one left out has a fault."""
    if not front:
        return {}
    readers: dict[str, tuple[Callable[[str], object], str]] = {
        "status": (_status, f"one of {', '.join(_STATUSES)}"),
        "phase": (lambda text: _phase(text, phases), "the number of a phase in this plan"),
        "updated": (_date, "a real date, written YYYY-MM-DD"),
    }
    opening, *lines = front
    values: dict[str, Any] = {}
    seen: dict[str, int] = {}
    for line in lines:
        key, _, text = line.text.partition(":")
        key = _bare(key).lower()
        if key not in readers or line.indent > lines[0].indent + 1:  # another tool's, or nested
            continue
        if seen.setdefault(key, line.number) != line.number:
            found.fault(line.number, f"{key} is already set on line {seen[key]}; keep one")
            continue
        read, wanted = readers[key]
        text = _bare(re.split(r"\s#", text, maxsplit=1)[0])
        try:
            values[key] = read(text)
        except ValueError:
            found.fault(line.number, f"{key} must be {wanted}, not {quoted(text)}")
    for key, (_, wanted) in readers.items():
        if key not in seen:
            found.fault(opening.number, f'the front matter lacks "{key}:" with {wanted}')
    return values


def _bare(text: str) -> str:
    return text.strip().strip(_QUOTES).strip()


def _status(text: str) -> str:
    status = re.sub("[ _]", "-", text.lower())
    if status not in _STATUSES:
        raise ValueError
    return status


def _phase(text: str, phases: Container[int]) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) not in phases:
        raise ValueError
    return int(text)


def _date(text: str) -> datetime.date:
    if not re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", text):  # ISO has other forms too
        raise ValueError
    return datetime.date.fromisoformat(text)
