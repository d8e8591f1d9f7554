"""Real processes that share `concurrent=2` and a dollar, at five cents a request."""

import itertools
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import PROJECT

pytestmark = pytest.mark.integration


@pytest.fixture
def start():
    def start(store, count=1, *, subagents=3, seconds=0.15, lease=30, skews=(0,)):
        """They all open the store at the same moment."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        for skew in itertools.islice(itertools.cycle(skews), count):
            arguments = map(str, [store, subagents, seconds, lease, skew])
            command = [
                sys.executable,
                "-W",
                "error",
                "-m",
                "tests.policy.quota.spender",
                *arguments,
            ]
            started.append(subprocess.Popen(command, cwd=PROJECT, text=True, **pipes))
        for process in started[-count:]:
            assert process.stdout.readline() == "ready\n"
        for process in started[-count:]:
            process.stdin.close()
        return started[-count:]

    started = []
    yield start
    for process in started:
        with process:
            process.kill()


def finish(processes):
    """When each request began, the most in flight at once, and what each process logged."""
    changes, logs = [], []
    for process in processes:
        assert process.wait(90) == 0, process.stderr.read()
        changes += [(float(at), word) for word, at in map(str.split, process.stdout)]
        logs.append(process.stderr.read())
    changes.sort()
    in_flight = itertools.accumulate(1 if word == "began" else -1 for _, word in changes)
    return [at for at, word in changes if word == "began"], max(in_flight, default=0), logs


def test_four_make_exactly_twenty_requests_two_at_a_time_and_a_rerun_makes_none(store, start):
    began, peak, logs = finish(start(store, 4))
    assert (len(began), peak, logs) == (20, 2, [""] * 4)
    assert finish(start(store)) == ([], 0, [""])


def test_machines_need_not_agree_on_the_time(server, start):
    began, peak, _ = finish(start(server.url, 4, skews=[0, 86_400, -3600, 45]))
    assert (len(began), peak) == (20, 2)


def test_a_killed_holders_leases_come_back_within_the_lease(store, start):
    [holder] = start(store, seconds=1000, lease=3)
    assert [holder.stdout.readline()[:5] for _ in range(2)] == ["began"] * 2
    heirs = start(store, seconds=0.05)
    time.sleep(0.5)
    holder.kill()
    killed_at = time.monotonic()
    began, peak, _ = finish(heirs)
    assert killed_at < began[0] < killed_at + 3.5
    assert (len(began), peak) == (20, 2)


def test_a_rerun_after_a_crash_does_not_start_from_zero(store, start):
    [crashing] = start(store, subagents=1, seconds=0.4, lease=1)
    for _ in range(7):  # three whole requests, and the start of the fourth
        crashing.stdout.readline()
    crashing.kill()
    assert len(finish(start(store, seconds=0.01))[0]) == 17


def test_ctrl_c_gives_the_leases_back_at_once(store, start):
    [holder] = start(store, seconds=1000, lease=1000)
    holder.stdout.readline()
    holder.send_signal(signal.SIGINT)
    assert holder.wait(30) == -signal.SIGINT
    assert len(finish(start(store, seconds=0.01))[0]) == 20


@pytest.mark.parametrize(("keep_data", "lease"), [(True, 30), (True, 1), (False, 30)])
def test_requests_sit_out_a_restart_with_one_warning(server, start, keep_data, lease):
    processes = start(server.url, 4, seconds=0.4, lease=lease)
    time.sleep(2.5)
    server.kill()
    down_at = time.monotonic()
    time.sleep(2)
    up_at = time.monotonic()
    server.start(keep_data=keep_data)

    began, peak, logs = finish(processes)
    assert (len(began), peak) == (20, 2)
    assert began[0] < down_at < up_at < began[-1]
    assert not [at for at in began if down_at + 0.5 < at < up_at]
    for log in logs:
        assert log.startswith("WARNING nursery_guard requests will wait"), log
        assert len(log.splitlines()) == 1, log
        assert "s3cret" not in log
