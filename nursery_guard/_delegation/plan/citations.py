"""Citations: `ref:` and the id of a delegation or of a stored task."""

import functools
import re
from collections.abc import Container, Iterable

from nursery_guard._delegation.plan.findings import Findings, quoted
from nursery_guard._delegation.plan.outline import PlanLine
from nursery_guard.store import InvalidNameError

ID = r"(?:task-)?[a-z]++-[a-z]++-[a-z]++"
CITATION = re.compile(rf"\bref:({ID})(?![\w/-]|\.\w)")
_ATTEMPT = re.compile(r"\bref\s*+:\s*+[^\s`,;)|]*+", re.I)


def check_spelling(text: str, line: int, found: Findings, *, prose: bool = False) -> None:
    """Fault each `ref:` that is no citation. In prose, `ref: main` is only words."""
    for attempt in _ATTEMPT.finditer(text):
        if not CITATION.match(text, attempt.start()) and (not prose or "-" in attempt[0]):
            found.fault(
                line,
                f"{quoted(attempt[0])} is not a citation; write `ref:word-word-word`, "
                "with a delegation's id in lower case",
            )


def check_known(lines: Iterable[PlanLine], store: Container[str], found: Findings) -> None:
    @functools.cache  # each look-up may go to the disk
    def known(name: str) -> bool:
        try:
            return name in store
        except InvalidNameError:  # too long for a file's name
            return False

    for line in lines:
        for name in dict.fromkeys(CITATION.findall(line.text)):
            if not known(name):
                found.fault(
                    line.number,
                    f"{quoted(f'ref:{name}')} names no delegation; "
                    "cite one that is listed, or remove the citation",
                )
