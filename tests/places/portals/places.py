"""Every place behind one face, so that one set of tests serves all the links.

A test writes its far code once, as an async function of a portal. In a place for plain functions,
that code gets an adapter over the `BlockingPortal`, whose awaits block and never yield.
"""

import subprocess
import threading
import time
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

from nursery_guard import open_session
from nursery_guard.bridge import open_bridge
from nursery_guard.portals import in_process, in_thread, on_asyncio, on_ray
from nursery_guard.testing import assert_no_leaks
from tests.places.portals.far_code import as_plain

LONG = 120
"""Seconds. Only a test that is failing waits this long."""


@attrs.frozen
class Place:
    name: str
    put: object
    plain: bool
    remote: bool = False

    def __call__(self, body, **options):
        return self.put(as_plain(body) if self.plain else body, **options)


THREAD = Place("thread", in_thread, plain=True)
ASYNCIO = Place("asyncio", on_asyncio, plain=False)
PROCESS = Place("process", in_process, plain=True, remote=True)
PROCESS_TRIO = Place("process-trio", in_process, plain=False, remote=True)
RAY = Place("ray", on_ray, plain=True, remote=True)


def each_of(*places):
    """Run a test in each place. The cases on Ray need `.ci/checks/ray.sh`."""

    def case(place):
        marks = [pytest.mark.integration] * place.remote + [pytest.mark.ray] * (place is RAY)
        return pytest.param(place, id=place.name, marks=marks)

    return pytest.mark.parametrize("place", [case(place) for place in places])


everywhere = each_of(THREAD, ASYNCIO, PROCESS, PROCESS_TRIO, RAY)
in_other_processes = each_of(PROCESS, RAY)


@asynccontextmanager
async def tree(*args, **options):
    """A root that can use every place, and must leave nothing held."""
    with trio.fail_after(LONG):
        async with open_bridge(), open_session(*args, **options) as root:
            yield root
    assert_no_leaks(root)
    assert [each.name for each in threading.enumerate() if each.name.startswith("subagent")] == []


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.002)


async def reaches(child, partial):
    """Wait until the child's last heartbeat is this one."""
    await until(lambda: child.partial == partial or child.state.ended)
    if child.partial != partial:
        child.result_nowait()


async def first_partial(child):
    await until(lambda: child.partial is not None or child.state.ended)
    return child.partial if child.partial is not None else child.result_nowait()


def is_running(pid):
    """An orphan that has died may wait for ever to be reaped, so a zombie does not count."""
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


def wait_until_gone(*pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline, "a process is still running"
        time.sleep(0.02)
