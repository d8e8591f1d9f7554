"""Mixed trees with cancels at random moments keep every count exact.

The seed fixes the tree and the event at which the root is cancelled. Threads and processes add
an order of their own, so a failure may need several runs to show again.
"""

import asyncio
import collections
import random

import pytest

from nursery_guard import Budget, Capacity, Limits, State, aio, events
from nursery_guard.testing import assert_no_leaks
from tests.helpers import of_kind
from tests.places.portals.places import LONG, tree
from tests.places.portals.random_trees import Planned, grow, run_child

LOCAL = ["trio", "asyncio", "thread"]
slow = pytest.mark.integration
COUNTS = [10, pytest.param(100, marks=slow), pytest.param(600, marks=pytest.mark.long)]


class Trial:
    def __init__(self, seed, places, levels):
        rng = random.Random(seed)
        self.seed = seed
        self.nodes = [grow(rng, places, levels) for _ in range(2)]
        self.limits = Limits(tree=rng.choice([5, 100]), breadth=rng.choice([2, 8]))
        self.cancel_at = rng.choice([None, rng.randrange(2, 20 * levels)])
        self.trace = []
        self.root = None
        self.options = {
            "capacity": Capacity(total=rng.choice([1, 2])),
            "budget": Budget(tokens=10_000),
            "observers": [self.observe],
            "stop_grace": LONG,
        }

    def observe(self, event):
        self.trace.append(event)
        if len(self.trace) == self.cancel_at:
            self.root.cancel()

    def check(self, log):
        root = self.root
        assert_no_leaks(root)
        ended, spent = set(), collections.Counter()
        for event in self.trace:
            if isinstance(event, events.Ended):
                ended.add(event.session_id)
                assert event.state is not State.FAILED or "Planned" in event.error, event.error
            if isinstance(event, events.Charged):
                assert event.session_id not in ended, "a slot was released before its cleanup"
                spent[event.session_id] += event.usd - event.tokens
        assert not any(spent.values()), "a function began, and its last charge never came"
        admitted = of_kind(self.trace, events.Admitted)
        assert {event.session_id for event in admitted} == ended
        assert root.statistics().started <= self.limits.tree
        unplanned = [
            each for each in log.records if not isinstance((each.exc_info or [0, 0])[1], Planned)
        ]
        assert unplanned == [], log.text


async def under_trio(seeds, places, levels, log):
    for seed in seeds:
        print("seed", seed)
        trial = Trial(seed, places, levels)
        async with tree(trial.limits, **trial.options) as root:
            trial.root = root
            for node in trial.nodes:
                root.start_soon(run_child, root, node)
        trial.check(log)


@pytest.mark.parametrize("count", COUNTS)
async def test_under_trio(count, log):
    await under_trio(range(count), LOCAL, 3, log)


@pytest.mark.parametrize("count", COUNTS)
def test_under_an_asyncio_host(count, log):
    async def host(trial):
        async with asyncio.timeout(LONG), aio.open_session(trial.limits, **trial.options) as root:
            trial.root = await root.call(lambda session: session)
            await asyncio.gather(*(root.call(run_child, node) for node in trial.nodes))
        assert asyncio.current_task().cancelling() == 0

    for seed in range(1000, 1000 + count):
        print("seed", seed)
        trial = Trial(seed, LOCAL, 3)
        asyncio.run(host(trial))
        trial.check(log)


@slow
async def test_with_processes(log):
    await under_trio(range(25), [*LOCAL, "process", "process-trio"], 3, log)


@slow
@pytest.mark.ray
async def test_with_ray(cluster, log):
    await under_trio(range(10), [*LOCAL, "process", "ray", "ray"], 2, log)
