"""Real processes on the real clock. Nothing here asserts how long something took."""

import contextlib
import functools
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import attrs
import pytest
import trio

from nursery_guard import (
    Limits,
    State,
    SubagentTimeoutError,
    events,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._cli import main
from nursery_guard._util.keys import Keys
from nursery_guard.agents import Agent
from nursery_guard.commands import CommandError, _command, _pipes, run_command
from nursery_guard.config import Config, ConfigError
from nursery_guard.tools import Toolset
from tests.helpers import of_kind

VARIABLE = "NURSERY_GUARD_DEPTH_LEFT"
STUBBORN = "(trap '' TERM; exec sh -c 'echo $$; exec sleep 300') &"
"""Starts a grandchild that ignores TERM, and then prints its pid."""
GRACES = _command.GRACE, _command.GRACE_PER_LEVEL
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process controls")


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    for name, seconds in {"LINGER": 0.02, "GRACE": 0.05, "GRACE_PER_LEVEL": 0}.items():
        monkeypatch.setattr(_command, name, seconds)


def sh(script):
    return ["sh", "-c", script]


def python(code):
    return [sys.executable, "-c", code]


async def run(command, prompt="", *, observers=(), **options):
    with trio.fail_after(60):
        async with open_session(observers=observers) as root:
            agent = functools.partial(run_command, command=command, **options)
            return await spawn_subagent(root, agent, prompt)


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


async def speaking(root, command):
    """Start it, and wait for its first line."""
    child = start_subagent(root, run_command, "", command)
    await until(lambda: "\n" in (child.partial or ""))
    return child


def is_alive(pid):
    """A zombie is not."""
    try:
        os.kill(int(pid), 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{int(pid)}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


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
    assert error.message.endswith("\n50000\n\\x1b[31mno key")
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
        output = _pipes.Output(root, Keys(()), on_overflow=root.cancel)
        for _ in range(2000):
            output.take_stdout(b"x" * 100)
        beats = of_kind(seen, events.Progress)
        output.finish()
    sizes = [len(beat.partial) for beat in beats if beat.partial]
    assert len(beats) == 2000
    assert sum(sizes) < 15 * 200_000
    assert sizes[-1] > 0.9 * 200_000
    assert of_kind(seen, events.Progress)[-1].partial == "x" * 200_000


async def test_stderr_is_a_heartbeat_and_not_part_of_the_result():
    seen = []
    assert await run(sh("echo thinking >&2"), observers=[seen.append]) == ""
    assert [beat.partial for beat in of_kind(seen, events.Progress)] == [None]


async def test_a_program_that_falls_silent_times_out_with_its_partial_work():
    command = sh("echo $$; exec sleep 300")
    async with open_session(stale_after=0.02, first_heartbeat=60) as root:
        with pytest.raises(SubagentTimeoutError) as caught:
            await spawn_subagent(root, run_command, "", command)
    assert not is_alive(caught.value.partial)


@pytest.mark.parametrize("parent", ["wait", "trap '' TERM; wait", "kill -STOP $$"])
async def test_a_grandchild_that_ignores_term_is_gone_before_the_end_shows(parent, log):
    async with open_session() as root:
        child = await speaking(root, sh(f"{STUBBORN} {parent}"))
        alive = [is_alive(child.partial)]
        child.on_end(lambda: alive.append(is_alive(child.partial)))
        child.cancel()
    assert (alive, child.state, log.messages) == ([True, False], State.CANCELLED, [])


async def test_term_comes_first_and_last_words_of_any_length_are_kept(monkeypatch):
    monkeypatch.setattr(_command, "GRACE", 60)
    script = "trap 'seq 50000; exit' TERM; echo ready; while :; do sleep 0.01; done"
    async with open_session() as root:
        child = await speaking(root, sh(script))
        child.cancel()
    assert child.partial.split() == ["ready", *map(str, range(1, 50001))]


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("pipes", ["", ">/dev/null 2>&1"])
async def test_what_a_program_leaves_behind_is_ended(status, pipes):
    script = f"trap '' TERM; sleep 300 {pipes} & echo $!; exit {status}"
    async with open_session() as root:
        child = start_subagent(root, run_command, "", sh(script))
        with contextlib.suppress(CommandError):
            await child.result()
    assert child.state == ["completed", "failed"][status]
    assert not is_alive(child.partial)


async def test_a_child_may_finish_writing_just_after_the_program_exits(monkeypatch):
    monkeypatch.setattr(_command, "LINGER", 60)
    assert await run(sh("(sleep 0.05; echo late) &")) == "late\n"


async def test_one_that_leaves_the_group_is_not_reached_and_its_open_pipes_hold_nothing_up():
    code = "import subprocess as s; print(s.Popen(['sleep', '300'], start_new_session=True).pid)"
    pid = int(await run(python(code)))
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)


async def test_a_reader_that_is_stopped_takes_what_is_still_in_its_pipe():
    read_end, write_end = os.pipe()
    taken = []
    reader = _pipes.Reader(trio.lowlevel.FdStream(read_end), taken.append)
    os.write(write_end, b"last")
    reader.stop()
    await reader.run()
    os.close(write_end)
    assert taken == [b"last"]


async def test_a_cancel_during_the_spawn_ends_the_process(monkeypatch):
    spawned, cancelled = [], threading.Event()

    class SlowPopen(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            spawned.append(self)
            cancelled.wait(60)

    monkeypatch.setattr(subprocess, "Popen", SlowPopen)
    async with open_session() as root:
        child = start_subagent(root, run_command, "", ["sleep", "300"])
        await until(lambda: spawned)
        child.cancel()
        await trio.sleep(0.01)
        cancelled.set()
    assert (child.state, spawned[0].returncode) == (State.CANCELLED, -signal.SIGTERM)


def test_ctrl_c_ends_the_group_and_comes_out_as_itself(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    children = []

    async def interrupted():
        async with open_session() as root:
            children.append(await speaking(root, sh(f"{STUBBORN} wait")))
            signal.raise_signal(signal.SIGINT)
            await trio.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        trio.run(interrupted)
    assert not is_alive(children[0].partial)


async def test_no_end_leaves_a_descriptor_open():
    await run(["true"])
    before = len(os.listdir("/dev/fd"))
    for command in (["cat"], ["false"], ["no-such-agent"], sh("sleep 300 &")):
        with contextlib.suppress(CommandError):
            await run(command)
    async with open_session() as root:
        (await speaking(root, sh("echo; exec sleep 300"))).cancel()
    assert len(os.listdir("/dev/fd")) == before


def test_the_longest_grace_ends_before_the_default_warning():
    assert GRACES[0] + 9 * GRACES[1] < Config().stop_grace


@linux
async def test_as_the_reaper_of_orphans_we_leave_no_zombie():
    code = """
import ctypes, os, trio
from nursery_guard import open_session
from nursery_guard.commands import run_command
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # inherit orphans, as PID 1 does
async def main():
    async with open_session() as root:
        pid = await run_command(root, "", ["sh", "-c", "sleep 300 >&- 2>&- & echo $!"])
    print(os.path.exists(f"/proc/{int(pid)}"))
trio.run(main)
"""
    assert await run(python(code)) == "False\n"


@linux
async def test_a_zombie_that_nobody_reaps_does_not_hold_up_the_end(log):
    code = """
import os, time
read_end, write_end = os.pipe()
group = os.getpid()
if os.fork() == 0:  # it leaves the group, and never reaps its child, which joins it
    os.setpgid(0, 0)
    if (zombie := os.fork()) == 0:
        os.setpgid(0, group)
    else:
        os.waitid(os.P_PID, zombie, os.WEXITED | os.WNOWAIT)
        os.write(write_end, b"%d %d" % (os.getpid(), group))
        time.sleep(300)
    os._exit(0)
print(os.read(read_end, 99).decode())
"""
    neglectful, group = map(int, (await run(python(code))).split())
    try:
        os.killpg(group, 0)  # the zombie is still a member
    finally:
        os.kill(neglectful, signal.SIGKILL)
    assert log.messages == []


@pytest.mark.parametrize(
    ("depth", "inherited", "left"), [(5, "", 3), (2, "", 0), (5, "2", 1), (3, "9", 1), (5, "0", 0)]
)
async def test_a_command_is_told_the_levels_left_below_it(depth, inherited, left, monkeypatch):
    monkeypatch.setenv(VARIABLE, inherited)
    async with open_session(Limits(depth=depth)) as root:
        assert await spawn_subagent(root, run_command, "", ["printenv", VARIABLE]) == f"{left}\n"
        assert await start_monitor(root, run_command, "", ["printenv", VARIABLE]).result() == "0\n"


@pytest.mark.parametrize(("left", "depth"), [("0", 1), (" 2 ", 3), ("99", 7), ("", 7)])
async def test_the_depth_left_only_ever_lowers_a_configs_depth(left, depth, monkeypatch):
    monkeypatch.setenv(VARIABLE, left)
    async with attrs.evolve(Config(), limits=Limits(depth=7, breadth=2)).open_session() as root:
        assert root.limits == Limits(depth=depth, breadth=2)


@pytest.mark.parametrize("left", ["-1", "two", "1.5", "1_0", "²", "9" * 5000], ids=lambda s: s[:5])
def test_a_malformed_depth_left_is_a_clear_error(left, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv(VARIABLE, left)
    fault = f"{VARIABLE} must be an integer of at least 0, not"
    with pytest.raises(ConfigError, match=fault):
        Config().open_session()
    assert main(["demo", str(tmp_path)]) == 1
    assert fault in capsys.readouterr().err


async def test_a_nested_nursery_guard_is_bound_whatever_its_flags_say(tmp_path):
    (tmp_path / "a/b/c/d").mkdir(parents=True)
    demo = [sys.executable, "-m", "nursery_guard", "demo", str(tmp_path), "--depth", "10"]
    async with open_session(Limits(depth=3)) as root:
        shown = await spawn_subagent(root, run_command, "", demo)
    assert "Depth limit reached: you are at level 2 of 2" in shown


NESTED = """
import signal, sys, trio
from nursery_guard import DepthLimitError, spawn_subagent
from nursery_guard.commands import run_command
from nursery_guard.config import Config

async def main():
    async with Config().open_session() as root:
        def stop(*_, token=trio.lowlevel.current_trio_token()):
            token.run_sync_soon(root.cancel)
        signal.signal(signal.SIGTERM, stop)
        print("depth", root.limits.depth)
        try:
            command = sys.argv[1:] or sys.orig_argv
            print(await spawn_subagent(root, run_command, "", command), end="")
        except DepthLimitError:
            print("refused")
trio.run(main)
"""


async def test_a_program_that_runs_itself_stops_at_the_outermost_depth_limit():
    async with open_session(Limits(depth=3)) as root:
        shown = await spawn_subagent(root, run_command, "", python(NESTED))
    assert shown == "depth 2\ndepth 1\nrefused\n"


async def test_a_nested_supervisor_has_time_to_kill_its_own_stubborn_commands(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(
        _command, "GRACE_PER_LEVEL", 60
    )  # ours has a level left, and its own has none
    pid = tmp_path / "pid"
    stubborn = sh(f"exec >{shlex.quote(str(pid))}; {STUBBORN} wait")
    quick = "from nursery_guard.commands import _command; _command.GRACE = 0.2"
    async with open_session(Limits(depth=3)) as root:
        child = start_subagent(root, run_command, "", [*python(quick + NESTED), *stubborn])
        await until(lambda: pid.exists() and pid.read_text())
        child.cancel()
    assert not is_alive(pid.read_text())


@pytest.mark.parametrize("variable", ["SOME_API_KEY", "NAMED"])
async def test_a_key_that_a_program_prints_goes_no_further(variable, monkeypatch):
    monkeypatch.setenv(variable, "sk-0123456789abcdef")
    run, seen = functools.partial(run_command, api_key_envs=["NAMED"]), []
    async with open_session(observers=[seen.append]) as root:
        assert await spawn_subagent(root, run, "", sh(f"echo ${variable}")) == "[API key]\n"
        with pytest.raises(CommandError, match=r"\[API key\]"):
            await spawn_subagent(root, run, "", sh(f"echo ${variable} >&2; exit 1"))
    assert "sk-0123" not in repr(seen)
