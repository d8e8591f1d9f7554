"""The obvious supervisor: one semaphore for the whole tree."""

import trio


class NaiveSupervisor:
    def __init__(self, cap):
        self.semaphore = trio.Semaphore(cap)

    async def spawn(self, parent, fn, *args):
        async with self.semaphore:
            return await fn(parent, *args)


async def two_parents(spawn, root):
    """Two L2 parents meet at a barrier, and then each waits for an L3 child."""
    arrived, barrier, finished = [], trio.Event(), []

    async def child(session):
        finished.append("L3")

    async def parent(session):
        arrived.append(session)
        if len(arrived) == 2:
            barrier.set()
        await barrier.wait()
        await spawn(session, child)
        finished.append("L2")

    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(spawn, root, parent)
    return sorted(finished)
