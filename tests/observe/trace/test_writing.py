"""The file, and disks that are full, slow or hung."""

import errno
import math
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
import trio

from nursery_guard import Limits, events, open_session, spawn_subagent, start_subagent
from nursery_guard._observe.trace import file as _file
from nursery_guard._observe.trace import writing
from nursery_guard._observe.trace.trace_reading import Parser
from nursery_guard.trace import EventsLost, open_trace, read_trace
from tests.helpers import scheduled, sleep
from tests.observe.trace import feed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(writing, "WRITE_EVERY", 0.005)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(writing, "CLOSE_WITHIN", 0.05)


class Disk:
    """Takes `room` more bytes and is then full. A write hangs while `awake` is clear."""

    def __init__(self):
        self.room, self.refusals, self.awake = 1 << 40, 0, threading.Event()
        self.awake.set()

    def write(self, data):
        self.awake.wait()
        if not self.room:
            self.refusals += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        taken = data[: self.room]
        self.room -= len(taken)
        return taken


@pytest.fixture
def disk(monkeypatch):
    disk, write = Disk(), _file.File.write
    monkeypatch.setattr(_file.File, "write", lambda file, data: write(file, disk.write(data)))
    yield disk
    disk.awake.set()


def beats(times):
    return [events.Progress(session_id="r", time=time) for time in times]


def tell(trace, times):
    for event in beats(times):
        trace(event)


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110 (a file has no event to wait for)
            await trio.sleep(0.002)


@pytest.mark.parametrize("before", [None, 0o666])
async def test_the_file_is_replaced_and_private(path, before):
    if before:
        path.write_text("an older and longer file\n" * 99)
        path.chmod(before)
    async with open_trace(path) as trace:
        tell(trace, [1])
    assert (list(read_trace(path)), path.stat().st_mode & 0o777) == (beats([1]), 0o600)


@pytest.mark.parametrize(("name", "error"), [("a/b", FileNotFoundError), ("", IsADirectoryError)])
async def test_a_path_that_cannot_be_opened_fails_on_entry(tmp_path, name, error):
    with pytest.raises(error) as caught:
        async with open_trace(tmp_path / name):
            pytest.fail("the body ran")
    assert caught.value.filename == str(tmp_path / name)


async def test_cancelled_on_entry_it_leaves_the_old_file(path):
    path.write_text("old")
    with trio.move_on_after(0):
        async with open_trace(path):
            pass
    assert path.read_text() == "old"


def test_content_must_be_a_bool(path):
    with pytest.raises(TypeError, match="content"):
        open_trace(path, content="no")


async def test_rows_reach_the_file_while_it_is_open(path):
    async with open_trace(path) as trace:
        tell(trace, [1])
        await until(lambda: list(read_trace(path)) == beats([1]))


@scheduled(count=1)
async def test_opening_and_closing_take_no_virtual_time(path):
    async with open_trace(path) as trace:
        tell(trace, [1])
    assert trio.current_time() == 0


