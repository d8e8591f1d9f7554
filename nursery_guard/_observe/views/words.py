"""Times, money and runs, in words. The page's script words its own numbers alike."""

import math

from nursery_guard import Usage, events
from nursery_guard._observe.views.chain import Blocking
from nursery_guard._observe.views.rows import AT_GATE, FOR_BUDGET, FOR_EARLIER_RUN, Incident, Row
from nursery_guard._observe.views.safe_text import safe_line


def duration(seconds: float) -> str:
    if seconds < 0.0995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 599.95:
        return f"{seconds:.1f}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m"


def dollars(usd: float) -> str:
    """With four decimals, or as many as it takes to show two figures."""
    decimals = max(4, 1 - math.floor(math.log10(usd))) if usd > 0 else 4
    return f"${usd:,.{decimals}f}"


def spending(usage: Usage) -> str:
    return f"{usage.tokens:,} tokens" + (f", {dollars(usage.usd)}" if usage.usd else "")


def name_of(row: Row) -> str:
    marks = " (monitor)" * row.is_monitor + f" (run {row.run})" * (row.run > 1)
    return safe_line(row.name, 40) + marks


def blocked(row: Row, blocking: Blocking) -> str:
    """Why `row`, which was in the way, is on the chain."""
    waiter = name_of(blocking.waiter)
    if waiter == name_of(row):
        waiter = safe_line(blocking.waiter.task_id or blocking.waiter.id, 60)
    if blocking.phase.reason == FOR_EARLIER_RUN:
        return f"{waiter} queued behind it"
    if blocking.phase.reason == AT_GATE:
        return f"{waiter} waited for its request to end"
    if blocking.phase.reason == FOR_BUDGET:
        return f"held the room in the budget that {waiter} waited for"
    return f"held the permit that {waiter} queued for"


def incident(event: Incident) -> str:
    if isinstance(event, events.FellBack):
        return f"Fell back from {event.previous} to {event.model}: {event.error}"
    if isinstance(event, events.Compacted):
        sizes = f"from about {event.tokens_before:,} to {event.tokens_after:,} tokens"
        return f"Conversation {event.method}, {sizes}"
    status = "no response" if event.status is None else f"HTTP {event.status}"
    return f"Request to {event.model} failed ({status}, attempt {event.attempt}): {event.error}"
