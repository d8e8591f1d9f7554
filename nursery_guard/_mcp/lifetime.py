"""A server runs for days, so its lifetime count bounds one spell of work and not all of them."""

import math
from typing import NoReturn

import trio

from nursery_guard import RootSession, events
from nursery_guard._util.interrupts import protected
from nursery_guard.tools import ToolResult

EMPTY_FOR = 600
"""Seconds."""

_REFUSALS_BY_COUNT = ("Tree limit reached", "Resume limit reached")
_FOR_ONE_TREE = "Waiting will not help."
_FOR_A_SERVER = f"The count starts afresh once no subagent has run for {EMPTY_FOR // 60} minutes."


def with_true_advice(result: ToolResult) -> str:
    """The result's text. A refusal by a count is worded for a tree whose count is never reset."""
    if result.is_error and result.text.startswith(_REFUSALS_BY_COUNT):
        return result.text.replace(_FOR_ONE_TREE, _FOR_A_SERVER)
    return result.text


@protected
async def reset_when_empty(
    root: RootSession, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> NoReturn:
    """Begin a new count each time the tree has stayed empty. Cancelling this leaves the count."""
    timer = trio.CancelScope()

    def follow(event: events.Event) -> None:
        if isinstance(event, events.Admitted | events.Ended):
            timer.deadline = math.inf if event.live or event.monitors else event.time + EMPTY_FOR

    with root.observe(follow):
        task_status.started()
        while True:
            with timer:
                await trio.sleep_forever()
            timer = trio.CancelScope()
            root.reset_started()
