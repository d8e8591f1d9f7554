"""Running a program as if the shell had started it, with our terminal, files and signals."""

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import trio

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYS = ("SIGINT", "SIGQUIT")


async def run_in_foreground(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return its status, or minus the signal that ended it. Cancelling this kills it.

    Raises:
        OSError: It could not be started.
    """
    process = await trio.lowlevel.open_process(list(command), env=environment, close_fds=False)
    try:
        with _passing_signals(process.pid):
            return await process.wait()
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


@contextmanager
def _passing_signals(pid: int) -> Iterator[None]:
    def pass_on(number: int, frame: object) -> None:
        # The terminal has sent its own to the program too, which may take a second as "quit now".
        if not (signal.Signals(number).name in _FROM_KEYS and _has_terminal()):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _has_terminal() -> bool:
    """Whether this process is in the job that gets the terminal's keys."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
