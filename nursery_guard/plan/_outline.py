"""Cut Markdown into front matter and sections, and tell code from prose.

Patterns in this package use possessive repeats (`*+`, `++`) or bounds, so that none backtracks
over the length of a line.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from nursery_guard.plan._findings import Findings

MARKER = re.compile(r"\[\s*+(pending|in[ _-]progress|complete|blocked)\s*+\]", re.I | re.A)
CHECKBOX = re.compile(r"(?:[-*+_>•\N{EN DASH}—\s]|\d++[.)])*+(?:\[\s*+[^\]\d]?+\s*+\](?!\()|[☐☑☒])")
_FENCE = re.compile(r"(?P<bullet>[-*+]\s++)?(?P<fence>`{3,}+(?!.*`)|~{3,}+)(?P<info>.*)")
_HEADING = re.compile(r"##(?!#)|#\s")
_PHASE = re.compile(r"(?P<hashes>#*+)[*_\s]*+phase\s*+\d++(?P<colon>\s*+:)?", re.I)


class Line(NamedTuple):
    number: int
    text: str  # without white space around it
    indent: int
    is_code: bool = False


@attrs.frozen
class Section:
    heading: Line
    lines: list[Line] = attrs.Factory(list)

    @property
    def title(self) -> str:
        return " ".join(self.heading.text.strip("#").split())

    @property
    def is_second_level(self) -> bool:
        return self.heading.text.startswith("##") and not self.heading.text.startswith("###")

    @property
    def prose(self) -> list[Line]:
        return [line for line in self.lines if not line.is_code]


def outline(text: str, found: Findings) -> tuple[list[Line], list[Section]]:
    """The front matter from its opening line on, and the sections. The first has no title."""
    front, body = _split_front(list(_lines(text)), found)
    sections = [Section(Line(1, "", 0))]
    for line in _mark_code(body, found):
        if not line.is_code and _is_heading(line):
            sections.append(Section(line))
        else:
            sections[-1].lines.append(line)
    return front, sections


def _lines(text: str) -> Iterator[Line]:
    # Not splitlines(), which also breaks at form feeds and so counts unlike an editor.
    for number, raw in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if stripped := raw.strip():
            margin = raw[: len(raw) - len(raw.lstrip())]
            yield Line(number, stripped, len(margin.expandtabs(4)))


def _split_front(lines: list[Line], found: Findings) -> tuple[list[Line], list[Line]]:
    if not lines or lines[0].text != "---":
        found.fault(
            lines[0].number if lines else 1,
            "no front matter; begin with status, phase and updated between two lines of ---",
        )
        return [], lines
    end = 1
    while end < len(lines) and not lines[end].text.startswith("##"):
        if lines[end].text == "---":
            return lines[:end], lines[end + 1 :]
        end += 1
    found.fault(lines[0].number, "the front matter is not closed; end it with a line of ---")
    return lines[:end], lines[end:]


def _mark_code(lines: list[Line], found: Findings) -> Iterator[Line]:
    rest = iter(lines)
    for line in rest:
        if opening := _FENCE.match(line.text):
            yield from (code._replace(is_code=True) for code in _block(line, opening, rest, found))
        else:
            yield line


def _block(
    first: Line, opening: re.Match[str], rest: Iterator[Line], found: Findings
) -> Iterator[Line]:
    """Take a fenced block from `rest`, up to its closing fence."""
    yield first
    fence, deepest = opening["fence"], first.indent + opening.start("fence") + 3
    hides_plan = False
    for line in rest:
        yield line
        hides_plan = hides_plan or bool(CHECKBOX.match(line.text) or line.text.startswith("## "))
        if line.indent > deepest or not line.text.startswith(fence):
            continue
        if not line.text.strip(fence[0]):
            return
        if hides_plan:  # Markdown would let the next block's closing fence end this one
            found.fault(
                first.number,
                f"this code block is still open where line {line.number} starts another; "
                "close it, or give it a longer fence",
            )
            hides_plan = False
    found.fault(first.number, "this code block is never closed; end it with a matching fence")


def _is_heading(line: Line) -> bool:
    """Headings of level 1 and 2, and lines meant as a phase's, which must not pass as prose."""
    if line.indent < 4 and _HEADING.match(line.text):
        return True
    phase = _PHASE.match(line.text)
    return bool(phase and (phase["hashes"] or phase["colon"]) and MARKER.search(line.text))
