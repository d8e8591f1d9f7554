import contextlib

import pytest
import trio

from nursery_guard import (
    DepthLimitError,
    Limits,
    SpawnRefusedError,
    SubagentCancelledError,
    SubagentConcurrencyError,
    TreeLimitError,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.testing import assert_no_leaks
from tests.helpers import forever, scheduled, sleep


def refusal_of(start, *args, **options):
    with pytest.raises(SpawnRefusedError) as caught:
        start(*args, **options)
    return caught.value


@scheduled
async def test_25_simultaneous_spawns_at_breadth_8_admit_exactly_8():
    outcomes = []

    async def attempt(root):
        try:
            outcomes.append(await spawn_subagent(root, sleep, 1, "ran"))
        except SubagentConcurrencyError as error:
            outcomes.append((error.running, error.limit))

    async with open_session(Limits(breadth=8)) as root, trio.open_nursery() as nursery:
        for _ in range(25):
            nursery.start_soon(attempt, root)
    assert outcomes == [(8, 8)] * 17 + ["ran"] * 8


@scheduled
async def test_an_unread_result_holds_no_slot():
    async with open_session(Limits(breadth=1)) as root:
        unread = []
        for number in range(5):
            unread.append(start_subagent(root, sleep, 1, number))
            await trio.sleep(2)
            assert root.statistics().running == 0
        assert [await child.result() for child in unread] == [0, 1, 2, 3, 4]


async def runaway(session, ran):
    ran.append(session.id)
    try:
        for _ in range(5):
            with contextlib.suppress(SpawnRefusedError):
                start_subagent(session, runaway, ran)
        await trio.sleep(1)
    finally:
        with contextlib.suppress(SpawnRefusedError):
            start_subagent(session, runaway, ran)


@scheduled
async def test_a_runaway_stops_at_exactly_the_tree_limit():
    ran = []
    async with open_session(Limits(tree=57, depth=10)) as root:
        start_subagent(root, runaway, ran)
    assert len(ran) == len(set(ran)) == root.statistics().started == 57
    assert_no_leaks(root)


@scheduled
async def test_a_runaway_starts_nothing_after_a_root_cancel_even_from_cleanup():
    ran = []
    async with open_session(Limits(tree=None, depth=10)) as root:
        start_subagent(root, runaway, ran)
        while len(ran) < 20:
            await trio.lowlevel.checkpoint()
        root.cancel()
        before = list(ran)
    assert ran == before
    assert root.statistics().started == len(ran)
    assert_no_leaks(root)


@scheduled
async def test_parents_that_retry_only_what_is_retryable_finish():
    async def parent(session):
        await trio.sleep(1)
        while True:
            try:
                return await spawn_subagent(session, sleep, 1, "delegated")
            except SpawnRefusedError as error:
                if not error.retryable:
                    return await sleep(session, 1, "did it myself")

    async with open_session(Limits(live=2)) as root:
        parents = [start_subagent(root, parent) for _ in range(2)]
        assert [await each.result() for each in parents] == ["did it myself"] * 2


@scheduled
async def test_a_loop_of_retries_lets_the_slot_come_free():
    async def two_steps(session):
        await trio.lowlevel.checkpoint()

    async with open_session(Limits(breadth=1)) as root:
        start_subagent(root, two_steps)
        for _ in range(20):
            with contextlib.suppress(SubagentConcurrencyError):
                await spawn_subagent(root, two_steps)
                break
    assert root.statistics().started == 2


@scheduled
async def test_gates_run_in_order_and_a_refusal_changes_nothing():
    async with open_session(id="r") as root:
        start_subagent(root, sleep)
        before = root.statistics()
        limits = {"depth": 1, "tree": 1, "breadth": 1, "live": 1}
        for gate in tuple(limits):
            root.set_limits(Limits(**limits))
            error = refusal_of(start_subagent, root, sleep)
            assert (error.gate, error.spawner_id, error.limit) == (gate, "r", 1)
            assert root.statistics() == before
            del limits[gate]
        root.set_limits(Limits())
        assert start_subagent(root, sleep).id == "r.2"


@scheduled(count=1)
async def test_refusals_tell_a_model_what_to_do():
    async with open_session(Limits(breadth=None)) as root:
        first, *_ = [start_subagent(root, forever) for _ in range(3)]
        monitor, _ = [start_monitor(root, forever) for _ in range(2)]

        def refuse(spawner=root, start=start_subagent, **limits):
            root.set_limits(Limits(**limits))
            error = refusal_of(start, spawner, sleep)
            assert error.spawner_id == spawner.id
            return error

        error = refuse(first.session, depth=1)
        assert (type(error), error.depth, error.retryable) == (DepthLimitError, 2, False)
        assert error.message == (
            "Depth limit reached: you are at level 2 of 1, and no level may be added. "
            "Waiting will not help. Do this work yourself."
        )
        assert "level 2 of 5, and a monitor is always the last level. " in str(
            refuse(monitor.session)
        )
        error = refuse(tree=2)
        assert (type(error), error.started, error.retryable) == (TreeLimitError, 3, False)
        assert error.message == (
            "Tree limit reached: 3 of 2 subagents have been started, and finished ones still "
            "count. Waiting will not help. Do the remaining work yourself."
        )
        error = refuse(breadth=2)
        assert (type(error), error.running, error.retryable) == (SubagentConcurrencyError, 3, True)
        assert error.message == (
            "Breadth limit reached: you have 3 of 2 subagents running. "
            "Wait for one of yours to finish and try again, or do this work yourself."
        )
        assert refuse(live=2).retryable
        error = refuse(first.session, live=2)
        assert error.retryable is False
        assert error.message == (
            "Live limit reached: 3 of 2 subagents are running in the whole tree. "
            "None of them is yours, so waiting will not help. Do this work yourself."
        )
        error = refuse(first.session, start_monitor, monitors=1)
        assert (error.gate, error.retryable) == ("monitors", True)
        assert error.message == (
            "Monitor limit reached: 2 of 1 monitors are running in the whole tree. "
            "Wait for one to end, or stop one that you no longer need, then try again."
        )
        root.cancel()


@scheduled
async def test_a_childs_uncaught_refusal_names_the_child():
    async with open_session(Limits(depth=2), id="r") as root:
        with pytest.raises(DepthLimitError) as caught:
            await spawn_subagent(root, spawn_subagent, sleep)
    assert caught.value.spawner_id == "r.1"


@scheduled
async def test_lowering_a_limit_stops_nobody():
    async with open_session() as root:
        children = [start_subagent(root, sleep, 1, "ok") for _ in range(3)]
        root.set_limits(Limits(breadth=1, tree=1, depth=1))
        assert children[0].session.limits.breadth == 1
        assert [await child.result() for child in children] == ["ok"] * 3


@scheduled
async def test_reset_started_voids_refunds_from_the_old_count():
    async with open_session(Limits(tree=1)) as root:
        for _ in range(2):
            old = start_subagent(root, sleep)
            root.reset_started()
            old.cancel()
            with pytest.raises(SubagentCancelledError):
                await old.result()
            assert root.statistics().started == 0
        new = start_subagent(root, sleep)
        new.cancel()
        await new.wait()
        assert root.statistics().started == 0


@scheduled
async def test_a_grant_takes_that_spawner_past_that_gate_once():
    async with open_session(Limits(breadth=1, monitors=1)) as root:
        child = start_subagent(root, sleep)
        start_subagent(child.session, sleep)
        start_monitor(root, forever)
        grant = root.grant(refusal_of(start_subagent, root, sleep))

        refusal_of(start_subagent, child.session, sleep, grant=grant)
        refusal_of(start_monitor, root, sleep, grant=grant)
        async with open_session(Limits(breadth=1), id=root.id) as twin:
            start_subagent(twin, sleep, 0)
            refusal_of(start_subagent, twin, sleep, grant=grant)
        start_subagent(root, sleep, grant=grant)
        refusal_of(start_subagent, root, sleep, grant=grant)

        grant = root.grant(refusal_of(start_monitor, root, sleep))
        start_monitor(root, forever, grant=grant)
        refusal_of(start_monitor, root, sleep, grant=grant)


@scheduled
async def test_a_grant_survives_a_refusal_at_another_gate():
    async with open_session(Limits(breadth=1, live=1)) as root:
        start_subagent(root, sleep)
        breadth = refusal_of(start_subagent, root, sleep)
        grant = root.grant(breadth)
        live = refusal_of(start_subagent, root, sleep, grant=grant)
        assert live.gate == "live"
        await spawn_subagent(root, sleep, 0, grant=root.grant(breadth, live))
        root.set_limits(Limits(breadth=1))
        start_subagent(root, sleep, grant=grant)


@scheduled(count=1)
async def test_only_a_concurrency_refusal_can_be_granted():
    async with open_session(Limits(depth=1)) as root:
        with pytest.raises(ValueError, match="concurrency limit, not for depth"):
            root.grant(refusal_of(start_subagent, root, sleep))


@scheduled(count=1)
async def test_misuse_names_the_argument_and_costs_nothing():
    async with open_session() as root:
        ended = start_monitor(root, sleep)
        await ended.wait()
        for name, call in [
            ("parent", lambda: start_subagent(None, sleep)),
            ("fn", lambda: start_subagent(root, "sleep")),
            ("name", lambda: start_subagent(root, sleep, name=1)),
            ("model", lambda: start_subagent(root, sleep, model=1)),
            ("grant", lambda: start_subagent(root, sleep, grant=True)),
            ("fn", lambda: root.start_soon(None)),
            ("fn", lambda: root.observe(None).__enter__()),
            ("refusal", lambda: root.grant("please")),
            ("fn", lambda: ended.on_end(None)),
            ("model", lambda: root.charge(1, model=1)),
            ("capacity", lambda: open_session(capacity=5)),
            ("budget", lambda: open_session(budget=5)),
            ("limits", lambda: root.set_limits({"breadth": 1})),
            ("limits", lambda: open_session(8)),
            ("id", lambda: open_session(id=1)),
            ("stop_grace", lambda: open_session(stop_grace="5")),
            ("each of observers", lambda: open_session(observers=[1])),
        ]:
            with pytest.raises(TypeError, match=f"^{name} must be"):
                call()
        assert root.statistics().started == 0
    with pytest.raises(ValueError, match="id must not be empty"):
        open_session(id="")
    with pytest.raises(ValueError, match="stop_grace"):
        open_session(stop_grace=float("nan"))


@scheduled(count=1)
async def test_a_live_refusal_is_retryable_with_a_single_subagent_of_ones_own():
    async with open_session(Limits(live=1)) as root:
        start_subagent(root, sleep)
        assert refusal_of(start_subagent, root, sleep).retryable


@scheduled(count=1)
async def test_a_monitor_gives_back_its_own_slot_and_no_other():
    async with open_session(Limits(monitors=None)) as root:
        start_subagent(root, sleep, 5)
        short, *_ = [start_monitor(root, sleep, seconds) for seconds in (1, 9, 9, 9)]
        await short.wait()
        stats = root.statistics()
        assert (stats.monitors, stats.running, stats.live) == (3, 1, 1)
