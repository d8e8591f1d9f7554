"""The status line's one format, for a session and for a trace alike."""

from typing import Protocol


class ShownLimits(Protocol):
    """The limits that the status line shows."""

    @property
    def breadth(self) -> int | None: ...

    @property
    def live(self) -> int | None: ...

    @property
    def monitors(self) -> int | None: ...


def shown_limit(limit: int | None) -> str:
    return "∞" if limit is None else str(limit)


def status_words(limits: ShownLimits, running: int, live: int, monitors: int) -> str:
    agents, most = (live, limits.live) if limits.live else (running, limits.breadth)
    if not agents and not monitors:
        return ""
    return (
        f"agents {agents}/{shown_limit(most)} · monitors {monitors}/{shown_limit(limits.monitors)}"
    )
