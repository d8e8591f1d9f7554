"""What a spawn and a cancel cost in each place, beside that place's bare primitive.

A spawn runs a function that does nothing, from the call to its result. A cancel stops one that is
waiting, from the cancel until it has ended. Subagents run one at a time, so each figure is a
latency in wall time, with every switch between threads in it. Their parent is trio code.

A parent that is elsewhere too must ask through its portal, which doubles the switches. The third
table has that, beside the same switches written by hand with no portal. The last runs many at once.

The bare process and the bare actor import nursery_guard, as any subagent's must. Ray is measured
only under `.ci/checks/ray.sh benchmark`, which seals it off from the network.
"""

import asyncio
import contextlib
import functools
import queue
import subprocess
import sys
import threading
import time

import trio

from benchmarks import _far_code
from benchmarks._measure import medians, table
from nursery_guard import Limits, aio, open_session, spawn_subagent, start_subagent
from nursery_guard.bridge import open_bridge
from nursery_guard.portals import in_process, in_thread, on_asyncio, on_ray
from tests.places.portals import sealed_ray

LIMITS = Limits(breadth=1000, live=None, tree=None)
LIGHT, HEAVY = 200, 1
"""How many subagents one sample has, in this process and in others."""


class Stopwatch:
    def __init__(self):
        self.laps = []

    @contextlib.contextmanager
    def lap(self):
        start = time.perf_counter()
        yield
        self.laps.append(time.perf_counter() - start)

    def mean(self):
        return sum(self.laps) / len(self.laps)


def case(run, fn, *args):
    """A case whose function takes a stopwatch, and is run by `trio.run` or its like."""

    def measure():
        watch = Stopwatch()
        run(fn, watch, *args)
        return watch.mean()

    return measure


def plainly(fn, *args):
    fn(*args)


def asyncio_run(fn, *args):
    asyncio.run(fn(*args))


# Subagents


async def nothing(session):
    pass


async def trio_wait(session):
    session.heartbeat("waiting")
    await trio.sleep_forever()


async def spawns(watch, fn, count):
    async with open_session(LIMITS) as root:
        for _ in range(count):
            with watch.lap():
                await spawn_subagent(root, fn)


async def cancels(watch, fn, count):
    async with open_session(LIMITS) as root:
        for _ in range(count):
            child = start_subagent(root, fn)
            while child.partial is None and not child.state.ended:  # noqa: ASYNC110
                await trio.sleep(0.0002)
            await trio.sleep(0.0002)
            with watch.lap():
                child.cancel()
                await child.wait()


async def asyncio_wait(portal):
    portal.heartbeat("waiting")
    await asyncio.Future()


async def bridged(watch, fn, *args):
    async with open_bridge():
        await fn(watch, *args)


async def aio_spawns(watch):
    async with aio.open_session(LIMITS) as root:
        for _ in range(LIGHT):
            with watch.lap():
                await root.spawn(nothing)


async def thread_spawns(watch):
    def parent(portal):
        for _ in range(LIGHT):
            with watch.lap():
                portal.spawn(_far_code.nothing)

    async with open_session(LIMITS) as root:
        await spawn_subagent(root, in_thread(parent))


async def crowd(watch, fn):
    async with open_session(LIMITS) as root:
        with watch.lap():
            async with trio.open_nursery() as nursery:
                for _ in range(LIGHT):
                    nursery.start_soon(spawn_subagent, root, fn)


async def aio_crowd(watch):
    async with aio.open_session(LIMITS) as root:
        with watch.lap():
            await asyncio.gather(*(root.spawn(nothing) for _ in range(LIGHT)))


# Bare primitives


async def bare_trio(watch, cancel):
    for _ in range(LIGHT):
        with contextlib.ExitStack() as timing:
            if not cancel:
                timing.enter_context(watch.lap())
            async with trio.open_nursery() as nursery:
                if cancel:
                    nursery.start_soon(trio.sleep_forever)
                    await trio.lowlevel.checkpoint()
                    timing.enter_context(watch.lap())
                    nursery.cancel_scope.cancel()
                else:
                    nursery.start_soon(nothing, None)


async def bare_task_spawns(watch):
    for _ in range(LIGHT):
        with watch.lap():
            await asyncio.create_task(nothing(None))


async def bare_task_cancels(watch):
    for _ in range(LIGHT):
        task = asyncio.create_task(asyncio.sleep(1000))
        await asyncio.sleep(0)
        with watch.lap(), contextlib.suppress(asyncio.CancelledError):
            task.cancel()
            await task


async def aio_spawns_by_hand(watch):
    """The least that `aio_spawns` could cost: it carries no cancel, no error and no context."""
    loop, ready = asyncio.get_running_loop(), queue.SimpleQueue()

    async def home():
        async with open_session(LIMITS) as root, trio.open_nursery() as nursery:
            ready.put((trio.lowlevel.current_trio_token(), root, nursery))
            await trio.sleep_forever()

    async def spawn(reply):
        loop.call_soon_threadsafe(reply.set_result, await spawn_subagent(root, subagent))

    async def subagent(session):
        done = trio.Event()
        loop.call_soon_threadsafe(loop.create_task, body(done))
        await done.wait()

    async def body(done):
        token.run_sync_soon(done.set)

    thread = threading.Thread(target=trio.run, args=(home,))
    thread.start()
    token, root, nursery = ready.get()
    for _ in range(LIGHT):
        with watch.lap():
            reply = loop.create_future()
            token.run_sync_soon(nursery.start_soon, spawn, reply)
            await reply
    token.run_sync_soon(nursery.cancel_scope.cancel)
    thread.join()


