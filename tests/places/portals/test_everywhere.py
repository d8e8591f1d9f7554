"""What holds in every place."""

import contextlib
import traceback

import pytest
import trio
import trio.lowlevel

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    DeadlockError,
    DepthLimitError,
    Limits,
    Session,
    State,
    SubagentCancelledError,
    SubagentTimeoutError,
    TreeLimitError,
    Usage,
    current_session,
    events,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.portals import in_thread
from tests.helpers import of_kind
from tests.places.portals.far_code import cleanup, hang, nap, sleep
from tests.places.portals.places import everywhere, reaches, tree

pytestmark = everywhere


async def test_a_function_gets_its_portal_and_arguments_and_returns_a_value(place):
    async def agent(portal, a, b):
        return portal.id, portal.name, portal.model, portal.depth, a + b

    async with tree(id="root") as root:
        facts = await spawn_subagent(root, place(agent), 1, 2, model="m")
    assert facts == ("root.1", "agent", "m", 2, 3)


async def test_an_exception_fails_the_subagent_and_keeps_its_cause_and_traceback(place):
    async def culprit(portal):
        raise KeyError("lost") from OSError(2, "gone")

    async with tree() as root:
        with pytest.raises(KeyError, match="lost") as caught:
            await spawn_subagent(root, place(culprit))
    assert caught.value.__cause__.errno == 2
    assert "culprit" in [frame.name for frame in traceback.extract_tb(caught.tb)]


async def test_heartbeats_charges_and_calls_take_effect_in_order(place):
    async def agent(portal):
        seen = []
        for number in range(200):
            portal.heartbeat(number)
            portal.charge(tokens=number, model="m")
            if number % 50 == 0:
                seen.append(await portal.call(lambda home: home.statistics().own.tokens))
        return seen

    trace = []
    async with tree(observers=[trace.append]) as root:
        assert await spawn_subagent(root, place(agent)) == [0, 1275, 5050, 11325]
    assert [each.partial for each in of_kind(trace, events.Progress)] == list(range(200))
    assert [each.tokens for each in of_kind(trace, events.Charged)] == list(range(200))


async def test_a_bad_charge_or_option_raises_in_the_caller(place):
    async def agent(portal):
        for bad in ({"usd": -1}, {"usd": "1"}, {"tokens": 0.5}, {"model": ""}):
            with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
                portal.charge(**bad)
        with pytest.raises(TypeError, match="colour"):
            await portal.spawn(agent, colour="red")
        with pytest.raises(TypeError, match="must be a function"):
            await portal.call(3)
        with pytest.raises(TypeError, match="only a context manager"):
            async with portal.enter(lambda _: 3):
                pass

    async with tree() as root:
        await spawn_subagent(root, place(agent))
    assert root.statistics().subtree == Usage()


async def test_a_call_runs_plain_async_and_awaitable_returning_functions_at_home(place):
    async def at_home(session, a, *, fn):
        await trio.lowlevel.checkpoint()
        return current_session() is session, a + fn

    async def agent(portal):
        with pytest.raises(ZeroDivisionError):
            await portal.call(lambda _: 1 / 0)
        return (
            await portal.call(lambda session: session.id),
            await portal.call(at_home, 1, fn=2),
            await portal.call(lambda session: at_home(session, 3, fn=4)),
        )

    async with tree(id="root") as root:
        assert await spawn_subagent(root, place(agent)) == ("root.1", (True, 3), (True, 7))


async def test_one_permit_serves_a_tree_and_a_refusal_crosses_as_itself(place):
    def holders(session):
        return session.capacity.statistics().pools[None].holders

    async def agent(portal):
        assert await portal.call(holders) == (portal.id,)
        try:
            return await portal.spawn(agent)
        except DepthLimitError as refusal:
            return refusal.spawner_id, refusal.depth, refusal.retryable

    async with tree(Limits(depth=3), capacity=Capacity(total=1), id="root") as root:
        assert await spawn_subagent(root, place(agent)) == ("root.1.1", 3, False)


