"""What is particular to a process: its program, its output, its signals and its own children."""

import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import trio

from nursery_guard import Budget, Session, open_session, spawn_subagent, start_subagent
from nursery_guard._places.portals.home_calls import Placed
from nursery_guard._places.portals.process import InProcess
from nursery_guard.portals import PlacementError, SubagentLostError, in_process, in_thread
from tests.places.portals.far_code import spin
from tests.places.portals.places import first_partial, is_running, tree, wait_until_gone


async def test_a_closure_runs_in_a_process_whose_prints_go_to_our_output(capfd):
    word = "hello"

    def agent(portal):
        print(word, sys.stdin.read() or "with no input")
        os.write(2, b"raw bytes\n")
        return os.getpid(), portal.call(lambda _: os.getpid())

    async with tree() as root:
        far, home = await spawn_subagent(root, in_process(agent))
    assert (home, is_running(far)) == (os.getpid(), False)
    assert capfd.readouterr() == ("hello with no input\n", "raw bytes\n")


@pytest.mark.integration
async def test_a_process_collects_its_functions_garbage_and_runs_its_exit_handlers(capfd):
    def agent(portal):
        atexit.register(print, "at exit")
        return gc.isenabled()

    async with tree() as root:
        assert await spawn_subagent(root, in_process(agent))
    assert capfd.readouterr().out == "at exit\n"


@pytest.mark.parametrize(("seconds", "kind"), [(0, ValueError), (-1, ValueError), ("1", TypeError)])
def test_a_bad_silence_is_refused(seconds, kind):
    with pytest.raises(kind, match="max_silence"):
        in_process(spin, max_silence=seconds)


OUT_OF_THREADS = """
import threading, trio
from nursery_guard import open_session, start_subagent
from nursery_guard.portals import in_process

def spin(portal):
    portal.heartbeat("started")
    while True:
        pass

def refuse(thread):
    raise RuntimeError("can't start new thread")

async def main():
    async with open_session(stop_grace=0.01) as root:
        child = start_subagent(root, in_process(spin))
        while child.partial is None:
            await trio.sleep(0.01)
        threading.Thread.start = refuse
        root.cancel()
    print(child.state)

trio.run(main)
"""


@pytest.mark.integration
def test_running_out_of_threads_does_not_hang_an_abort():
    command = [sys.executable, "-c", OUT_OF_THREADS]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.stdout == "cancelled\n"
    assert "can't start new thread" in ran.stderr


