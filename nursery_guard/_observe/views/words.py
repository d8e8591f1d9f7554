"""Times, money and runs, in words. The page's script words its own numbers alike."""

from nursery_guard import events
from nursery_guard._observe.views.chain import Blocking
from nursery_guard._observe.views.costs import BudgetUse, Cost
from nursery_guard._observe.views.rows import AT_GATE, FOR_BUDGET, FOR_EARLIER_RUN, Incident, RunRow
from nursery_guard._util.amounts import counted, dollars
from nursery_guard._util.text import safe_line


def duration(seconds: float) -> str:
    if seconds < 0.0995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 599.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m{rest:02}s" if hours else f"{minutes}m{rest:02}s"


def money(cost: Cost) -> str:
    """Empty if no dollars were charged, and none are unknown."""
    unknown = counted(cost.unpriced, "request")
    if cost.unpriced and not cost.usd:
        replayed = f", {cost.replayed:,} replayed" * bool(cost.replayed)
        return f"cost unknown for {unknown}{replayed}"
    known = dollars(cost.usd) if cost.usd else ""
    if cost.replayed:
        split = f"{dollars(cost.paid_usd)} paid, {dollars(cost.replayed_usd)} replayed"
        known = f"{dollars(cost.usd)} ({split})"
    return f"{known} and {unknown} of unknown cost" if cost.unpriced else known


def spending(cost: Cost) -> str:
    return ", ".join(filter(None, (f"{cost.tokens:,} tokens", money(cost))))


def budget(use: BudgetUse) -> str:
    """How much of it is used, and by how many."""
    spent, parts = use.spent, []
    if use.usd is not None:
        used = dollars(spent.usd) if spent.usd or not spent.unpriced else "an unknown part"
        at_least = "at least " * bool(spent.usd and spent.unpriced)
        parts.append(f"{at_least}{used} of {dollars(use.usd)}")
    if use.tokens is not None:
        parts.append(f"{spent.tokens:,} of {use.tokens:,} tokens")
    if len(use.holders) > 1:
        parts.append(f"shared by {len(use.holders):,} subagents")
    if round(use.share_used, 9) > 1:
        parts.append("overspent")
    return ", ".join(parts)


def holders(use: BudgetUse) -> str:
    id, name = next(iter(use.holders.items()))
    others = f" and {len(use.holders) - 1:,} more" * (len(use.holders) > 1)
    return f"{safe_line(name, 40)} ({safe_line(id, 60)}){others}"


def turn(request: events.Requested) -> str:
    tokens, usd = request.input_tokens + request.output_tokens, request.usd
    cost = "cost unknown" if request.unpriced else dollars(usd)
    notes = ["replayed"] * request.replayed + ["failed"] * (request.error is not None)
    return ", ".join([request.model, f"{tokens:,} tokens", cost, *notes])


def name_of(row: RunRow) -> str:
    marks = " (monitor)" * row.is_monitor + f" (run {row.run})" * (row.run > 1)
    if row.description:
        return f"{safe_line(row.description, 60)} [{safe_line(row.name, 40)}]{marks}"
    return safe_line(row.name, 40) + marks


def blocked(row: RunRow, blocking: Blocking) -> str:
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
    if isinstance(event, events.Paused):
        return f"Paused {event.provider} for {duration(event.seconds)}: {event.reason}"
    if isinstance(event, events.Compacted):
        sizes = f"from about {event.tokens_before:,} to {event.tokens_after:,} tokens"
        return f"Conversation {event.method}, {sizes}"
    status = "no response" if event.status is None else f"HTTP {event.status}"
    return f"Request to {event.model} failed ({status}, attempt {event.attempt}): {event.error}"
