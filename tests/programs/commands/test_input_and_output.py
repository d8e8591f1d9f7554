import functools
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest

from nursery_guard import (
    Budget,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._programs.commands import captured_output
from nursery_guard._util.keys import Keys
from nursery_guard.agents import Agent
from nursery_guard.commands import CommandError, run_command
from nursery_guard.notices import MessageError, send
from nursery_guard.tools import Toolset
from tests.helpers import of_kind
from tests.programs.commands.programs import python, run, sh, speaking, until


async def test_the_prompt_goes_in_and_the_output_comes_back_unchanged():
    assert await run(["cat"], " zwölf 🌊\r\n\n") == " zwölf 🌊\r\n\n"
    assert await run(["cat"], "") == ""


async def test_no_shell_reads_the_arguments():
    assert await run(["echo", "$HOME; *", "`id`"]) == "$HOME; * `id`\n"


async def test_it_runs_in_the_given_folder_with_our_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    assert await run(sh("echo $COLOUR; pwd -P"), cwd=tmp_path) == f"teal\n{tmp_path}\n"


async def test_it_has_neither_our_streams_nor_our_terminal_session(capfd):
    code = "import os; print(os.getsid(0) == os.getpid(), os.fstat(0).st_ino); os.write(2, b'x')"
    own_session, stdin = (await run(python(code))).split()
    assert own_session == "True"
    assert int(stdin) != os.fstat(0).st_ino
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("script", "length"),
    [
        ("cat", 1_000_000),
        ("true", 0),
        ("exec <&-; echo", 1),
        ("head -c 300000 /dev/zero >&2; head -c 300000 /dev/zero; cat >/dev/null", 300_000),
        ("exec 3<&0; sleep 300 <&3 &", 0),
    ],
)
async def test_a_big_prompt_never_blocks_whatever_the_program_does_with_it(script, length):
    assert len(await run(sh(script), "x" * 1_000_000)) == length


async def test_what_is_not_utf8_is_replaced_in_both_directions():
    assert await run(["printf", r"a\377b\342\202"]) == "a\ufffdb\ufffd"
    assert await run(["cat"], "\ud800") == r"\ud800"


async def test_a_character_that_is_split_between_two_writes_stays_whole(tmp_path):
    script = (
        rf"printf 'a\n\342\202'; until [ -e {tmp_path}/go ]; do sleep 0.01; done; printf '\254'"
    )
    async with open_session() as root:
        child = await speaking(root, sh(script))
        early = child.partial
        (tmp_path / "go").touch()
        assert (early, await child.result()) == ("a\n", "a\n€")


@pytest.mark.parametrize(
    ("command", "cwd", "message"),
    [
        ("no-such-agent", None, "'no-such-agent' could not be started: No such file"),
        ("/", None, "'/' could not be started: Permission denied"),
        ("cat", Path("/no/such"), "'cat' could not be started in the folder /no/such: No such"),
    ],
)
async def test_a_failed_start_names_the_cause_and_no_argument(command, cwd, message):
    with pytest.raises(CommandError, match=message) as caught:
        await run([command, "--key=secret"], cwd=cwd)
    assert caught.value.returncode is None
    assert "secret" not in str(caught.value)


async def test_a_failure_has_its_status_and_the_printable_end_of_stderr():
    with pytest.raises(CommandError, match="'sh' exited with status 3") as caught:
        await run(sh(r"seq 50000 >&2; printf '\033[31mno key\n' >&2; exit 3"))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.message.endswith("\n50000\nno key")
    assert (error.returncode, len(error.stderr)) == (3, 4000)


async def test_death_by_a_signal_is_a_failure():
    with pytest.raises(CommandError, match=r"was ended by signal 9\.$") as caught:
        await run(sh("kill -9 $$"))
    assert caught.value.returncode == -9


async def test_a_model_sees_the_last_line_of_stderr_and_the_partial_work():
    command = sh("echo half; seq 9000 >&2; echo no key >&2; exit 1")
    async with open_session() as root:
        toolset = Toolset(root, [Agent("cli", "", functools.partial(run_command, command=command))])
        call = {"description": "d", "prompt": "p", "subagent_type": "cli"}
        result = await toolset.call(root, "task", call)
    assert result.is_error
    assert "9000 no key\nIts work so far, unfinished:\nhalf\n" in result.text


@pytest.mark.parametrize(
    ("command", "error"),
    [("cat", TypeError), (["cat", 1], TypeError), ([], ValueError), (["a", "\0"], ValueError)],
)
async def test_a_malformed_command_is_misuse(command, error):
    with pytest.raises(error, match="command"):
        await run(command)


async def test_output_up_to_the_limit_is_a_result_and_endless_output_is_stopped():
    assert len(await run(sh("head -c 10000000 /dev/zero"))) == 10_000_000
    async with open_session() as root:
        child = start_subagent(root, run_command, "", ["yes"])
        with pytest.raises(CommandError, match="more than the limit of 10,000,000 bytes"):
            await child.result()
    assert child.partial == "y\n" * 5_000_000


