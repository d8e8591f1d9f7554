"""What holds for a process and for a Ray actor alike: kills, deaths, silences and pickles."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time

import pytest

from nursery_guard import (
    Budget,
    Capacity,
    Session,
    SessionLocal,
    State,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.agents import Agent
from nursery_guard.loop import ModelLoop
from nursery_guard.portals import RemoteError, SubagentLostError, UnpicklableError, in_thread
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import ScriptedModel
from nursery_guard.tools import Toolset
from tests.helpers import of_kind
from tests.places.portals.far_code import hang, sleep, spin
from tests.places.portals.places import (
    first_partial,
    in_other_processes,
    tree,
    wait_until_gone,
)

pytestmark = in_other_processes


async def test_code_that_never_yields_is_killed_after_the_grace_period(place, log):
    async with tree(stop_grace=0.2, capacity=Capacity(total=1)) as root:
        child = start_subagent(root, place.put(spin))
        pid = await first_partial(child)
        root.cancel()
    assert (child.state, root.statistics().subtree.tokens) == (State.CANCELLED, 1)
    assert "did not stop within 0.2 s, and is killed" in log.text
    assert "_RemoteRunner" not in log.text
    wait_until_gone(pid)


async def test_a_parent_that_waits_for_a_stuck_child_still_gets_to_clean_up(place):
    def parent(portal):
        try:
            portal.spawn(spin)
        finally:
            time.sleep(0.1)
            portal.charge(tokens=10)

    trace = []
    async with tree(stop_grace=1.5, observers=[trace.append]) as root:
        child = start_subagent(root, place.put(parent))
        while not of_kind(trace, events.Charged):
            await sleep(root, 0.01)
        child.cancel()
    assert root.statistics().subtree.tokens == 11


async def test_a_death_fails_the_subagent_frees_all_that_it_held_and_is_not_retried(
    place, tmp_path
):
    def agent(portal):
        with open(tmp_path / "runs", "a") as runs:
            runs.write("once")
        portal.start(in_thread(lambda portal: portal.call(sleep)))
        with portal.enter(Session.reserve, tokens=10), portal.enter(Session.waiting):
            portal.heartbeat(os.getpid())
            portal.call(sleep)

    async with tree(budget=Budget(tokens=100), capacity=Capacity(total=2), id="r") as root:
        child = start_subagent(root, place.put(agent))
        os.kill(await first_partial(child), signal.SIGKILL)
        with pytest.raises(SubagentLostError, match=r"'agent' \(r\.1\) was lost"):
            await child.result()
        assert root.statistics().live == 0
    assert (tmp_path / "runs").read_text() == "once"


async def test_an_exit_there_does_not_end_home(place):
    async with tree() as root:
        with pytest.raises(SubagentLostError, match="SystemExit: 3"):
            await spawn_subagent(root, place.put(lambda _: sys.exit(3)))


async def test_a_sudden_death_loses_no_charge(place):
    def agent(portal):
        for _ in range(20):
            portal.charge(tokens=1)
        os.kill(os.getpid(), signal.SIGKILL)

    async with tree() as root:
        with pytest.raises(SubagentLostError):
            await spawn_subagent(root, place.put(agent))
    assert root.statistics().subtree.tokens == 20


async def test_a_frozen_far_end_is_given_up_and_killed(place):
    async with tree() as root:
        child = start_subagent(root, place.put(spin, max_silence=3))
        pid = await first_partial(child)
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(SubagentLostError, match="silent for 3 s"):
                await child.result()
        finally:
            if place.name == "ray":  # Ray's kill is a request, which it must be awake to hear
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
    wait_until_gone(pid)


async def test_a_far_end_gives_up_a_frozen_home_but_not_a_quiet_one(place):
    def agent(portal):
        time.sleep(4)
        spin(portal)

    async with tree() as root:
        child = start_subagent(root, place.put(agent, max_silence=3))
        wait_until_gone(await first_partial(child))  # this blocks trio
        why = "home had been silent for 3 s" if place.name == "process" else "actor is gone"
        with pytest.raises(SubagentLostError, match=why):
            await child.result()


async def test_a_reply_that_is_slow_to_load_is_not_silence_of_home(place):
    class SlowImport:
        def __reduce__(self):
            return time.sleep, (4,)

    def agent(portal):
        return portal.call(lambda _: SlowImport()), "still here"

    async with tree() as root:
        assert await spawn_subagent(root, place.put(agent, max_silence=3)) == (None, "still here")


async def test_asyncio_code_is_told_that_it_ran_under_trio(place):
    async def agent(portal):
        await asyncio.sleep(1)

    async with tree() as root:
        with pytest.raises(RuntimeError, match=r"ran under trio.*asyncio\.run"):
            await spawn_subagent(root, place.put(agent))


async def test_starting_up_is_throttling_and_a_cancel_then_needs_no_grace(place, log):
    trace = []
    async with tree(stop_grace=1000, observers=[trace.append]) as root:
        child = start_subagent(root, place(hang))
        while not of_kind(trace, events.Throttled):
            await sleep(root, 0)
        child.cancel()
    assert of_kind(trace, events.Throttled)[0].reason == "placement"
    assert (child.state, child.partial, log.records) == (State.CANCELLED, None, [])


async def test_what_cannot_be_sent_there_is_named(place):
    lock = threading.Lock()

    def agent(portal):
        return lock

    async with tree() as root:
        with pytest.raises(UnpicklableError, match=r"variable 'lock' of agent\(\) -> a lock"):
            await spawn_subagent(root, place.put(agent))
        with pytest.raises(UnpicklableError, match=r"argument .* 'guard' -> a lock"):
            await spawn_subagent(root, place.put(spin), {"guard": lock})
        with pytest.raises(UnpicklableError, match="a RootSession"):
            await spawn_subagent(root, place.put(spin), root)


async def test_what_cannot_cross_fails_one_call_and_the_link_carries_on(place):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def agent(portal):
        def attempt(fn, *args):
            try:
                fn(*args)
            except UnpicklableError as error:
                return str(error)

        with portal.enter(Session.expense) as expense:
            stand_in = attempt(getattr, expense, "charged")
        return [
            attempt(portal.heartbeat, threading.Lock()),
            attempt(portal.call, print, portal),
            attempt(portal.call, lambda _: (each for each in ())),
            attempt(portal.call, print, Unloadable()),
            attempt(portal.call, lambda _: Unloadable()),
            stand_in,
        ]

    async with tree() as root:
        errors = await spawn_subagent(root, place.put(agent))
        with pytest.raises(UnpicklableError, match=r"result cannot be pickled.* a lock"):
            await spawn_subagent(root, place.put(lambda _: threading.Lock()))
        with pytest.raises(UnpicklableError, match=r"function or argument could not be unpickled"):
            await spawn_subagent(root, place.put(spin), Unloadable())
    causes = [
        "a lock",
        "a BlockingPortal",
        "a generator",
        "not a number",
        "not a number",
        "Expense",
    ]
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 6


async def test_large_values_cross_both_ways_at_once(place):
    def agent(portal, data):
        portal.heartbeat(data)
        return portal.call(lambda _, data: data[::-1], data)

    data = os.urandom(5_000_000)
    async with tree() as root:
        assert await spawn_subagent(root, place.put(agent), data) == data[::-1]


async def test_an_exception_that_cannot_be_pickled_comes_as_its_traceback(place):
    def culprit(portal):
        raise ValueError("no luck", threading.Lock())

    async with tree() as root:
        with pytest.raises(RemoteError, match=r"(?s)in culprit.*ValueError: \('no luck'"):
            await spawn_subagent(root, place.put(culprit))


async def test_a_budget_in_use_crosses_as_itself_and_is_read_only_at_home(place):
    def agent(portal, budget):
        try:
            return budget.spent
        except AttributeError as error:
            return budget, str(error)

    async with tree(budget=Budget(usd=1)) as root:
        budget, advice = await spawn_subagent(root, place.put(agent), root.budget)
        with pytest.raises(UnpicklableError, match="process: a lock"):
            await spawn_subagent(root, place.put(agent), [root.budget, threading.Lock()])
    assert budget is root.budget
    assert "a Budget at home>, so use its 'spent' there" in advice


async def test_a_budget_made_there_is_a_stand_in_once_it_has_moved_home(place):
    def agent(portal):
        budget = Budget(usd=2)
        assert not budget.used_up
        portal.spawn(in_thread(lambda portal: portal.charge(usd=2)), budget=budget)
        for name in ("spent", "held", "used_up"):
            with pytest.raises(AttributeError, match=f"use its '{name}' there"):
                getattr(budget, name)
        return budget.usd, portal.call(lambda _: budget.spent.usd)

    async with tree() as root:
        assert await spawn_subagent(root, place.put(agent)) == (2, 2)


async def test_a_budget_that_a_tree_there_is_using_stays_there(place):
    async def agent(portal):
        async with open_session(budget=Budget(usd=2)) as inner:
            with pytest.raises(UnpicklableError, match="is using it"):
                await portal.call(lambda _, budget: None, inner.budget)
            inner.charge(usd=1)
        return inner.budget.spent.usd

    async with tree() as root:
        assert await spawn_subagent(root, place.put(agent)) == 1


async def test_a_capacity_is_the_one_at_home(place):
    def agent(portal, capacity):
        portal.call(lambda _: capacity.resize(total=3))
        return capacity

    capacity = Capacity(total=1)
    async with tree(capacity=capacity) as root:
        assert await spawn_subagent(root, place.put(agent), capacity) is capacity
    assert capacity.statistics().total == 3


async def test_a_quota_a_toolset_a_loop_and_a_slot_are_the_ones_at_home(place):
    async def helper(session, prompt):
        return f"{prompt} at depth {session.depth}"

    def agent(portal, run):
        with portal.enter(quota.request, "m"):
            portal.call(seen.set, portal.call(lambda _: id(quota)))
        with contextlib.suppress(TypeError):
            return seen.get(None)
        task = {"subagent_type": "helper", "description": "Help", "prompt": "Here"}
        result = portal.call(toolset.call, "task", task)
        return portal.call(seen.get), result.text, portal.call(run, "Go")

    seen, model = SessionLocal("seen"), ScriptedModel(["Done."])
    async with open_quota({"m": Rate(concurrent=1)}) as quota, tree() as root:
        toolset = Toolset(root, [Agent("helper", "Helps.", helper)])
        loop = ModelLoop(toolset, "acme/small", transport=model)
        quota_id, text, answer = await spawn_subagent(root, place.put(agent), loop.run)
    assert (quota_id, answer, len(model.requests)) == (id(quota), "Done.", 1)
    assert "Here at depth 3" in text


async def test_a_slot_that_was_made_there_is_refused_in_place_of_being_copied(place):
    async with tree() as root:
        with pytest.raises(UnpicklableError, match=r"a SessionLocal .*make it there"):
            await spawn_subagent(root, place.put(lambda it: it.call(SessionLocal("a").set, 1)))
