"""The supervisor's side of a guardian process. `guardian_main.py` is the other side."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import trio

from nursery_guard import Session, SessionLocal
from nursery_guard._policy.config import DEPTH_LEFT
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger

SHORT_GRACE = 0.2
"""Seconds from TERM to KILL once the supervisor is dead, or is about to be killed."""

_NAME = "guardian_main.py"
_SCRIPT = str(Path(__file__).with_name(_NAME))

_in_a_hurry = SessionLocal[bool]("whether commands get only the short grace", False)
_stopping = SessionLocal[set["Guardian"]]("the stopping guardians", factory=lambda root: set())


@protected
def hurry_commands(session: Session) -> None:
    """Give only the short grace to each command of this tree that is stopping, or stops later."""
    _in_a_hurry.set(session.root, True)
    for guardian in _stopping.get(session.root):
        guardian.hurry()


def depth_left_by_guardian() -> str | None:
    """The levels left below the nearest command that this process runs under. For Linux only.

    A guardian has them on its command line, which no program in between can drop.
    """
    pid = os.getppid()
    with contextlib.suppress(OSError):  # there may be no /proc, or no right to look
        while pid:
            match os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0"):
                case [_, "-I", "-S", script, _, _, _, _, levels, *_] if script.endswith(_NAME):
                    return levels
            after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
            pid = int(after_name.split()[1])
    return None


def _check_runnable() -> None:
    """In a frozen application, `sys.executable` would start the application itself again."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise OSError(0, "its guardian needs a Python interpreter, and sys.executable is not one")
    if not os.path.isfile(_SCRIPT):
        raise OSError(0, "its guardian needs nursery_guard on disk, and not in an archive")


class Guardian:
    """A program that runs under a guardian. Get one from `start`, and always call `end`."""

    def __init__(self, process: subprocess.Popen[Any], channel: socket.socket) -> None:
        self._process = process
        self._channel = channel
        self._unread = b""
        self._reports: dict[str, int] = {}
        self._gone = False

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        streams: Sequence[int],
        cwd: str | os.PathLike[str] | None,
        environment: Mapping[str, str],
        grace: float,
    ) -> "Guardian":
        """Return once the program runs, with these three standard streams, or raise `OSError`.

        A cancel either comes before the spawn or waits for it, so no process is ever lost here.
        """
        _check_runnable()
        ours, theirs = socket.socketpair()
        settings = map(
            str, (theirs.fileno(), os.getpid(), grace, SHORT_GRACE, environment[DEPTH_LEFT])
        )
        spawn = functools.partial(
            subprocess.Popen,
            # The flags give a quick start, which nothing in the user's environment can change.
            [sys.executable, "-I", "-S", _SCRIPT, *settings, *command],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd=cwd,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # out of reach of a signal to the supervisor's group
        )
        with theirs:
            try:
                # Trio's open_process would queue behind the user's threads.
                guardian = cls(await run_blocking(spawn), ours)
            except BaseException:
                ours.close()
                raise
        with trio.CancelScope(shield=True):
            await guardian._listen_until("started")
            if "started" not in guardian._reports:
                await guardian._close()
                raise guardian._why_not_started()
        return guardian

    def _why_not_started(self) -> OSError:
        if "failed" in self._reports:
            return OSError(self._reports["failed"], os.strerror(self._reports["failed"]))
        status = self._process.returncode
        return OSError(0, f"its guardian, run by {sys.executable}, exited with status {status}")

    @property
    def returncode(self) -> int | None:
        """The program's, once it is known."""
        return self._reports.get("exited")

    async def wait(self) -> None:
        """Return once the program itself has exited. What it started may still run."""
        await self._listen_until("exited")

    async def end(self, session: Session) -> None:
        """Have the program and its descendants ended, and see them out. This ignores a cancel."""
        stopping = _stopping.get(session.root)
        stopping.add(self)
        with contextlib.suppress(OSError):  # it leaves by itself when nobody is left
            self._channel.send(b"stop")
        if _in_a_hurry.get(session.root):
            self.hurry()
        self._process.send_signal(signal.SIGCONT)  # a suspended guardian would never answer
        with trio.CancelScope(shield=True):
            await self._listen_until("stuck")
            stopping.remove(self)
            await self._close()
        if "stuck" in self._reports:
            pid = self._reports["started"]
            logger.warning("process %d, or one that it started, is still alive after SIGKILL", pid)

    def hurry(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    async def _listen_until(self, word: str) -> None:
        """Read reports until this one has come, or the guardian has gone."""
        while word not in self._reports and not self._gone:
            await trio.lowlevel.wait_readable(self._channel)
            try:
                data = self._channel.recv(4096)
            except ConnectionError:  # it left without reading our last word
                data = b""
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                name, number = line.decode().split()
                self._reports[name] = int(number)
            if not data:
                self._gone = True
                self._kill_if_unguarded()

    def _kill_if_unguarded(self) -> None:
        """If someone has killed the guardian, only the program's own group can be reached."""
        if self._reports.keys() == {"started"}:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._reports["started"], signal.SIGKILL)
            self._reports["exited"] = -signal.SIGKILL

    async def _close(self) -> None:
        self._channel.close()
        await run_blocking(self._process.wait)
