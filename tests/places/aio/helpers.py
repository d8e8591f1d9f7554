import asyncio
import functools
import threading


def on_asyncio_run(test):
    """Run an async test under `asyncio.run`. It must leave no task, thread or factory behind."""

    async def checked(fixtures):
        async with asyncio.timeout(60):
            await test(**fixtures)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert asyncio.get_running_loop().get_task_factory() is None
        assert asyncio.current_task().cancelling() == 0
        await asyncio.sleep(0.001)  # a stray cancel would land here

    @functools.wraps(test)
    def run(**fixtures):
        before = set(threading.enumerate())
        asyncio.run(checked(fixtures))
        assert set(threading.enumerate()) <= before

    return run


class Hang:
    """A subagent that never ends, and whose cleanup takes a moment."""

    def __init__(self):
        self.started, self.cleaned = asyncio.Event(), False

    async def __call__(self, portal=None):
        try:
            self.started.set()
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0.01)
            self.cleaned = True
