"""Random trees of requests, 429s, pauses and cancels: no hang, no leak and no limit passed."""

import contextlib
import math
from collections import Counter

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    Limits,
    NurseryGuardError,
    Usage,
    open_session,
    start_subagent,
)
from nursery_guard._policy.quota.pools import gate_of
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard.events import LeaseChanged
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import assert_no_leaks, run_seeded
from tests.helpers import of_kind

one_of = lambda *choices: st.sampled_from(choices)  # noqa: E731
SECONDS = one_of(0, 1, 2, 5)
REQUESTS = st.fixed_dictionaries(
    {
        "model": one_of("acme/big", "acme/small", "other/big"),
        "gate": one_of("quota", "loop with quota", "loop"),
        "usd": one_of(0, 0.1, 0.7),
        "seconds": SECONDS,
        "patience": one_of(math.inf, math.inf, 0, 1, 3),
        "end": one_of("charge", "charge", "429", "pause", "fail", "nothing"),
    }
)


def agents(steps):
    return st.fixed_dictionaries(
        {
            "steps": st.lists(steps, min_size=1, max_size=4),
            "budget": one_of(None, None, (0.5, False), (0.5, True)),
            "timeout": one_of(None, None, 2, 10),
            "awaited": st.booleans(),
        }
    )


AGENTS = agents(st.recursive(REQUESTS, agents, max_leaves=6))
WORLDS = st.fixed_dictionaries(
    {
        "trees": st.lists(AGENTS, min_size=1, max_size=3),
        "rate": st.builds(
            Rate,
            concurrent=one_of(None, 1, 2),
            requests_per_minute=one_of(None, 20),
            tokens_per_minute=one_of(None, 3000),
            burst=one_of(1, 10),
            refund=st.booleans(),
        ),
        "cap": one_of(None, 1),
        "budget": one_of(None, (1, False), (1, True)),
        "total": one_of(None, 1, 2),
    }
)


class World:
    def __init__(self, plan, quota):
        self.plan, self.quota = plan, quota
        self.capacity = Capacity(total=plan["total"], providers={"acme": 1})
        self.budgets, self.roots, self.events = [], [], []
        self.shared_budget = self.budget(plan["budget"])
        self.in_flight, self.charged = Counter(), 0

    def budget(self, settings):
        if settings is not None:
            self.budgets.append(Budget(usd=settings[0], hard=settings[1]))
            return self.budgets[-1]
        return None

    async def tree(self, agent):
        async with open_session(
            Limits(depth=10),
            capacity=self.capacity,
            budget=self.shared_budget,
            observers=[self.events.append],
        ) as root:
            self.roots.append(root)
            await self.act(root, agent)

    async def act(self, session, agent):
        for step in agent["steps"]:
            if "model" in step:
                with trio.move_on_after(step["patience"]):
                    with contextlib.suppress(BudgetExhaustedError, ConnectionError):
                        await self.request(session, step)
                continue
            with contextlib.suppress(NurseryGuardError):
                options = {"budget": self.budget(step["budget"]), "timeout": step["timeout"]}
                child = start_subagent(session, self.act, step, model="acme/big", **options)
                if step["awaited"]:
                    await child.wait()

    async def request(self, session, step):
        model, uses_quota = step["model"], step["gate"] != "loop"
        place = QueuedRequest(session, model, [self.quota._gate] if uses_quota else [])
        if step["gate"] == "quota":
            lease = self.quota.request(session, model, usd=step["usd"], tokens=100)
        else:
            lease = place.attempt(lambda: Usage(step["usd"], 100), input_tokens=100)
        line = (model.partition("/")[0], uses_quota)
        async with lease:
            self.in_flight[line] += 1
            try:
                assert self.in_flight["acme", True] <= (self.plan["rate"].concurrent or math.inf)
                assert self.in_flight["acme", False] <= 1
                await trio.sleep(step["seconds"])
            finally:
                self.in_flight[line] -= 1
            if step["end"] == "charge":
                session.charge(usd=0.25, tokens=60)
                self.charged += 0.25 * uses_quota
            elif step["end"] == "429" and step["gate"] != "quota":
                place.rate_limited(None)
            elif step["end"] == "pause":
                self.quota.pause("acme", 2)
            elif step["end"] == "fail":
                raise ConnectionError


async def play(plan):
    async with open_quota({"acme": plan["rate"]}, usd=plan["cap"]) as quota:
        world = World(plan, quota)
        async with trio.open_nursery() as nursery:
            for agent in plan["trees"]:
                nursery.start_soon(world.tree, agent)
        for root in world.roots:
            assert_no_leaks(root, quota, *world.budgets)
    assert quota.statistics().spent == world.charged
    assert not gate_of(world.capacity).lines

    stories = {}
    for event in of_kind(world.events, LeaseChanged):
        stories.setdefault((event.session_id, event.number), []).append(event.lease)
    for story in stories.values():
        assert story in (["held", "free"], ["queued", "held", "free"], ["queued", "free"])
    errors = [getattr(event, "error", None) or "" for event in world.events]
    assert not [error for error in errors if error and not error.startswith("Subagent")]


@settings(max_examples=settings.default.max_examples // 2)
@given(WORLDS, st.integers(0, 1000))
def test_a_few_trees(plan, seed):
    run_seeded(play, plan, seed=seed)


@pytest.mark.long
@settings(max_examples=400)
@given(WORLDS, st.integers(0, 1000))
def test_many_trees(plan, seed):
    run_seeded(play, plan, seed=seed)
