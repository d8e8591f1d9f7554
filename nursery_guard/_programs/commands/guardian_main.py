"""The guardian: a process that starts one program, and outlives all that the program starts.

This file is run as a script, once for each command, so it imports as little as it can.

    python guardian_main.py CHANNEL SUPERVISOR_PID GRACE SHORT_GRACE DEPTH_LEFT COMMAND...

DEPTH_LEFT is there only for a descendant to find, if it has lost the variable that says the same.

CHANNEL is a socket to the supervisor. The guardian writes lines of a word and a number to it:
`started PID` or `failed ERRNO`, then `exited RETURNCODE`, and `stuck 0` if it has to give up. Any
byte from the supervisor means "stop within GRACE". The end of the stream means "stop within
SHORT_GRACE", and that is also what the supervisor's death looks like.

Only the program's descendants are ever signalled:

- The program leads a new session, and a process group never spans two sessions. So the group of any
  descendant holds descendants alone.
- On Linux, a group is signalled only while an unreaped child of the guardian is in it, so its
  number cannot have been given to anyone else. Deeper processes are reached as their parents die,
  which makes them the guardian's children.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

POLL = 0.01
"""Seconds between looks while stopping. No event tells of an adopted orphan."""
IDLE_POLL = 1.0
"""A fork of the supervisor can hold the channel open after the supervisor has died."""
GIVE_UP_AFTER = 10
"""Seconds after KILL. Only a process that is stuck in the kernel, or not ours, lasts that long."""

_NEVER = float("inf")
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> bool:
    """Ask to become the parent of each descendant that loses its own. Return whether it worked."""
    if sys.platform != "linux" or not os.path.exists("/proc/self"):
        return False
    try:
        import ctypes
    except ImportError:  # Python can be built without it
        return False
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *arguments) == 0)


def groups_of_children() -> set[int]:
    """The process groups that our own children are in. For Linux only."""
    groups = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            # This fails for anyone but a child, and leaves a child unreaped.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            groups.add(os.getpgid(pid))
    return groups


def signal_group(group: int, number: int) -> bool:
    """Return whether it reached anyone."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Watch:
    """The guardian's life: start the program, wait to be told to stop, and end what is left."""

    def __init__(self, channel: int, supervisor: int, grace: float, short_grace: float) -> None:
        self.channel = channel
        self.supervisor = supervisor
        self.grace = grace
        self.short_grace = short_grace
        self.adopts = adopt_orphans()
        self.program = 0
        self.anyone_left = True
        self.kill_at = _NEVER

        self.signals, signals_in = os.pipe()
        os.set_blocking(signals_in, False)
        signal.set_wakeup_fd(signals_in, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: self.stop_within(grace))
        self.sources = select.poll()  # select() cannot take a descriptor above 1023
        self.sources.register(self.signals, select.POLLIN)
        self.sources.register(channel, select.POLLIN)

    def run(self, command: list[str]) -> None:
        try:
            self.start(command)
        except OSError as error:
            self.report("failed", error.errno or 0)
            return
        self.report("started", self.program)
        self.reap()
        while self.anyone_left and self.kill_at == _NEVER:
            self.listen(IDLE_POLL)
        self.end_descendants()

    def start(self, command: list[str]) -> None:
        # Not os.posix_spawn, which in many builds of Python cannot start a session.
        self.process = subprocess.Popen(command, start_new_session=True)
        self.program = self.process.pid
        # The pipes are the program's now. Our copies would hide that it has closed them.
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)

    def end_descendants(self) -> None:
        warned: set[int] = set()
        while self.anyone_left and time.monotonic() < self.kill_at:
            for group in self.groups() - warned:
                signal_group(group, signal.SIGTERM)
                warned.add(group)
            self.listen(POLL)

        give_up_at = time.monotonic() + GIVE_UP_AFTER
        while self.anyone_left and time.monotonic() < give_up_at:
            for group in self.groups():
                signal_group(group, signal.SIGKILL)
            self.listen(POLL)
        if self.anyone_left:
            self.report("stuck", 0)

    def groups(self) -> set[int]:
        return groups_of_children() if self.adopts else {self.program}

    def listen(self, seconds: float) -> None:
        """Wait for a signal or for the supervisor, at most this long, and take in what happened."""
        ready = dict(self.sources.poll(seconds * 1000))
        if self.signals in ready:
            os.read(self.signals, 4096)
        if self.channel in ready:
            self.hear_supervisor()
        if os.getppid() != self.supervisor:
            self.stop_within(self.short_grace)
        self.reap()

    def hear_supervisor(self) -> None:
        with contextlib.suppress(ConnectionError):
            if os.read(self.channel, 4096):
                self.stop_within(self.grace)
                return
        self.sources.unregister(self.channel)
        self.stop_within(self.short_grace)

    def stop_within(self, seconds: float) -> None:
        self.kill_at = min(self.kill_at, time.monotonic() + seconds)

    def reap(self) -> None:
        """Collect the children that have died, and find out whether anyone is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.anyone_left = not self.adopts and signal_group(self.program, 0)
                return
            if pid == 0:
                return
            if pid == self.program:
                self.report("exited", os.waitstatus_to_exitcode(status))

    def report(self, word: str, number: int) -> None:
        with contextlib.suppress(OSError):  # the supervisor may be dead
            os.write(self.channel, f"{word} {number}\n".encode())


def main() -> None:
    channel, supervisor, grace, short_grace, _, *command = sys.argv[1:]
    watch = Watch(int(channel), int(supervisor), float(grace), float(short_grace))
    watch.run(command)
    os._exit(0)  # the supervisor is waiting, and there is nothing to flush


if __name__ == "__main__":
    main()
