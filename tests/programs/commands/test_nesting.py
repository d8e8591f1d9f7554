import shlex
import sys

import attrs
import pytest

from nursery_guard import (
    Limits,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._app.cli import main
from nursery_guard._programs.commands import command
from nursery_guard.commands import run_command
from nursery_guard.config import Config, ConfigError
from tests.programs.commands.programs import STUBBORN, VARIABLE, is_alive, linux, python, sh, until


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
        command, "GRACE_PER_LEVEL", 60
    )  # ours has a level left, and its own has none
    pid = tmp_path / "pid"
    stubborn = sh(f"exec >{shlex.quote(str(pid))}; {STUBBORN} wait")
    quick = "from nursery_guard._programs.commands import command; command.GRACE = 0.2"
    async with open_session(Limits(depth=3)) as root:
        child = start_subagent(root, run_command, "", [*python(quick + NESTED), *stubborn])
        await until(lambda: pid.exists() and pid.read_text())
        child.cancel()
    assert not is_alive(pid.read_text())


@linux
@pytest.mark.integration
async def test_the_depth_left_can_be_found_after_a_program_has_dropped_the_variable():
    code = (
        "from nursery_guard._programs.commands.guardian import *; print(depth_left_by_guardian())"
    )
    dropping = sh(f"env -i {shlex.join(python(code))}; true")
    async with open_session(Limits(depth=4)) as root:
        assert await spawn_subagent(root, run_command, "", dropping) == "2\n"