async def test_reports_of_partial_work_add_up_to_a_multiple_of_its_size():
    seen = []
    async with open_session(observers=[seen.append]) as root:
        output = captured_output.CapturedOutput(root, Keys(()))
        for _ in range(2000):
            output.take_work(b"x" * 100)
        beats = of_kind(seen, events.Progress)
        output.finish()
    sizes = [len(beat.partial) for beat in beats if beat.partial]
    assert len(beats) == 2000
    assert sum(sizes) < 15 * 200_000
    assert sizes[-1] > 0.9 * 200_000
    assert of_kind(seen, events.Progress)[-1].partial == "x" * 200_000


async def test_stderr_is_a_heartbeat_and_not_part_of_the_result():
    seen = []
    assert await run(sh("echo thinking >&2; printf ok"), observers=[seen.append]) == "ok"
    assert [beat.partial for beat in of_kind(seen, events.Progress)].count(None) == 1


@pytest.mark.parametrize("blank", ["", "echo;", r"printf '\033[0m';"])
async def test_a_success_with_no_output_shows_standard_error(blank):
    assert await run(sh(rf"{blank} printf '\033[1mSign in first.\n' >&2")) == (
        "The command 'sh' wrote nothing to standard output. Its standard error ends:\n"
        "Sign in first."
    )


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("\x1b[2K\x1b[1;38;5;208mwarm\x1b[0m\x1b[?25h", "warm"),
        ("\x1b]0;a title\x07a\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\", "alink"),
        ("\x1b(Ba\x1b7b\x1bPdata\x1b\\c\x9bd\x07", "abcd"),
        ("a\x1b]0;a title with no end\nb", "a\nb"),
        ("cut\x1b[3", "cut"),
        ("\x1b\x1b[m[31m", "[31m"),
        ("[0m\ta\r\n", "[0m\ta\r\n"),
    ],
)
async def test_terminal_escapes_are_dropped_wherever_the_writes_are_cut(written, kept):
    seen = []
    async with open_session(observers=[seen.append]) as root:
        output = captured_output.CapturedOutput(root, Keys(()))
        for byte in written.encode():
            output.take_work(bytes([byte]))
            output.take_stderr(bytes([byte]))
        assert (output.finish(), output.stderr) == (kept, kept)
    assert all(kept.startswith(beat.partial or "") for beat in of_kind(seen, events.Progress))


async def test_a_key_that_a_colour_splits_is_still_hidden(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    assert await run(["printf", r"sk-0123\033[1m456789abcdef"]) == "[API key]"


@pytest.mark.parametrize(("budget", "warnings"), [(None, 0), (Budget(tokens=5), 1)])
async def test_under_a_budget_a_command_draws_one_warning(budget, warnings, log):
    async with open_session(budget=budget) as root:
        for _ in range(2):
            await spawn_subagent(root, run_command, "", ["true"])
    assert ["cannot be charged" in message for message in log.messages] == [True] * warnings


async def test_it_is_told_its_folder_and_gets_no_descriptor_or_ignored_signal_of_ours(tmp_path):
    assert await run(["printenv", "PWD"], cwd=tmp_path) == f"{tmp_path}\n"
    assert await run(sh("for n in $(seq 3 60); do [ ! -e /dev/fd/$n ] || echo $n; done")) == ""
    with pytest.raises(CommandError, match=f"signal {signal.SIGPIPE:d}"):
        await run(sh("kill -PIPE $$"))


async def test_a_guardian_that_cannot_run_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(CommandError, match="its guardian, run by false, exited with status 1"):
        await run(["true"])


@pytest.mark.parametrize(
    ("setting", "value", "lack"),
    [
        ("sys.frozen", True, "a Python interpreter"),
        ("sys.executable", None, "a Python interpreter"),
        ("sys.executable", "", "a Python interpreter"),
        (
            "nursery_guard._programs.commands.guardian._SCRIPT",
            "app.pyz/guardian.py",
            "nursery_guard on",
        ),
    ],
)
async def test_a_packed_application_is_told_what_a_guardian_needs(
    setting, value, lack, monkeypatch
):
    monkeypatch.setattr(setting, value, raising=False)
    with pytest.raises(CommandError, match=f"its guardian needs {lack}"):
        await run(["true"])


@pytest.mark.parametrize("variable", ["SOME_API_KEY", "NAMED"])
async def test_a_key_that_a_program_prints_goes_no_further(variable, monkeypatch):
    monkeypatch.setenv(variable, "sk-0123456789abcdef")
    run, seen = functools.partial(run_command, env=[variable], api_key_envs=["NAMED"]), []
    async with open_session(observers=[seen.append]) as root:
        assert await spawn_subagent(root, run, "", sh(f"echo ${variable}")) == "[API key]\n"
        with pytest.raises(CommandError, match=r"\[API key\]"):
            await spawn_subagent(root, run, "", sh(f"echo ${variable} >&2; exit 1"))
    assert "sk-0123" not in repr(seen)


async def test_a_command_takes_no_messages():
    async def wrapped(session):
        return await run_command(session, "", sh("echo; exec sleep 300"))

    async with open_session() as root:
        child = start_subagent(root, wrapped)
        await until(lambda: child.partial)
        with pytest.raises(MessageError, match="takes no messages"):
            send(child, "Hurry.")
        child.cancel()