def bare_thread_spawns(watch):
    for _ in range(LIGHT):
        with watch.lap():
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()


def bare_thread_cancels(watch):
    for _ in range(LIGHT):
        stop = threading.Event()
        thread = threading.Thread(target=stop.wait)
        thread.start()
        with watch.lap():
            stop.set()
            thread.join()


def bare_process_spawn(watch):
    with watch.lap():
        subprocess.run([sys.executable, "-c", "import nursery_guard"], check=True)


def bare_process_cancel(watch):
    """It is asked to stop, by the end of its input, and so exits as cleanly as a subagent's."""
    command = [
        sys.executable,
        "-c",
        "import nursery_guard, sys; print(flush=True); sys.stdin.read()",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with watch.lap():
            process.stdin.close()
            process.wait()


@functools.cache
def bare_actor_class():
    import ray

    @ray.remote(num_cpus=0)
    class Bare:
        def load(self):
            import nursery_guard  # noqa: F401

    return Bare


def end_actor(actor):
    import ray

    ray.kill(actor)
    with contextlib.suppress(ray.exceptions.RayActorError):
        while True:
            ray.get(actor.load.remote())


def bare_actor(watch, cancel):
    import ray

    with contextlib.ExitStack() as timing:
        if not cancel:
            timing.enter_context(watch.lap())
        actor = bare_actor_class().remote()
        ray.get(actor.load.remote())
        if cancel:
            timing.enter_context(watch.lap())
        end_actor(actor)


# The tables


def far_cases(put, count):
    return (
        case(trio.run, spawns, put(_far_code.nothing), count),
        case(trio.run, cancels, put(_far_code.wait), count),
    )


def measure(places, rounds):
    """Each place has four cases: a spawn and a cancel, then the bare ones."""
    cases = {(name, n): each for name, four in places.items() for n, each in enumerate(four)}
    seconds = medians(cases, rounds)
    return {name: [seconds[name, n] for n in range(4)] for name in places}


def against_trio(title, cases, spawns_in_a_lap):
    seconds = medians(cases, rounds=9)
    table(
        [title, "µs each", "of a trio subagent"],
        [
            [name, f"{each / spawns_in_a_lap * 1e6:,.0f}", f"{each / seconds['trio']:.1f}"]
            for name, each in seconds.items()
        ],
    )


def main():
    light = {
        "trio": (
            case(trio.run, spawns, nothing, LIGHT),
            case(trio.run, cancels, trio_wait, LIGHT),
            case(trio.run, bare_trio, False),
            case(trio.run, bare_trio, True),
        ),
        "asyncio": (
            case(trio.run, bridged, spawns, on_asyncio(nothing), LIGHT),
            case(trio.run, bridged, cancels, on_asyncio(asyncio_wait), LIGHT),
            case(asyncio_run, bare_task_spawns),
            case(asyncio_run, bare_task_cancels),
        ),
        "thread": (
            *far_cases(in_thread, LIGHT),
            case(plainly, bare_thread_spawns),
            case(plainly, bare_thread_cancels),
        ),
    }
    process = (
        *far_cases(in_process, HEAVY),
        case(plainly, bare_process_spawn),
        case(plainly, bare_process_cancel),
    )
    results = measure(light, rounds=9) | measure({"process": process}, rounds=7)
    if sealed_ray.is_sealed():
        with sealed_ray.cluster(num_cpus=1):
            actor = (
                *far_cases(on_ray, HEAVY),
                case(plainly, bare_actor, False),
                case(plainly, bare_actor, True),
            )
            results |= measure({"Ray actor": actor}, rounds=5)

    for column, action in enumerate(["spawn", "cancel"]):
        rows = []
        for name, seconds in results.items():
            ours, bare = seconds[column], seconds[column + 2]
            ratios = f"{ours / bare:.2f}", f"{ours / results['trio'][column]:,.1f}"
            rows.append([name, f"{ours * 1e6:,.0f}", f"{bare * 1e6:,.0f}", *ratios])
        table([f"One {action}", "µs", "bare µs", "of bare", "of a trio subagent"], rows)

    through_portals = {
        "trio": case(trio.run, spawns, nothing, LIGHT),
        "asyncio, from an asyncio host": case(asyncio_run, aio_spawns),
        "the same, by hand": case(asyncio_run, aio_spawns_by_hand),
        "thread, from a thread": case(trio.run, thread_spawns),
    }
    against_trio("One spawn through a portal", through_portals, spawns_in_a_lap=1)

    crowds = {
        "trio": case(trio.run, crowd, nothing),
        "asyncio, from an asyncio host": case(asyncio_run, aio_crowd),
        "thread": case(trio.run, crowd, in_thread(_far_code.nothing)),
    }
    against_trio(f"{LIGHT} spawns at once", crowds, spawns_in_a_lap=LIGHT)
