"""One run of a program, from its start to its result or error."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import NoReturn

import trio

from nursery_guard import NurseryGuardError, Session, SessionLocal
from nursery_guard._delegation.notices import refusing_messages, takes_no_messages
from nursery_guard._metering import REFUSAL_CODE, last_refusal
from nursery_guard._policy.config import DEPTH_LEFT, depth_left
from nursery_guard._programs.commands.bill import check_caps
from nursery_guard._programs.commands.captured_output import MAX_OUTPUT, CapturedOutput
from nursery_guard._programs.commands.guardian import Guardian
from nursery_guard._programs.commands.pipes import PipeReader, feed, open_pipe
from nursery_guard._util.checks import check_text, check_type
from nursery_guard._util.interrupts import protected
from nursery_guard._util.keys import Keys, is_secret
from nursery_guard._util.logs import logger
from nursery_guard._util.text import encodable, one_line, printable
from nursery_guard.meter import open_relay

LINGER = 0.5
"""Seconds for which a child of the program, such as a `tee`, may go on writing after its exit."""
GRACE = 1.0
GRACE_PER_LEVEL = 0.4
"""A nested supervisor must end its own commands, and save their work, before it gets our KILL. At
the greatest depth, the sum is still below the default `stop_grace`."""
_QUOTED = 600
"""Characters of standard error in a message, so that a tool's answer has room for the last line."""
_TELLING = 40
"""Characters of a refusal, by which it is known in a program's own account of its failure."""

Folder = str | os.PathLike[str] | None

_warnings = SessionLocal[set[str]]("the warnings about commands", factory=lambda root: set())


class CommandError(NurseryGuardError):
    """A program could not start, failed, wrote too much, or gave no whole answer.

    The message, which a model may see, names the program but not its arguments, and quotes the last
    600 characters of standard error.

    Attributes:
        returncode: The exit status. It is None if the program never ran, and -N after signal N.
        stderr: The last 4,000 characters of standard error.
        partial: What the program had written, or what a coding agent had said, in this run.
    """

    def __init__(
        self, message: str, *, returncode: int | None = None, stderr: str = "", partial: str = ""
    ) -> None:
        super().__init__(message)
        self.returncode = returncode
        self.stderr = stderr
        self.partial = partial


@takes_no_messages
@protected
async def run_command(
    session: Session,
    prompt: str,
    command: Sequence[str],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Sequence[str] = (),
    api_key_envs: Iterable[str] = (),
) -> str:
    """Run a program as this session's work, and return its standard output.

    No shell is involved. The program has three pipes and no terminal, and need not read its input.
    Output on either stream is a heartbeat. Standard output so far is the session's partial result,
    which past 10,000 bytes is renewed each time it has grown by a tenth.

    The program gets the variables of `open_relay`, so the requests that it sends to
    `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL` are charged to the session. If it ends under a budget
    and has been charged nothing, one warning is logged.

    However this ends, a cancel included, the program and all that it started have ended first, and
    the partial result is complete. What is still running half a second after the program's exit
    gets SIGTERM, and then SIGKILL.

    Args:
        session: The session whose work this is.
        prompt: The program's standard input.
        command: The program and its arguments.
        cwd: The folder to run it in.
        env: The names of variables to pass on although they look like secrets. The program inherits
            no other secret, and every variable that is not one.
        api_key_envs: Variables that count as secrets, whatever their names. A secret of 12 or more
            characters that the program prints is hidden, also if `env` passed it on.

    Returns:
        The output as UTF-8, without terminal escapes, and with U+FFFD for what is not valid. If it
        is blank and standard error is not, a sentence that quotes the end of standard error.

    Raises:
        CommandError: The program could not start, did not exit with status 0, or wrote more than
            10,000,000 bytes. On Windows it is always raised.
        BudgetExhaustedError: A quota's cap is used up, so it was not started. Or it failed, and
            quoted the meter's refusal of a request.
        MeterError: Likewise, if the meter refused because it could not price the request.

    Example:
        ```python
        shout = functools.partial(run_command, command=["tr", "a-z", "A-Z"])
        assert await spawn_subagent(root, shout, "tides") == "TIDES"
        ```
    """
    check_type("session", session, Session)
    check_type("prompt", prompt, str)
    check_command(command)
    check_env(env)
    api_key_envs = list(api_key_envs)
    environment = inherited(env, api_key_envs, cwd)
    output = CapturedOutput(session, Keys(api_key_envs))
    await check_caps(session)
    spent_before = session.statistics().own
    try:
        async with open_relay(session) as variables:
            returncode = await run_program(
                session, prompt, command, cwd, environment | variables, output, output.take_work
            )
    finally:
        text = output.finish()
    if output.overflowed or returncode != 0:
        raise_failure(session, failure(command, returncode, output, text))
    if session.budget is not None and session.statistics().own == spent_before:
        warn_once(
            session,
            f"{subject(command)} sent no request through the meter, so it cannot be charged to the "
            "budget. For Claude Code, Codex or opencode, use `cli` in place of `command`.",
        )
    if output.stderr.strip() and not text.strip():
        return f"{subject(command)} wrote nothing to standard output.{quote_stderr(output)}"
    return text


