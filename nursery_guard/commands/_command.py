"""One run of a program, from its start to its result or error."""

import os
import sys
from collections.abc import Iterable, Sequence
from subprocess import PIPE

import trio

from nursery_guard import NurseryGuardError, Session
from nursery_guard._util.checks import check_text, check_type
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable, one_line, printable
from nursery_guard.commands._group import end_group
from nursery_guard.commands._pipes import MAX_OUTPUT, Output, Reader, feed
from nursery_guard.config._nesting import DEPTH_LEFT, depth_left

LINGER = 0.5
"""Seconds for which a child of the program, such as a `tee`, may go on writing after its exit."""
GRACE = 1.0
GRACE_PER_LEVEL = 0.4
"""A nested supervisor must get to its own KILL before it gets ours. At the greatest depth, the sum
is still below the default `stop_grace`."""
_QUOTED = 600
"""Characters of standard error in a message, so that a tool's answer has room for the last line."""


class CommandError(NurseryGuardError):
    """A command could not start, did not exit with status 0, or wrote too much.

    `returncode` is None if it never ran, and -N after signal N. `stderr` is the end of that stream.
    """

    def __init__(self, message: str, *, returncode: int | None = None, stderr: str = "") -> None:
        super().__init__(message)
        self.returncode = returncode
        self.stderr = stderr


@trio.lowlevel.enable_ki_protection
async def run_command(
    session: Session,
    prompt: str,
    command: Sequence[str],
    *,
    cwd: str | os.PathLike[str] | None = None,
    api_key_envs: Iterable[str] = (),
) -> str:
    """Run a program, with no shell and `prompt` as its input. Return its standard output.

    However this ends, a cancel included, the program's whole process group has ended first, and the
    output so far is the session's partial result.
    """
    check_type("session", session, Session)
    check_type("prompt", prompt, str)
    _check_command(command)
    levels, data = depth_left(session), encodable(prompt).encode()
    running = trio.CancelScope()
    output = Output(session, Keys(api_key_envs), on_overflow=running.cancel)

    # A cancel either comes before the spawn or waits for it, so no process is ever lost here.
    process = await _start(command, cwd, levels)
    stdout = Reader(process.stdout, output.take_stdout)
    stderr = Reader(process.stderr, output.take_stderr)
    try:
        async with trio.open_nursery() as pipes:
            try:
                pipes.start_soon(feed, process.stdin, data)
                pipes.start_soon(stdout.run)
                pipes.start_soon(stderr.run)
                with running:
                    await process.wait()
                    with trio.move_on_after(LINGER):
                        await stdout.ended.wait()
                        await stderr.ended.wait()
            finally:
                try:
                    await end_group(process, GRACE + GRACE_PER_LEVEL * levels)
                finally:
                    stdout.stop()
                    stderr.stop()
                    pipes.cancel_scope.cancel()
    finally:
        text = output.finish()
    if output.overflowed or process.returncode != 0:
        raise _failure(command, process.returncode, output)
    return text


def _check_command(command: Sequence[str]) -> None:
    if isinstance(command, str | bytes) or not isinstance(command, Sequence):
        raise TypeError("command must be a list of words, such as ['some-agent', '-p']")
    for word in command:
        check_type("each of command", word, str)
        if "\0" in word:
            raise ValueError("command must not hold a NUL character")
    check_text("command's first word", command[0] if command else "")


async def _start(
    command: Sequence[str], cwd: str | os.PathLike[str] | None, levels: int
) -> trio.Process:
    if sys.platform == "win32":
        raise CommandError("Command agents need process groups, which Windows does not have.")
    try:
        # A session, not only a group, so that it cannot open our terminal either.
        return await trio.lowlevel.open_process(
            command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=cwd,
            env=os.environ | {DEPTH_LEFT: str(levels)},
            start_new_session=True,
        )
    except OSError as error:
        in_folder = cwd is not None and error.filename in (cwd, os.fspath(cwd))
        where = f" in the folder {printable(str(cwd))}" if in_folder else ""
        message = f"{_subject(command)} could not be started{where}: {error.strerror}."
        raise CommandError(message) from error


def _failure(command: Sequence[str], returncode: int | None, output: Output) -> CommandError:
    if output.overflowed:
        what = f"wrote more than the limit of {MAX_OUTPUT:,} bytes, and was stopped"
    elif returncode is not None and returncode < 0:
        what = f"was ended by signal {-returncode}"
    else:
        what = f"exited with status {returncode}"
    message = f"{_subject(command)} {what}."
    if tail := "\n".join(map(printable, output.stderr.strip().splitlines())):
        message += f" Its standard error ends:\n{tail[-_QUOTED:]}"
    return CommandError(message, returncode=returncode, stderr=output.stderr)


def _subject(command: Sequence[str]) -> str:
    """Without the arguments, which may hold a secret."""
    return f"The command '{one_line(command[0], 200)}'"
