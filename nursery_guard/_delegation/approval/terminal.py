"""Asking the person at the terminal."""

import os
import sys
import textwrap

import trio

from nursery_guard._delegation.approval.approval_request import Answer, Request
from nursery_guard._util.interrupts import protected

_KEYS = {
    **dict.fromkeys(("1", "y", "yes"), Answer.ALLOW_ONCE),
    "2": Answer.LIFT,
    **dict.fromkeys(("3", "n", "no", ""), Answer.DENY),
}
_MENU = f"1 {Answer.ALLOW_ONCE}, 2 {Answer.LIFT}, 3 {Answer.DENY}, or deny with a note: "
_STDIN, _STDERR = 0, 2
# One terminal serves every tree.
_turn: trio.lowlevel.RunVar[trio.Lock | None] = trio.lowlevel.RunVar("terminal", None)


@protected
async def terminal_approver(request: Request) -> str:
    """An approver that asks on standard error, and reads a line from standard input.

    It takes `1`, `y` or `yes` to allow once, `2` to lift the limit, and `3`, `n`, `no` or nothing
    to deny. Other words deny with that note. What was typed before the question is ignored. It
    always denies on Windows, and when either stream is not a terminal.

    Cancelling this withdraws the question, and drops what was typed.
    """
    if sys.platform == "win32" or not (os.isatty(_STDIN) and os.isatty(_STDERR)):
        await trio.lowlevel.checkpoint()
        return Answer.DENY
    import termios

    turn = _turn.get() or trio.Lock()
    _turn.set(turn)
    async with turn:
        termios.tcflush(_STDIN, termios.TCIFLUSH)  # typed before the question, so not its answer
        _say(f"\n{_wrapped(request.question)}\n{_MENU}")
        try:
            await trio.lowlevel.wait_readable(_STDIN)
        except BaseException:
            termios.tcflush(_STDIN, termios.TCIFLUSH)
            _say("\nThe question is withdrawn.\n")
            raise
        line = os.read(_STDIN, 4096).decode(errors="replace").strip()
    return _KEYS.get(line.casefold(), line)


def _wrapped(question: str) -> str:
    """Indent what runs over, so that no model's text can stand at the start of a line."""
    columns = max(20, os.get_terminal_size(_STDERR).columns or 80) - 1
    return "\n".join(
        # A character outside ASCII can be two columns wide.
        textwrap.fill(line, columns if line.isascii() else columns // 2, subsequent_indent="  | ")
        for line in question.split("\n")
    )


def _say(text: str) -> None:
    os.write(_STDERR, text.encode(errors="backslashreplace"))
