"""The status line's one format, for a session and for a trace alike."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nursery_guard import Limits


def shown_limit(limit: int | None) -> str:
    return "∞" if limit is None else str(limit)


def status_words(limits: "Limits", running: int, live: int, monitors: int) -> str:
    agents, most = (live, limits.live) if limits.live else (running, limits.breadth)
    if not agents and not monitors:
        return ""
    return (
        f"agents {agents}/{shown_limit(most)} · monitors {monitors}/{shown_limit(limits.monitors)}"
    )
