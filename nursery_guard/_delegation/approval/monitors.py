"""Monitors that run outside this process. Each has a stand-in here, which holds its slot."""

from typing import Any

import trio

from nursery_guard import Session, SessionLocal, Subagent
from nursery_guard._delegation.approval.appeals import ask_to_monitor
from nursery_guard._util.checks import check_text
from nursery_guard._util.interrupts import protected
from nursery_guard.notices import Notice, parse_notices

_Report = trio.MemorySendChannel[Notice]
_report: SessionLocal[_Report | None] = SessionLocal("an outside monitor's end", None)


@protected
async def register_monitor(
    parent: Session, task_id: str, description: str = "", *, timeout: float | None = None
) -> Subagent[Notice]:
    """Count a monitor that runs outside this process. Call this before you launch it.

    It holds a monitor's slot until its timeout, a `cancel()` of its handle, its owner's end, or a
    notice of its end, which becomes its result. If this is cancelled, nothing is counted.

    Args:
        parent: The monitor's owner.
        task_id: The id by which `end_reported_monitors` finds it in a notice.
        description: As for `ask_to_monitor`, so it may give a reason to pass the limit.
        timeout: The most seconds for which it counts.

    Raises:
        SpawnRefusedError: The tree has all the monitors that it may.
    """
    check_text("task_id", task_id)
    send, receive = trio.open_memory_channel[Notice](1)

    @protected
    async def stand_in(session: Session, description: str) -> Notice:
        return await receive.receive()

    monitor = await ask_to_monitor(parent, stand_in, description, name=task_id, timeout=timeout)
    _report.set(monitor.session, send)
    return monitor


@protected
async def end_reported_monitors(session: Session, text: str) -> list[Subagent[Notice]]:
    """End the tree's registered monitors whose end the text reports, and return them.

    Their slots are free when this returns. They still end if it is cancelled.

    Args:
        session: Any session of the tree.
        text: Any text that may hold `<task-notification>` blocks.
    """
    ends = {notice.task_id: notice for notice in parse_notices(text) if notice.ended}
    ended = []
    for monitor in monitors_under(session.root) if ends else ():
        report = _report.get(monitor.session)
        if report is not None and monitor.name in ends:
            _report.set(monitor.session, None)
            report.send_nowait(ends[monitor.name])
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
