"""What a model needs to be told again once its context has been compacted."""

from collections.abc import Sequence
from typing import Any

from nursery_guard import NurseryGuardError, Subagent
from nursery_guard._util.text import escape, one_line
from nursery_guard.plan import read_plan
from nursery_guard.store import Delegation, Listing, Status, Store

MOST_LINES = 20


async def recap(listing: Listing, others: Sequence[Subagent[Any]], store: Store) -> str:
    running = [f"{d.id} ({d.agent}): {d.title}" for d in listing.delegations if not d.status.ended]
    running += [f"{child.name}, which is {child.state}" for child in others]
    unread = [
        f"{d.id} ({status_in_words(d)}): {d.title}. {d.description}"
        for d in listing.delegations
        if d.status.ended and d.unread
    ]
    lines = [
        *_section("Running", running),
        *_section("Unread; get each with delegation_read", unread),
        *_section("Unreadable", listing.damaged),
        *_section("The plan; get all of it with plan_read", await _plan_lines(store)),
    ]
    return "\n".join(lines) or "Nothing is running or unread, and there is no plan."


def status_in_words(record: Delegation) -> str:
    return "cut short" if record.status is Status.COMPLETE and record.partial else record.status


async def _plan_lines(store: Store) -> list[str]:
    try:
        plan = await read_plan(store)
    except (OSError, NurseryGuardError) as error:
        return [f"It could not be read: {error}"]
    if plan is None:
        return []
    done = sum(task.checked for task in plan.tasks)
    current = f"{plan.current.id} {plan.current.content}" if plan.current else "none is marked"
    return [
        f"Goal: {plan.goal}",
        f"Status: {plan.status}, phase {plan.phase}, {done} of {len(plan.tasks)} tasks done",
        f"Current task: {current}",
    ]


def _section(heading: str, items: Sequence[str]) -> list[str]:
    lines = [f"- {escape(one_line(item, 250))}" for item in items[-MOST_LINES:]]
    if len(items) > MOST_LINES:
        lines.append(f"- and {len(items) - MOST_LINES} older ones; see delegation_list")
    return [f"{heading}:", *lines] if lines else []
