"""Faults and warnings, gathered so that one answer can list them all."""

from collections.abc import Iterable, Sequence

import attrs

from nursery_guard import NurseryGuardError
from nursery_guard._util.text import one_line

_SHOWN = 50


class PlanError(NurseryGuardError):
    """A plan is not valid. The message shows the first 50 faults, and counts the rest.

    Attributes:
        faults: Every fault, as `line N: cause`.
    """

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = tuple(faults)
        super().__init__("\n".join(capped(self.faults)))


@attrs.frozen
class Findings:
    faults: list[tuple[int, str]] = attrs.Factory(list)
    warnings: list[tuple[int, str]] = attrs.Factory(list)

    def fault(self, line: int, cause: str) -> None:
        self.faults.append((line, cause))

    def warn(self, line: int, cause: str) -> None:
        self.warnings.append((line, cause))


def in_order(found: Iterable[tuple[int, str]]) -> tuple[str, ...]:
    return tuple(f"line {line}: {cause}" for line, cause in sorted(found, key=lambda one: one[0]))


def capped(messages: Sequence[str]) -> list[str]:
    more = len(messages) - _SHOWN
    return [*messages[:_SHOWN], *([f"and {more:,} more"] if more > 0 else [])]


def quoted(text: str) -> str:
    return f'"{one_line(text, 60)}"'