async def test_a_burst_loses_nothing_and_leaves_no_thread_or_descriptor(path, log):
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    limits = Limits(breadth=None, tree=None)
    async with open_trace(path) as trace, open_session(limits, observers=[trace]) as root:
        for _ in range(2000):
            start_subagent(root, sleep, 0)
    assert (trace.lost, log.messages) == (0, [])
    assert path.read_text().count('"ended"') == 2000
    assert set(threading.enumerate()) <= threads
    assert set(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("error", [KeyError(), KeyboardInterrupt()], ids=repr)
async def test_an_exception_leaves_as_itself_after_the_last_row(path, error):
    with trio.CancelScope() as scope, pytest.raises(type(error)) as caught:  # noqa: PT012
        async with open_trace(path) as trace, open_session(observers=[trace]):
            scope.cancel()
            raise error
    assert caught.value is error
    assert type(list(read_trace(path))[-1]) is events.Closed


async def test_a_full_disk_costs_the_tree_nothing_and_is_reported_once(log):
    seen = []
    async with (
        open_trace("/dev/full") as trace,
        open_session(observers=[trace, seen.append]) as root,
    ):
        assert await spawn_subagent(root, sleep, 0, "done") == "done"
    assert trace.lost == len(seen)
    why = os.strerror(errno.ENOSPC)
    assert log.messages == [f"the trace /dev/full lost {len(seen)} of its events: {why}"]


async def test_a_disk_that_recovers_has_no_torn_line_and_a_row_for_the_gap(
    path, disk, log, monkeypatch
):
    monkeypatch.setattr(writing, "MAX_QUEUED", 1000)
    disk.room = 50
    async with open_trace(path) as trace:
        tell(trace, [0])
        await until(lambda: disk.refusals)
        tell(trace, range(1, 100))
        lost = trace.lost
        disk.room = 1 << 40
        await until(lambda: "events_lost" in path.read_text())
        tell(trace, [100])
    assert 80 < lost == trace.lost < 99
    gap = EventsLost(session_id="", time=99, count=lost)
    assert list(read_trace(path)) == [*beats(range(100 - lost)), gap, *beats([100])]
    assert len(log.messages) == 1


async def test_a_disk_that_stays_full_counts_exactly_what_it_lacks(path, disk, monkeypatch):
    monkeypatch.setattr(writing, "MAX_QUEUED", 1000)
    disk.room = 250
    async with open_trace(path) as trace:
        tell(trace, range(100))
    assert (list(read_trace(path)), trace.lost) == (beats([0, 1]), 98)


@pytest.mark.parametrize("how", ["return", "cancel", "ctrl-c"])
def test_a_hung_disk_does_not_hold_up_the_way_out(path, disk, impatient, log, how):
    async def main():
        with trio.CancelScope() as scope:
            async with open_trace(path) as trace:
                tell(trace, range(3))
                if how == "cancel":
                    scope.cancel()
                elif how == "ctrl-c":
                    trace._thread.join = lambda _: signal.raise_signal(signal.SIGINT)
            return "return"
        return "cancel"

    disk.awake.clear()
    try:
        ending = trio.run(main)
    except KeyboardInterrupt:
        ending = "ctrl-c"
    why = "they were not written fast enough"
    assert (ending, log.messages) == (how, [f"the trace {path} lost 3 of its events: {why}"])


async def test_a_fifo_that_nobody_opens_loses_everything(path, log):
    os.mkfifo(path)
    async with open_trace(path) as trace:
        tell(trace, range(3))
    assert log.messages == [f"the trace {path} lost 3 of its events: nobody read it"]


async def test_a_fifo_whose_reader_comes_late_and_stalls_gets_what_fits(path, impatient):
    os.mkfifo(path)
    async with open_trace(path) as trace:
        tell(trace, range(2000))
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        await trio.lowlevel.wait_readable(reader)
    await until(lambda: not trace._thread.is_alive())
    read = feed(Parser(path), os.read(reader, 1 << 20))
    os.close(reader)
    assert read == beats(range(len(read)))
    assert 0 < 2000 - len(read) <= trace.lost


async def test_an_event_that_has_no_valid_row_is_counted_and_the_rest_are_written(path, log):
    async with open_trace(path) as trace:
        tell(trace, [1, math.nan])
    assert list(read_trace(path)) == [*beats([1]), EventsLost(session_id="", time=1, count=1)]
    assert "a Progress has no valid row" in log.text


async def test_events_after_the_close_are_counted(path):
    async with open_trace(path) as trace:
        pass
    tell(trace, [1])
    assert (trace.lost, path.read_text()) == (1, "")


@pytest.mark.parametrize("kind", ["log", "socket"])
def test_dev_stderr_is_added_to_whatever_it_is(path, kind):
    code = """if True:
        import trio, nursery_guard.trace
        async def main():
            async with nursery_guard.trace.open_trace("/dev/stderr") as trace:
                trace(nursery_guard.events.Progress(session_id="r", time=1))
        trio.run(main)
    """
    ours, theirs = socket.socketpair()
    with ours, theirs, path.open("wb", buffering=0) as file:
        file.write(b"earlier\n")
        theirs.send(b"earlier\n")
        stderr = file if kind == "log" else theirs
        subprocess.run([sys.executable, "-c", code], stderr=stderr, check=True)
        earlier, rows = (path.read_bytes() if kind == "log" else ours.recv(999)).split(b"\n", 1)
    assert (earlier, feed(Parser(path), rows)) == (b"earlier", beats([1]))
