# ruff: noqa: ASYNC220, ASYNC240
import contextlib
import functools
import os
import shlex
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import trio

from nursery_guard import (
    State,
    SubagentTimeoutError,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._programs.commands import command as _command
from nursery_guard._programs.commands import guardian as _guardian
from nursery_guard._programs.commands import pipes as _pipes
from nursery_guard.commands import CommandError, run_coding_agent, run_command
from nursery_guard.config import Config
from tests.ctrl_c import interrupt_everywhere
from tests.programs.commands.programs import (
    GRACES,
    STUBBORN,
    is_alive,
    linux,
    python,
    run,
    sh,
    speaking,
    until,
)

DEAF = shlex.quote("trap '' TERM; echo $$; exec sleep 300")
ESCAPES = {
    "a session": f"setsid sh -c {DEAF} & wait",
    "a double fork": f"(setsid sh -c {DEAF} &); exec sleep 300",
    "sessions in sessions": "trap '' TERM; setsid sh -c "
    + shlex.quote(f"setsid sh -c {DEAF} & wait")
    + " & wait",
}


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


@linux
async def test_a_daemon_that_a_program_leaves_behind_is_ended_too():
    assert not is_alive(await run(sh("setsid sleep 300 & echo $!")))


@linux
@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
async def test_a_cancel_reaches_a_descendant_wherever_it_has_gone(escape):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        async with open_session() as root:
            neighbour = await speaking(root, sh(escape))
            child = await speaking(root, sh(escape))
            child.cancel()
            await child.wait()
            alive = [is_alive(pid) for pid in (child.partial, neighbour.partial, bystander.pid)]
            neighbour.cancel()
    assert alive == [False, True, True]


@linux
async def test_an_orphan_in_a_session_of_its_own_gets_term_before_kill(monkeypatch):
    monkeypatch.setattr(_command, "GRACE", 60)
    orphan = "trap 'echo tidied; exit' TERM; echo ready; while :; do sleep 0.01; done"
    async with open_session() as root:
        child = await speaking(root, sh(f"setsid sh -c {shlex.quote(orphan)} & wait"))
        child.cancel()
    assert child.partial == "ready\ntidied\n"


SUPERVISOR = """
import os, sys, trio
from nursery_guard import events, open_session
from nursery_guard._programs.commands import command as _command
from nursery_guard.commands import run_command

def show(event):
    if isinstance(event, events.Progress) and event.partial:
        if os.fork() == 0:  # as multiprocessing does, with a copy of every descriptor
            os._exit(len(os.read(0, 1)))
        print(event.partial, flush=True)

async def main():
    async with open_session(observers=[show]) as root:
        await run_command(root, "", sys.argv[1:])
_command.GRACE = 300
trio.run(main)
"""


@linux
@pytest.mark.parametrize("fork", ["os.fork()", "1"], ids=["forked", "alone"])
@pytest.mark.integration
async def test_nothing_survives_the_supervisors_sigkill(fork):
    command = [*python(SUPERVISOR.replace("os.fork()", fork)), *sh(ESCAPES["sessions in sessions"])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        pid = supervisor.stdout.readline()
        assert is_alive(pid)
        supervisor.kill()
        await until(lambda: not is_alive(pid))


@pytest.mark.parametrize("already_stopping", [False, True])
async def test_a_hurry_cuts_the_grace_short(already_stopping, monkeypatch):
    monkeypatch.setattr(_command, "GRACE", 300)
    monkeypatch.setattr(_guardian, "SHORT_GRACE", 0.01)
    async with open_session() as root:
        child = await speaking(root, sh(f"{STUBBORN} wait"))
        if already_stopping:
            child.cancel()
            await trio.sleep(0.05)
        _guardian.hurry_commands(root)
        await trio.sleep(0.05 * (not already_stopping))
        assert is_alive(child.partial)
        child.cancel()
        await until(lambda: child.state.ended)
    assert not is_alive(child.partial)


@pytest.mark.parametrize(("number", "ended_by"), [(signal.SIGTERM, 15), (signal.SIGKILL, 9)])
async def test_a_program_does_not_outlive_its_guardian(number, ended_by):
    async with open_session() as root:
        child = await speaking(root, sh("echo $PPID $$; exec sleep 300"))
        guardian, program = map(int, child.partial.split())
        os.kill(guardian, number)
        with pytest.raises(CommandError, match=f"ended by signal {ended_by}"):
            await child.result()
    await until(lambda: not is_alive(program))


async def test_where_orphans_cannot_be_adopted_the_group_is_still_ended(monkeypatch, tmp_path):
    script = tmp_path / "guardian.py"
    script.write_text(Path(_guardian._SCRIPT).read_text().replace('!= "linux"', '!= "none"'))
    monkeypatch.setattr(_guardian, "_SCRIPT", str(script))
    async with open_session() as root:
        child = await speaking(root, sh("trap '' TERM; echo $$; exec sleep 300"))
        child.cancel()
    assert not is_alive(child.partial)


async def test_a_command_does_not_queue_behind_the_users_threads():
    pool = trio.to_thread.current_default_thread_limiter()
    pool.total_tokens = 1
    async with pool:
        assert await run(["echo", "hi"]) == "hi\n"


async def test_a_reader_that_is_stopped_takes_what_is_still_in_its_pipe():
    read_end, write_end = os.pipe()
    taken = []
    reader = _pipes.PipeReader(trio.lowlevel.FdStream(read_end), taken.append)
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
    assert (child.state, spawned[0].returncode) == (State.CANCELLED, 0)  # it leaves last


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
    neglectful, _ = (await run(python(code))).split()
    assert (is_alive(neglectful), log.messages) == (False, [])


@pytest.mark.integration
@pytest.mark.parametrize("fn", [run_command, run_coding_agent])
def test_ctrl_c_at_any_call_leaves_no_process_and_no_descriptor(fn, tmp_path, monkeypatch):
    # The seeded runner would take a wait for a real process to be a deadlock.
    monkeypatch.setattr("tests.ctrl_c.run_seeded", lambda main, seed: trio.run(main))
    monkeypatch.setattr(_command, "GRACE", 0)
    pids = tmp_path / "pids"
    (rows := tmp_path / "rows").write_text(
        '{"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}}\n'
        '{"type": "turn.completed"}\n'
    )
    command = sh(f"trap '' TERM; sleep 300 >&- 2>&- & echo $PPID $! >>{pids}; cat {rows}")
    options = {} if fn is run_command else {"cli": "codex"}
    pids.touch()
    descriptors = len(os.listdir("/dev/fd"))

    async def scenario(facts):
        async with open_session() as root:
            await spawn_subagent(root, functools.partial(fn, command=command, **options), "go")

    def check(facts):
        assert not any(map(is_alive, pids.read_text().split()[-2:]))
        assert len(os.listdir("/dev/fd")) == descriptors

    assert interrupt_everywhere(scenario, check, every=4) > 50
