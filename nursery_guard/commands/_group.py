"""Ending a process and the group that it leads."""

import contextlib
import logging
import os
import signal
from pathlib import Path

import trio

logger = logging.getLogger("nursery_guard")

_POLL = 0.01
_GIVE_UP_AFTER = 10
"""Seconds after KILL. Only a process that is stuck in the kernel, or not ours, lasts that long."""


async def end_group(leader: trio.Process, grace: float) -> None:
    """Send TERM, then KILL after `grace` seconds, and see the group out. This ignores a cancel."""
    with trio.CancelScope(shield=True):
        try:
            _signal(leader.pid, signal.SIGTERM)
            await _gone_within(leader, grace)
        finally:  # even if none was seen: a look can miss one that is being forked
            _signal(leader.pid, signal.SIGKILL)
        if not await _gone_within(leader, _GIVE_UP_AFTER):
            logger.warning("process group %d is still alive after SIGKILL", leader.pid)


async def _gone_within(leader: trio.Process, seconds: float) -> bool:
    with trio.move_on_after(seconds):
        await leader.wait()
        while _is_alive(leader.pid):  # noqa: ASYNC110 (no event tells of a group's end)
            await trio.sleep(_POLL)
        return True
    return False


def _signal(group: int, number: int) -> bool:
    """Whether it reached anyone."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _is_alive(group: int) -> bool:
    """Call it once the leader has been waited for, or this would take the leader's status."""
    # As PID 1 we inherit the orphans, and nobody else will reap them.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    return _signal(group, 0) and not _only_zombies(group)


def _only_zombies(group: int) -> bool:
    """Linux counts them as members for ever, in a container whose PID 1 does not reap."""
    statuses = []
    with contextlib.suppress(OSError):  # there may be no /proc
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it may have just gone
                if os.getpgid(int(pid)) == group:
                    statuses.append(Path("/proc", pid, "status").read_bytes())
    dead = [b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status for status in statuses]
    return bool(dead) and all(dead)