async def test_a_runaway_stops_at_exactly_the_tree_limit(place):
    async def runaway(portal):
        with contextlib.suppress(TreeLimitError):
            while True:
                await portal.spawn(in_thread(lambda _: None))

    async with tree(Limits(tree=7)) as root:
        await spawn_subagent(root, place(runaway))
    assert root.statistics().started == 7


async def test_a_handle_waits_cancels_and_gives_the_result(place):
    async def agent(portal):
        stuck = await portal.start(hang, name="stuck")
        quick = await portal.start(in_thread(lambda _, value: value), 42)
        stuck.cancel()
        await stuck.wait()
        with pytest.raises(SubagentCancelledError):
            await stuck.result()
        return stuck.id, stuck.name, await quick.result()

    async with tree(id="root") as root:
        assert await spawn_subagent(root, place(agent)) == ("root.1.1", "stuck", 42)


async def test_a_slot_is_released_only_after_cleanup_whose_charges_count(place, log):
    async def agent(portal):
        try:
            await hang(portal)
        finally:
            with cleanup():
                await nap(0.02)
                portal.charge(tokens=7)
                portal.heartbeat(await portal.call(lambda home: home.statistics().live))

    async with tree() as root:
        child = start_subagent(root, place(agent))
        await reaches(child, "hanging")
        child.cancel()
        await child.wait()
        assert (child.state, child.partial) == (State.CANCELLED, 1)
        assert root.statistics().subtree.tokens == 7
    assert log.records == []


async def test_a_cancel_unwinds_a_subtree_from_the_bottom_up_and_is_no_exception(place, log):
    async def agent(portal):
        try:
            if portal.depth == 3:
                await portal.call(lambda home: home.parent.heartbeat("deep"))
                await hang(portal)
            await portal.spawn(agent)
        except Exception:
            portal.charge(tokens=1000)
        finally:
            portal.charge(tokens=portal.depth)

    trace = []
    async with tree(observers=[trace.append]) as root:
        child = start_subagent(root, place(agent))
        await reaches(child, "deep")
        root.cancel()
    assert [each.tokens for each in of_kind(trace, events.Charged)] == [3, 2]
    assert log.records == []


async def test_a_loop_of_calls_that_all_take_effect_is_still_cancelled(place):
    async def agent(portal):
        while True:
            await portal.call(Session.heartbeat, "busy")

    async with tree(stop_grace=1000) as root:
        child = start_subagent(root, place(agent))
        await reaches(child, "busy")
        child.cancel()
    assert child.state is State.CANCELLED


async def test_a_cancelled_call_that_took_effect_returns(place):
    async def cancel_then_return(session):
        session.cancel()
        with trio.CancelScope(shield=True):
            await trio.sleep(0.02)
        return "done"

    async def agent(portal):
        portal.heartbeat(await portal.call(cancel_then_return))
        await hang(portal)

    async with tree() as root:
        child = start_subagent(root, place(agent))
    assert child.state is State.CANCELLED
    assert child.partial in ("done", "hanging")


async def test_silence_times_a_subagent_out_but_starting_up_does_not(place):
    async def agent(portal):
        await hang(portal)

    async with tree(stale_after=0.25) as root:
        with pytest.raises(SubagentTimeoutError, match="no sign of life") as caught:
            await spawn_subagent(root, place(agent))
    assert caught.value.partial == "hanging"


async def test_a_hard_budget_stops_a_spender(place):
    async def agent(portal):
        portal.charge(usd=1)
        await hang(portal)

    async with tree(budget=Budget(usd=1, hard=True)) as root:
        with pytest.raises(SubagentCancelledError, match="budget"):
            await spawn_subagent(root, place(agent))


