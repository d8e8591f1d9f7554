"""Claude Code, Codex or opencode as a subagent, read in its streaming JSON mode."""

import json
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import attrs

from nursery_guard import Session, SessionLocal
from nursery_guard._delegation.notices import takes_no_messages
from nursery_guard._metering import meter_of, set_meter, with_settings
from nursery_guard._programs.commands.bill import Bill, check_caps
from nursery_guard._programs.commands.captured_output import CapturedOutput
from nursery_guard._programs.commands.command import (
    CommandError,
    check_command,
    check_env,
    check_words,
    failure,
    inherited,
    quote_stderr,
    raise_failure,
    run_program,
    subject,
    warn_once,
)
from nursery_guard._programs.commands.dialects import DIALECTS, Dialect
from nursery_guard._programs.commands.restriction import Restriction, read_only_restriction
from nursery_guard._programs.commands.sign_in import sign_in_variables
from nursery_guard._programs.guard import GuardError, client_for, open_guard
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.keys import Keys
from nursery_guard._util.read_only import undoing_argument
from nursery_guard._util.text import encodable
from nursery_guard.agents import access_of
from nursery_guard.config import Config, Price

MAX_ROW = 20_000_000
"""Bytes. A longer row is skipped: it can only be a tool's output, such as a picture."""

_SAFE_ID = re.compile(r"\w[\w-]{0,200}")
"""An id goes on the next command line, where it must not pass for an option."""
_ELSEWHERE = {"docker", "kubectl", "nerdctl", "podman", "ssh"}
"""What these run has neither our loopback nor our files."""


@attrs.define
class _Conversation:
    bill: Bill
    id: str | None = None


_conversations = SessionLocal[dict[str, _Conversation]](
    "each coding agent's conversation", factory=lambda session: {}
)


