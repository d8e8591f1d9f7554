"""Running a program as if the shell had started it, with our terminal, files and signals."""

import functools
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import trio

PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYS = ("SIGINT", "SIGQUIT")


async def run_in_foreground(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return its status, or minus the signal that ended it. Cancelling this kills it.

    Afterwards, this process ignores the signals that it passed on. They were for the program, and
    a repeated Ctrl-C must not cut short the recording of what that spent.

    Raises:
        OSError: It could not be started.
    """
    numbers = [getattr(signal, name) for name in PASSED_ON if hasattr(signal, name)]
    early: list[int] = []
    # The program is to inherit the ones that are ignored, as under nohup.
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    _handle(heeded, lambda number, frame: early.append(number))
    try:
        process = await trio.lowlevel.open_process(list(command), env=environment, close_fds=False)
        try:
            _handle(numbers, functools.partial(_pass_on, process.pid))
            for number in early:
                process.send_signal(number)
            return await process.wait()
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
    finally:
        _handle(numbers, signal.SIG_IGN)


def _handle(numbers: list[int], handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in numbers:
        signal.signal(number, handler)


def _pass_on(pid: int, number: int, frame: object) -> None:
    # The terminal has sent its own to the program too, which may take a second as "quit now".
    if not (signal.Signals(number).name in _FROM_KEYS and _has_terminal()):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _has_terminal() -> bool:
    """Whether this process is in the job that gets the terminal's keys."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
