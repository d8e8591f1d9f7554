"""Real processes, killed and side by side."""

import contextlib
import os
import random
import subprocess
import sys
import time

import pytest

from nursery_guard.store import Status
from tests.delegation.store.samples import ID
from tests.delegation.store.writer import open_store, partial_of, result_of
from tests.helpers import PROJECT

KILLS = 200 if os.environ.get("NURSERY_GUARD_LONG") == "1" else 3


@contextlib.contextmanager
def python(*args):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *args], cwd=PROJECT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def writer(*args):
    return python("-m", "tests.delegation.store.writer", *args)


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_loses_nothing_announced_and_tears_no_file(tmp_path, seed):
    with writer(tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        first = process.stdout.readline()
        time.sleep(random.Random(seed).uniform(0, 0.03))
        process.kill()
        announced = (first + process.stdout.read()).split()
    store = open_store(tmp_path)
    listing = store.list()
    assert listing.damaged == ()
    complete = {each.id for each in listing.delegations if each.status is Status.COMPLETE}
    assert complete >= set(announced) != set()
    for each in listing.delegations:
        body = store.read(each.id)[1]
        if each.id in complete:
            assert body == result_of(each.id)
        else:
            assert (each.status, each.partial) == (Status.INTERRUPTED, True)
            assert body in ("", partial_of(each.id))
    store.write_plan("the next write sweeps")
    assert list(store.path.glob("*.tmp")) == []


@pytest.mark.integration
def test_two_processes_write_to_one_folder_while_a_third_lists(tmp_path):
    store = open_store(tmp_path)
    with writer(tmp_path, "20") as one, writer(tmp_path, "20") as two:
        while one.poll() is None or two.poll() is None:
            listing = store.list()
            assert listing.damaged == ()
            assert Status.INTERRUPTED not in {each.status for each in listing.delegations}
            time.sleep(0.001)
        assert one.returncode == two.returncode == 0
        announced = one.stdout.read().split()[1:] + two.stdout.read().split()[1:]
    assert len(announced) == 40
    assert sorted(each.id for each in store.list().delegations) == sorted(announced)
    assert all(store.read(id)[1] == result_of(id) for id in announced)


FORKER = """
import os, sys
from tests.delegation.store.samples import running
from tests.delegation.store.writer import open_store

open_store(sys.argv[1]).create(running(), "so far")
if not os.fork():
    print("forked", flush=True)
sys.stdin.read()
"""


def test_work_runs_as_long_as_its_process_lives_whatever_it_forked(tmp_path):
    store = open_store(tmp_path)
    with python("-c", FORKER, tmp_path) as process:
        assert process.stdout.readline() == "forked\n"
        assert store.read(ID)[0].status is Status.RUNNING
        with pytest.raises(FileExistsError):
            store.create(store.read(ID)[0])
        process.kill()
        process.wait()
        delegation, body = store.read(ID)  # the fork lives on, until its input is closed
    assert (delegation.status, delegation.partial, body) == (Status.INTERRUPTED, True, "so far")
