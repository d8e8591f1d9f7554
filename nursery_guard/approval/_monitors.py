"""Monitors that run outside this process. Each has a stand-in here, which holds its slot."""

import weakref
from typing import Any

import trio

from nursery_guard import Session, Subagent
from nursery_guard._util.checks import check_text
from nursery_guard.approval._appeals import ask_to_monitor
from nursery_guard.notices import Notice, parse_notices

_outside: weakref.WeakKeyDictionary[Subagent[Any], trio.MemorySendChannel[Notice]]
_outside = weakref.WeakKeyDictionary()


async def register_monitor(
    parent: Session, task_id: str, description: str = "", *, timeout: float | None = None
) -> Subagent[Notice]:
    """Count a monitor until its timeout, a `cancel()`, or the notice that becomes its result.

    It passes the limit as `ask_to_monitor` does, so call this before you launch it.
    """
    check_text("task_id", task_id)
    send, receive = trio.open_memory_channel[Notice](1)

    async def stand_in(session: Session, description: str) -> Notice:
        return await receive.receive()

    monitor = await ask_to_monitor(parent, stand_in, description, name=task_id, timeout=timeout)
    _outside[monitor] = send
    return monitor


async def end_reported_monitors(session: Session, text: str) -> list[Subagent[Notice]]:
    """End the tree's registered monitors whose end the text reports, and return them.

    Their slots are free when this returns. They still end if it is cancelled.
    """
    ends = {notice.task_id: notice for notice in parse_notices(text) if notice.ended}
    ended = []
    for monitor in monitors_under(session.root) if ends else ():
        if monitor in _outside and monitor.name in ends:
            _outside.pop(monitor).send_nowait(ends[monitor.name])
            ended.append(monitor)
    await trio.lowlevel.checkpoint()
    for monitor in ended:
        await monitor.wait()
    return ended


def monitors_under(session: Session) -> list[Subagent[Any]]:
    handles = list(session.children)
    for handle in handles:
        handles.extend(handle.session.children)
    return [handle for handle in handles if handle.session.is_monitor]
