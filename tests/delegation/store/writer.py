"""A process to kill: `python -m tests.delegation.store.writer FOLDER [COUNT]`.

It prints `ready`, then delegates, and prints the id of each delegation when its notice arrives.
"""

import itertools
import sys

import trio

from nursery_guard import Limits, open_session
from nursery_guard.agents import Agents, presets
from nursery_guard.delegations import Delegations
from nursery_guard.notices import inbox_of
from nursery_guard.store import Store
from tests.delegation.store.samples import AWKWARD


def open_store(folder):
    return Store(folder, project="project", session="session")


def partial_of(id):
    return f"notes of {id}\n" * 1_000


def result_of(id):
    return f"result of {id}{AWKWARD}" * 2_000


async def main(folder, count=None):
    send, receive = trio.open_memory_channel(1)

    async def run(session, prompt):
        id = await receive.receive()
        session.heartbeat(partial_of(id))
        await trio.sleep(0.001)
        return result_of(id)

    async with open_session(Limits(tree=None)) as root:
        delegations = Delegations(root, Agents(presets(run)), open_store(folder))
        print("ready", flush=True)
        for _ in itertools.count() if count is None else range(int(count)):
            send.send_nowait(await delegations.delegate(root, "explore", "work"))
            notice, _ = await inbox_of(root).receive()
            print(notice.task_id, flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