@pytest.mark.parametrize("made_at_home", [False, True])
async def test_children_that_are_given_one_budget_share_it(place, made_at_home):
    async def agent(portal, budget):
        budget = budget or Budget(usd=2)
        with contextlib.suppress(BudgetExhaustedError):
            for _ in range(5):
                await portal.spawn(in_thread(lambda child: child.charge(usd=1)), budget=budget)
        return await portal.call(lambda _: budget.spent.usd)

    ours = Budget(usd=2) if made_at_home else None
    async with tree() as root:
        assert await spawn_subagent(root, place(agent), ours) == 2
    assert root.statistics().subtree.usd == 2
    assert ours is None or ours.used_up


async def test_only_the_charges_inside_a_block_draw_its_reservation_down(place):
    def held(session):
        return session.budget.held.tokens

    async def agent(portal):
        async with portal.enter(Session.reserve, tokens=100):
            portal.charge(tokens=30)
            async with portal.enter(Session.reserve, tokens=10):
                portal.charge(tokens=5)
            inside = await portal.call(held)
            with pytest.raises(BudgetExhaustedError):
                async with portal.enter(Session.reserve, tokens=950):
                    pass
        return inside, await portal.call(held)

    async with tree(budget=Budget(tokens=1000)) as root:
        inside, after = await spawn_subagent(root, place(agent))
    assert (inside, after) == (70, 0)


async def test_inside_an_expense_a_second_one_or_a_spawn_would_deadlock(place):
    async def agent(portal):
        leaf = in_thread(lambda _: "fine")
        async with portal.enter(Session.expense, tokens=10):
            with pytest.raises(DeadlockError):
                await portal.spawn(leaf)
            with pytest.raises(DeadlockError):
                async with portal.enter(Session.expense, tokens=10):
                    pass
        return await portal.spawn(leaf)

    async with tree(budget=Budget(tokens=1000)) as root:
        assert await spawn_subagent(root, place(agent)) == "fine"


async def test_a_manager_at_home_sees_the_blocks_exception_and_may_swallow_or_replace_it(place):
    @contextlib.asynccontextmanager
    async def translate(session):
        try:
            yield session.id
        except KeyError as error:
            raise ValueError(*error.args) from None

    async def agent(portal):
        async with portal.enter(lambda _: contextlib.suppress(KeyError)):
            raise KeyError
        with pytest.raises(ValueError, match=portal.id):
            async with portal.enter(translate) as value:
                raise KeyError(value)
        error = OSError()
        with pytest.raises(OSError) as caught:  # noqa: PT011
            async with portal.enter(translate):
                raise error
        return caught.value is error

    async with tree() as root:
        assert await spawn_subagent(root, place(agent))


async def test_a_manager_at_home_can_cancel_its_block(place):
    async def agent(portal):
        async with portal.enter(lambda _: trio.move_on_after(0.01)):
            await hang(portal)
        with pytest.raises(trio.TooSlowError):
            async with portal.enter(lambda _: trio.fail_after(0)):
                await hang(portal)
        return await portal.call(sleep, 0.001)

    async with tree() as root:
        assert await spawn_subagent(root, place(agent)) is None


async def test_a_cancel_leaves_a_block_open_until_the_far_code_has_left_it(place):
    async def agent(portal):
        async with portal.enter(Session.reserve, tokens=100):
            try:
                await hang(portal)
            finally:
                with cleanup():
                    await nap(0.02)
                    portal.charge(tokens=1)
                    portal.heartbeat(await portal.call(lambda home: home.budget.held.tokens))

    async with tree(budget=Budget(tokens=1000)) as root:
        child = start_subagent(root, place(agent))
        await reaches(child, "hanging")
        child.cancel()
    assert child.partial == 99


async def test_waiting_through_a_portal_gives_up_the_permit(place):
    async def agent(portal):
        async with portal.enter(Session.waiting):
            return await portal.call(lambda home: home.capacity.statistics().in_use)

    async with tree(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, place(agent)) == 0


async def test_a_subagent_that_is_cancelled_at_once_never_runs(place):
    async def agent(portal):
        portal.charge(tokens=1)

    async with tree() as root:
        start_subagent(root, place(agent)).cancel()
    assert root.statistics().subtree == Usage()
