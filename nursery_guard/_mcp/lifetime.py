"""A server runs for days, so its lifetime count bounds one spell of work and not all of them."""

import math
from typing import NoReturn

import trio

from nursery_guard import RootSession, events

EMPTY_FOR = 600
"""Seconds."""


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