def check_words(name: str, words: Sequence[str]) -> None:
    if isinstance(words, str | bytes) or not isinstance(words, Sequence):
        raise TypeError(f"{name} must be a list of words, such as ['some-agent', '-p']")
    for word in words:
        check_type(f"each of {name}", word, str)
        if "\0" in word:
            raise ValueError(f"{name} must not hold a NUL character")


def check_command(command: Sequence[str]) -> None:
    check_words("command", command)
    check_text("command's first word", command[0] if command else "")


def warn_once(session: Session, warning: str) -> None:
    """Log it, unless this tree has had it already."""
    given = _warnings.get(session.root)
    if warning not in given:
        given.add(warning)
        logger.warning("%s", warning)


async def run_program(
    session: Session,
    prompt: str,
    command: Sequence[str],
    cwd: Folder,
    environment: dict[str, str],
    output: CapturedOutput,
    take_stdout: Callable[[bytes], None],
) -> int | None:
    """Run it, see out all that it started, and return its exit status."""
    if sys.platform == "win32":
        raise CommandError("Command agents need process groups, which Windows does not have.")
    levels = depth_left(session)
    environment = environment | {DEPTH_LEFT: str(levels)}
    grace = GRACE + GRACE_PER_LEVEL * levels

    with refusing_messages(session), ExitStack() as our_ends:
        try:
            with ExitStack() as their_ends:
                stdin, their_stdin = open_pipe(our_ends, their_ends, we_write=True)
                stdout, their_stdout = open_pipe(our_ends, their_ends, we_write=False)
                stderr, their_stderr = open_pipe(our_ends, their_ends, we_write=False)
                streams = (their_stdin, their_stdout, their_stderr)
                guardian = await Guardian.start(command, streams, cwd, environment, grace)
        except OSError as error:
            raise _not_started(command, cwd, error) from error

        readers = (PipeReader(stdout, take_stdout), PipeReader(stderr, output.take_stderr))
        async with trio.open_nursery() as pipes:
            try:
                pipes.start_soon(feed, stdin, encodable(prompt).encode())
                for reader in readers:
                    pipes.start_soon(reader.run)
                with output.running:
                    await guardian.wait()
                    with trio.move_on_after(LINGER):
                        for reader in readers:
                            await reader.ended.wait()
            finally:
                await guardian.end(session)
                for reader in readers:
                    reader.stop()
                pipes.cancel_scope.cancel()
    return guardian.returncode


def check_env(env: Sequence[str]) -> None:
    is_list = isinstance(env, Sequence) and not isinstance(env, str)
    if not is_list or not all(isinstance(name, str) and "=" not in name for name in env):
        raise TypeError("env must be a list of the names of variables, such as ['GITHUB_TOKEN']")


def inherited(env: Sequence[str], api_key_envs: Sequence[str], cwd: Folder) -> dict[str, str]:
    """Our environment, without the secrets that `env` does not name."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in env or not (name in api_key_envs or is_secret(name, value))
    }
    if cwd is not None:
        environment["PWD"] = os.path.abspath(cwd)  # opencode trusts this over its real folder
    return environment


def _not_started(command: Sequence[str], cwd: Folder, error: OSError) -> CommandError:
    in_folder = cwd is not None and error.filename in (cwd, os.fspath(cwd))
    where = f" in the folder {printable(str(cwd))}" if in_folder else ""
    return CommandError(f"{subject(command)} could not be started{where}: {error.strerror}.")


def failure(
    command: Sequence[str],
    returncode: int | None,
    output: CapturedOutput,
    partial: str,
    reported: str | None = None,
) -> CommandError:
    """The error for a run that went wrong. `reported` is the program's own account of why."""
    if output.overflowed:
        what = f"wrote more than the limit of {MAX_OUTPUT:,} bytes, and was stopped."
    elif returncode is not None and returncode < 0:
        what = f"was ended by signal {-returncode}."
    else:
        what = f"exited with status {returncode}."
    if reported:
        why = f" It reported: {one_line(output.clean(reported), _QUOTED)}"
    else:
        why = quote_stderr(output)
    message = f"{subject(command)} {what}{why}"
    return CommandError(message, returncode=returncode, stderr=output.stderr, partial=partial)


def raise_failure(session: Session, error: CommandError) -> NoReturn:
    """Raise the error, or the meter's refusal of a request if that is what the program reports."""
    refusal = last_refusal.get(session)
    if refusal is not None:
        said = f"{error} {error.stderr}"
        if REFUSAL_CODE in said or str(refusal)[:_TELLING] in said:
            raise refusal from error
    raise error


def quote_stderr(output: CapturedOutput) -> str:
    """A sentence to follow another, or nothing if standard error is blank."""
    tail = "\n".join(map(printable, output.stderr.strip().splitlines()))
    return f" Its standard error ends:\n{tail[-_QUOTED:]}" if tail else ""


def subject(command: Sequence[str]) -> str:
    """Without the arguments, which may hold a secret."""
    return f"The command '{one_line(command[0], 200)}'"
