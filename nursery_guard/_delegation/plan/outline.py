"""Cut Markdown into front matter and sections, and tell prose from code and comments.

Patterns in this package use possessive repeats (`*+`, `++`) or bounds, so that none backtracks
over the length of a line.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from nursery_guard._delegation.plan.findings import Findings
from nursery_guard._util.front_matter import front_matter_end

MARKER = re.compile(r"\[\s*+(pending|in[ _-]progress|complete|blocked)\s*+\]", re.I | re.A)
CHECKBOX = re.compile(r"(?:[-*+_>•\N{EN DASH}—\s]|\d++[.)])*+(?:\[\s*+[^\]\d]?+\s*+\](?!\()|[☐☑☒])")
_FENCE = re.compile(r"(?P<bullet>[-*+]\s++)?(?P<fence>`{3,}+(?!.*`)|~{3,}+)(?P<info>.*)")
_BULLET = re.compile(r"(?:[-*+]|\d++[.)])\s")
_HEADING = re.compile(r"##(?!#)|#\s")
_HASHED_TASK = re.compile(r"[-#*+\s]++\[[ xX]\][\s*_]*+[0-9]++\.[0-9]")
_PHASE = re.compile(r"(?P<hashes>#*+)[*_\s]*+phase\s*+\d++(?P<colon>\s*+:)?", re.I)


class PlanLine(NamedTuple):
    number: int
    text: str  # without white space around it
    indent: int
    is_hidden: bool = False  # in code or in a comment


@attrs.frozen
class Section:
    heading: PlanLine
    lines: list[PlanLine] = attrs.Factory(list)

    @property
    def title(self) -> str:
        return " ".join(self.heading.text.strip("#").split())

    @property
    def is_second_level(self) -> bool:
        return self.heading.text.startswith("##") and not self.heading.text.startswith("###")

    @property
    def prose(self) -> list[PlanLine]:
        return [line for line in self.lines if not line.is_hidden]


def outline(text: str, found: Findings) -> tuple[list[PlanLine], list[Section]]:
    """The front matter from its opening line on, and the sections. The first has no title."""
    front, body = _split_front(list(_lines(text)), found)
    sections = [Section(PlanLine(1, "", 0))]
    for line in _mark_hidden(body, found):
        if not line.is_hidden and _is_heading(line):
            sections.append(Section(line))
        else:
            sections[-1].lines.append(line)
    return front, sections


def _lines(text: str) -> Iterator[PlanLine]:
    # Not splitlines(), which also breaks at form feeds and so counts unlike an editor.
    for number, raw in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if stripped := raw.strip():
            margin = raw[: len(raw) - len(raw.lstrip())]
            yield PlanLine(number, stripped, len(margin.expandtabs(4)))


def _split_front(lines: list[PlanLine], found: Findings) -> tuple[list[PlanLine], list[PlanLine]]:
    # A rule below a heading is part of the plan, so it cannot close the front matter.
    top = list(itertools.takewhile(lambda line: not line.text.startswith("##"), lines))
    try:
        end = front_matter_end([line.text for line in top])
    except ValueError as error:
        found.fault(lines[0].number, str(error))
        return top, lines[len(top) :]
    if end is None:
        found.fault(
            lines[0].number if lines else 1,
            "no front matter; begin with status, phase and updated between two lines of ---",
        )
        return [], lines
    return lines[:end], lines[end + 1 :]


def _mark_hidden(lines: list[PlanLine], found: Findings) -> Iterator[PlanLine]:
    rest = iter(lines)
    prose = None
    in_indented_code = False
    for line in rest:
        in_indented_code = prose is not None and _is_indented_code(line, prose, in_indented_code)
        if in_indented_code:
            yield line._replace(is_hidden=True)
        elif opening := _FENCE.match(line.text):
            yield from (one._replace(is_hidden=True) for one in _block(line, opening, rest, found))
            prose = None
        elif line.text.startswith("<!--"):
            yield from _comment(line, rest, found)
            prose = None
        else:
            prose = line
            yield line


def _is_indented_code(line: PlanLine, prose: PlanLine, continued: bool) -> bool:
    """Only a paragraph introduces it. Under a heading or in a list, people indent their tasks."""
    return (
        line.indent >= prose.indent + 4
        and (continued or line.number > prose.number + 1)
        and not (prose.text.startswith("#") or _BULLET.match(prose.text))
    )


def _comment(first: PlanLine, rest: Iterator[PlanLine], found: Findings) -> Iterator[PlanLine]:
    """Take an HTML comment from `rest`. A last line that has more after the comment is prose."""
    for line in itertools.chain([first], rest):
        _, closed, after = line.text.partition("-->")
        yield line._replace(is_hidden=not after)
        if closed:
            return
    found.fault(first.number, "this comment is never closed; end it with -->")


def _block(
    first: PlanLine, opening: re.Match[str], rest: Iterator[PlanLine], found: Findings
) -> Iterator[PlanLine]:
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


def _is_heading(line: PlanLine) -> bool:
    """Headings of level 1 and 2, and lines meant as a phase's, which must not pass as prose."""
    if line.indent < 4 and _HEADING.match(line.text):
        return not _HASHED_TASK.match(line.text)
    phase = _PHASE.match(line.text)
    return bool(phase and (phase["hashes"] or phase["colon"]) and MARKER.search(line.text))
