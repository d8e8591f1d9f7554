"""What is particular to Ray. All but the first tests need `.ci/checks/ray.sh`.

There is one node only, so a lost node is played by freezing all of that node's own processes.
"""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from nursery_guard import (
    Capacity,
    Limits,
    TreeLimitError,
    events,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._places.portals.ray import OnRay
from nursery_guard.portals import (
    PlacementError,
    SubagentLostError,
    in_process,
    in_thread,
    on_asyncio,
    on_ray,
)
from tests.helpers import PROJECT, of_kind
from tests.places.portals import sealed_ray
from tests.places.portals.far_code import as_plain, hang, sleep, spin
from tests.places.portals.places import first_partial, tree, until, wait_until_gone


@pytest.mark.parametrize("option", ["max_restarts", "max_task_retries", "lifetime", "name"])
def test_an_option_that_would_outlast_or_repeat_a_run_is_refused(option):
    with pytest.raises(ValueError, match=f"does not take {option}"):
        OnRay(1, 1, {option: 1})


def test_these_tests_refuse_to_start_ray_where_it_could_reach_out(monkeypatch):
    monkeypatch.setattr(sealed_ray.socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="sealed"), sealed_ray.cluster():
        pass


def free(resource):
    import ray

    return ray.available_resources().get(resource, 0)


@pytest.mark.integration
@pytest.mark.ray
async def test_a_mixed_runaway_stops_at_exactly_its_limit_on_one_permit(cluster):
    async def runaway(portal):
        portal.charge(tokens=1)
        places = [on_ray, in_process, on_asyncio, lambda fn: in_thread(as_plain(fn))]
        with contextlib.suppress(TreeLimitError):
            while portal.depth < 5:
                await portal.spawn(places[portal.depth - 1](runaway))

    limits = Limits(tree=20, depth=5)
    async with tree(limits, capacity=Capacity(total=1)) as root:
        await spawn_subagent(root, on_ray(runaway))
    assert (root.statistics().started, root.statistics().subtree.tokens) == (20, 20)


@pytest.mark.integration
@pytest.mark.ray
async def test_a_parent_that_holds_the_last_gpu_gets_an_error_and_no_hang(cluster):
    def parent(portal):
        try:
            portal.spawn(spin, stale_after=1)
        except PlacementError as error:
            return str(error)

    placed = on_ray(parent, resources={"gpu_like": 1}, placement_timeout=15)
    async with tree() as root:
        assert "did not start within 15 s. Ray has no room" in await spawn_subagent(root, placed)
        await until(lambda: free("gpu_like") == 1)


@pytest.mark.integration
@pytest.mark.ray
async def test_waiting_for_a_resource_is_not_silence(cluster):
    scarce, trace = {"resources": {"gpu_like": 1}}, []
    async with tree(observers=[trace.append]) as root:
        first = start_subagent(root, on_ray(hang, **scarce))
        await first_partial(first)
        second = start_subagent(root, on_ray(lambda _: "placed", **scarce), stale_after=1)
        await sleep(root, 2)
        first.cancel()
        assert await second.result() == "placed"
    assert {event.reason for event in of_kind(trace, events.Throttled)} == {"placement"}


@pytest.mark.integration
@pytest.mark.ray
async def test_a_bad_option_fails_the_subagent_with_rays_own_words(cluster):
    async with tree() as root:
        with pytest.raises(ValueError, match="num_gpu"):
            await spawn_subagent(root, on_ray(spin, num_gpu=1))


@pytest.mark.integration
@pytest.mark.ray
async def test_a_frozen_node_fails_its_subagent_and_frees_the_subtree(cluster):
    def agent(portal):
        portal.start(in_thread(lambda portal: portal.call(sleep)))
        portal.heartbeat([os.getpid(), os.getppid()])  # the worker, and its node's raylet
        portal.call(sleep)

    async with tree(capacity=Capacity(total=2)) as root:
        child = start_subagent(root, on_ray(agent, max_silence=3))
        node = await first_partial(child)
        for pid in node:
            os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(SubagentLostError, match="silent"):
                await child.result()
            assert root.statistics().live == 0
        finally:
            for pid in node:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
    wait_until_gone(node[0])


DRIVER = """
import trio
from nursery_guard import open_session, spawn_subagent, start_subagent
from nursery_guard.portals import on_ray
from tests.places.portals import far_code, sealed_ray

async def main(started):
    async with open_session() as root:
        if not started:
            return await spawn_subagent(root, on_ray(print))
        child = start_subagent(root, on_ray(far_code.spin))
        while child.partial is None:
            await trio.sleep(0.01)
        print(child.partial, flush=True)

sealed_ray.require_sealed()
try:
    trio.run(main, False)
except RuntimeError as error:
    print(error, flush=True)
with sealed_ray.cluster(num_cpus=1):
    trio.run(main, True)
"""


@pytest.mark.integration
@pytest.mark.ray
def test_a_driver_must_start_ray_itself_and_its_death_ends_its_actors():
    sealed_ray.require_sealed()
    command = [sys.executable, "-c", DRIVER]
    with subprocess.Popen(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert "call ray.init() first" in driver.stdout.readline()
            actor = int(driver.stdout.readline())
        finally:
            driver.kill()
    wait_until_gone(actor)
