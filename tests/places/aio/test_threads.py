"""No thread outlives the last block, whatever blocking work the tree has done."""

import subprocess
import sys

from nursery_guard.testing import Call, ScriptedModel

# A program of its own, since here trio's cache may hold idle workers already, and would reuse them.
PROGRAM = """
import asyncio, sys, threading
from nursery_guard import aio
from nursery_guard.host import open_host
from nursery_guard.portals import in_process
from nursery_guard.quota import open_quota
from nursery_guard.trace import open_trace

async def in_another_process():
    async with aio.enter(open_trace("run.jsonl")) as trace:
        async with aio.open_session(observers=[trace]) as root:
            return await root.spawn(in_process(lambda portal: portal.depth))

async def under_a_stored_quota():
    async with aio.enter(open_quota({}, usd=1, store="quota.db")) as quota:
        async with aio.open_session() as root, root.enter(quota.request, "acme/big", usd=0.5):
            return root.depth

async def asking_a_named_host():
    host = open_host(model="acme/big", base_url=sys.argv[1], workspace=".", store="store")
    async with aio.enter(host) as host:
        return await aio.run(host.run, "Look around.")

for main in (in_another_process, under_a_stored_quota, asking_a_named_host):
    print(asyncio.run(main()), [thread.name for thread in threading.enumerate()])
"""


def test_processes_stores_files_and_host_names_leave_no_thread(tmp_path):
    model = ScriptedModel([Call("list_files", {}), "Done."])
    with model.serve() as url:
        command = [sys.executable, "-c", PROGRAM, url.replace("127.0.0.1", "localhost")]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert ran.stderr == ""
    assert ran.stdout.splitlines() == [f"{value} ['MainThread']" for value in (2, 1, "Done.")]
    assert "run.jsonl" in model.requests[-1].last