async def test_a_process_that_cannot_start_fails_its_subagent(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    async with tree() as root:
        with pytest.raises(FileNotFoundError, match="no-python"):
            await spawn_subagent(root, in_process(spin))


@pytest.mark.integration
async def test_charges_sent_before_a_sudden_exit_count_even_if_a_fork_lives_on():
    def agent(portal):
        fork = os.fork()
        if not fork:
            time.sleep(1000)
        portal.heartbeat(fork)
        portal.charge(tokens=5)
        os._exit(7)

    async with tree() as root:
        child = start_subagent(root, in_process(agent))
        with pytest.raises(SubagentLostError, match="exited with status 7"):
            await child.result()
    assert root.statistics().subtree.tokens == 5
    wait_until_gone(child.partial)


@pytest.mark.integration
async def test_a_killed_process_leaves_no_process_that_it_started():
    def inner_tree(report):

        async def main():
            async with open_session() as root:
                child = start_subagent(root, in_process(spin))
                while child.partial is None:  # noqa: ASYNC110
                    await trio.sleep(0.01)
                report(child.partial)
                time.sleep(1000)  # noqa: ASYNC251

        trio.run(main)

    def agent(portal):
        program = subprocess.Popen(["sleep", "1000"])
        spawned = portal.start(spin)
        inner_tree(lambda pid: portal.heartbeat([os.getpid(), program.pid, pid]))
        spawned.wait()

    async with tree(stop_grace=0.1) as root:
        child = start_subagent(root, in_process(agent))
        pids = await first_partial(child)
        pids.append(await first_partial(child.session.children[0]))
        child.cancel()
    wait_until_gone(*pids)


@pytest.mark.integration
async def test_a_thread_that_outlives_the_function_does_not_hold_the_slot_for_ever():
    def agent(portal):

        threading.Thread(target=time.sleep, args=(1000,)).start()
        return os.getpid()

    async with tree(stop_grace=0.1) as root:
        assert not is_running(await spawn_subagent(root, in_process(agent)))


PROGRAM = """
import warnings
import os, re, signal, sys, time, trio
from nursery_guard import open_session, spawn_subagent
from nursery_guard.portals import in_process

class OwnError(Exception):
    pass

def fail(portal):
    raise OwnError

def polite(portal):
    try:
        if portal.depth == 2:
            portal.spawn(polite)
        print("ready", flush=True)
        while True:
            time.sleep(0.01)
            portal.heartbeat()
    finally:
        print("cleaned", portal.depth)

def hold_the_gil(portal):
    print(os.getpid(), flush=True)
    re.match("(a+)+b", "a" * 100)

def fork_at_home(portal):
    def fork(session):
        with warnings.catch_warnings(action="ignore"):  # about forking with threads
            pid = os.fork()
        if pid == 0:
            time.sleep(100)
            os._exit(0)
        return pid

    print(os.getpid(), portal.call(fork), flush=True)
    re.match("(a+)+b", "a" * 100)

async def main():
    async with open_session() as root:
        try:
            await spawn_subagent(root, in_process(globals()[sys.argv[1]]))
        except OwnError:
            print("caught")

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(main)
except KeyboardInterrupt:
    print("interrupted")
"""


def program(folder, function):
    """A script with no `__main__` guard, which leads a process group as at a terminal."""
    script = folder / "script.py"
    script.write_text(PROGRAM)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-W", "error", script, function]
    return subprocess.Popen(command, start_new_session=True, **pipes)


@pytest.mark.integration
def test_functions_and_classes_in_main_cross(tmp_path):
    with program(tmp_path, "fail") as home:
        assert home.communicate(timeout=60)[0] == "caught\n"


@pytest.mark.integration
def test_ctrl_c_at_a_terminal_unwinds_the_processes_from_the_bottom_up(tmp_path):
    with program(tmp_path, "polite") as home:
        assert home.stdout.readline() == "ready\n"
        os.killpg(home.pid, signal.SIGINT)
        output, _ = home.communicate(timeout=60)
    assert output.splitlines() == ["cleaned 3", "cleaned 2", "interrupted"]


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread must notice")
def test_when_home_dies_so_does_a_process_that_holds_the_gil(tmp_path):
    with program(tmp_path, "hold_the_gil") as home:
        pid = int(home.stdout.readline())
        time.sleep(0.2)
        home.kill()
    try:
        wait_until_gone(pid)
    except AssertionError:
        os.kill(pid, signal.SIGKILL)
        raise


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread must notice")
def test_a_fork_of_home_does_not_keep_a_process_alive(tmp_path):
    with program(tmp_path, "fork_at_home") as home:
        pid, fork = map(int, home.stdout.readline().split())
        home.kill()
    try:
        wait_until_gone(pid)
    except AssertionError:
        os.kill(pid, signal.SIGKILL)
        raise
    finally:
        os.kill(fork, signal.SIGKILL)


@pytest.mark.integration
def test_a_notebooks_function_runs_in_a_process_and_an_idle_cell_can_be_interrupted(tmp_path):
    from jupyter_client.manager import start_new_kernel

    def run(code, on_output=lambda: None):
        printed = []

        def take(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
                on_output()

        client.execute_interactive(code, output_hook=take, timeout=60)
        return "".join(printed)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(tmp_path))
        kernel, client = start_new_kernel()
    try:
        run("from nursery_guard import aio, portals; import asyncio")
        run("def double(portal, x): return factor * x\nfactor = 2")
        cell = "async with aio.open_session() as root:\n    print(await root.spawn({}))"
        assert run(cell.format("portals.in_process(double), 21")) == "42\n"

        run("async def idle(portal):\n    print('idle', flush=True); await asyncio.sleep(1000)")
        run(cell.format("idle"), on_output=lambda: (time.sleep(1), kernel.interrupt_kernel()))
        assert run("print(len(asyncio.all_tasks()) < 10, root.depth)") == "True 1\n"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.integration
async def test_a_function_that_never_finishes_loading_is_given_up():
    class Slow:
        def __reduce__(self):
            return time.sleep, (1000,)

    async with tree() as root:
        with pytest.raises(PlacementError, match="did not start within 3 s"):
            await spawn_subagent(root, Placed(InProcess(30, 3), spin), Slow())


@pytest.mark.integration
async def test_under_trio_there_a_block_holds_its_own_tasks_charges_and_not_a_siblings():
    async def agent(portal):
        inside, done = trio.Event(), trio.Event()

        async def sibling():
            await inside.wait()
            portal.charge(tokens=50)
            await portal.spawn(in_thread(lambda _: None))
            done.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(sibling)
            async with portal.enter(Session.expense, tokens=10):
                inside.set()
                await done.wait()
                portal.charge(tokens=3)
                return await portal.call(lambda home: home.budget.held.tokens)

    async with tree(budget=Budget(tokens=1000)) as root:
        assert await spawn_subagent(root, in_process(agent)) == 7