@takes_no_messages
@protected
async def run_coding_agent(
    session: Session,
    prompt: str,
    cli: Literal["claude", "codex", "opencode"],
    args: Sequence[str] = (),
    *,
    instructions: str = "",
    command: Sequence[str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    env: Sequence[str] = (),
    read_only: bool = False,
    prices: Mapping[str, Price] | None = None,
    api_key_envs: Iterable[str] = (),
) -> str:
    """Run Claude Code, Codex or opencode as this session's work, and return its final answer.

    Each row that the program prints is a heartbeat, what it says on the way is the partial result,
    and a later call in the same session, as in a resumed run, continues its own conversation. The
    program gets no permission to write that its own settings and `args` do not give it.

    Its requests go through the session's meter, and its own subagents are sessions below this one.
    What it reports as spent beyond what the meter saw is charged too.

    It is stopped as `run_command` stops a program, and its subagents' sessions end with it.

    Args:
        session: The session whose work this is.
        prompt: The program's standard input.
        cli: Which program it is.
        args: Further arguments, such as its model and its permissions.
        instructions: Put before the prompt when the conversation is new.
        command: What to run in place of the program's bare name: a whole path, or a sandbox and
            then the program.
        cwd: The folder to run it in.
        env: As for `run_command`. The program also gets the variables that it signs in with.
        read_only: Run it read-only, whatever its own settings allow. That is always done if the
            session has neither `write` nor `shell` access.
        prices: By model, as in `Config.prices`. They are added to the session's meter.
        api_key_envs: As for `run_command`.

    Returns:
        The final answer. If the program took several turns, it has the answer of each.

    Raises:
        CommandError: As for `run_command`. Also when the program reports an error, or when its
            answer is missing or was cut short. The error's `partial` has what it had said. Also
            when an argument would switch the guard off.
        BudgetExhaustedError: A quota's cap is used up, or the program ended because a budget or a
            cap had no room for its request.
        MeterError: Its model has no price, under a cap in dollars.
        ValueError: It must run read-only, and one of its arguments would undo that.

    Example:
        ```python
        review = functools.partial(run_coding_agent, cli="codex", read_only=True)
        print(await spawn_subagent(root, review, "Review the last commit."))
        ```
    """
    check_type("session", session, Session)
    check_type("prompt", prompt, str)
    check_type("instructions", instructions, str)
    if cli not in DIALECTS:
        raise ValueError(f"cli must be one of {', '.join(DIALECTS)}, not {cli!r}")
    check_words("args", args)
    program = [cli] if command is None else command
    check_command(program)
    check_env(env)
    check_type("read_only", read_only, bool)
    folder = Path(cwd or ".")
    restriction = _restriction(session, cli, program, args, folder, read_only)
    api_key_envs = list(api_key_envs)
    passed_on = [*env, *sign_in_variables(cli, args, folder)]
    environment = inherited(passed_on, api_key_envs, cwd) | restriction.variables
    if prices:
        set_meter(session, with_settings(meter_of(session), Config(prices=prices), None))
    await check_caps(session)
    output = CapturedOutput(session, Keys(api_key_envs), restriction.failure_notice)

    def write(text: str) -> None:
        output.take_work(encodable(text).encode())

    # It is taken out while in use, so that a parallel call begins a conversation of its own.
    conversation = _conversations.get(session).pop(cli, None) or _Conversation(Bill(session))
    bill = conversation.bill
    bill.session = session  # a resumed run is a new session
    dialect = DIALECTS[cli](write, bill)
    rows = _Rows(bill, dialect, output)
    if instructions and conversation.id is None:
        prompt = f"{instructions}\n\n{prompt}"
    arguments = dialect.arguments([*restriction.args, *args], conversation.id)
    guarded = _guarded(bill, cli, program, arguments, environment, folder)
    prompt = dialect.as_text(prompt)
    try:
        async with guarded as (words, variables):
            returncode = await run_program(
                session, prompt, words, cwd, variables, output, rows.take
            )
    except GuardError as error:
        raise CommandError(f"{subject(program)} was not started. {error}") from None
    finally:
        rows.end_row()
        bill.settle(is_final=True)
        if bill.charged.tokens and not bill.charged.usd:
            _warn_of_no_price(session, cli)
        work = output.finish()
        if _SAFE_ID.fullmatch(dialect.conversation_id or ""):
            conversation.id = dialect.conversation_id
        _conversations.get(session)[cli] = conversation

    failed = output.overflowed or returncode != 0 or dialect.error is not None
    if output.saw_stop_text:
        lost = ", ".join(restriction.variables)
        fault = f"was stopped, since it cannot be read-only unless it gets {lost}."
    elif failed and not dialect.hopeless:
        raise_failure(session, failure(program, returncode, output, work, dialect.error))
    elif dialect.answer.fault:
        fault = dialect.answer.fault
    else:
        return output.clean(encodable(dialect.answer.text))
    message = f"{subject(program)} {fault}{quote_stderr(output)}"
    raise CommandError(message, returncode=returncode, stderr=output.stderr, partial=work)


@protected_asynccontextmanager
async def _guarded(
    bill: Bill,
    cli: str,
    program: Sequence[str],
    arguments: Sequence[str],
    environment: dict[str, str],
    folder: Path,
) -> AsyncIterator[tuple[list[str], dict[str, str]]]:
    """Give the words and the environment that run the program under the guard."""
    session, names = bill.session, [Path(word).stem for word in program]
    if _ELSEWHERE.intersection(names):
        warn_once(
            session,
            f"{subject(program)} runs {cli} out of the guard's reach. Its own subagents are not "
            "counted, and it is charged only what it reports.",
        )
        yield [*program, *arguments], environment
        return
    # The guard reads and adds the client's arguments, and must not take a sandbox's for them.
    start = max((index for index, name in enumerate(names) if name == cli), default=-1)
    sandbox, command = program[:start], [*program[start:], *arguments]
    with session.root.observe(bill.observe):
        async with open_guard(session, client_for(cli), command, environment, cwd=folder) as client:
            yield [*sandbox, *client.command], client.environment


def _restriction(
    session: Session,
    cli: str,
    program: Sequence[str],
    args: Sequence[str],
    folder: Path,
    read_only: bool,
) -> Restriction:
    access = access_of(session)
    if not read_only and access & {"write", "shell"}:
        return Restriction()
    if option := undoing_argument(cli, program) or undoing_argument(cli, args):
        raise ValueError(f"{cli} must run read-only here, and its {option} would undo that")
    return read_only_restriction(cli, args, folder, network="network" in access)


def _warn_of_no_price(session: Session, cli: str) -> None:
    if any(budget.usd is not None for budget in session.budgets):
        warn_once(
            session,
            f"{cli} reports tokens without their cost, so a budget in dollars cannot count them. "
            "Give the agent a `model` that has a price.",
        )


class _Rows:
    """Cuts standard output into lines, and gives the dialect each that is a JSON object."""

    def __init__(self, bill: Bill, dialect: Dialect, output: CapturedOutput) -> None:
        self._bill = bill
        self._dialect = dialect
        self._output = output
        self._line = bytearray()

    def take(self, chunk: bytes) -> None:
        self._bill.session.heartbeat()
        *ends, start = chunk.split(b"\n")
        for end in ends:
            self._extend(end)
            self.end_row()
        self._extend(start)

    def _extend(self, piece: bytes) -> None:
        if len(self._line) <= MAX_ROW:
            self._line += piece

    def end_row(self) -> None:
        line, self._line = self._line, bytearray()
        if not line.strip() or len(line) > MAX_ROW:
            return
        try:
            row = json.loads(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            self._output.take_stderr(bytes(line) + b"\n")  # plain words here are a complaint
            return
        if isinstance(row, dict):
            self._dialect.read(row)
            self._bill.settle()
            if self._dialect.hopeless:
                self._output.running.cancel()
