"""The spending of a tree that is opened inside a session counts upward."""

import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import trio
import trio.testing

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Limits,
    SubagentCancelledError,
    Usage,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._util.enclosure import already_told, far_session
from nursery_guard.events import Charged, Opened, Refused, Throttled
from tests.helpers import forever, of_kind, scheduled


async def pay(session):
    session.charge(usd=1, tokens=10, model="a/b")


async def spend_in_a_tree(**options):
    async with open_session(**options) as inner:
        with pytest.raises(BudgetExhaustedError) as caught:  # noqa: PT012
            for _ in range(40):
                await spawn_subagent(inner, pay, budget=options.get("budget"))
    return caught.value


def charges(events):
    return [(each.session_id, each.model, each.usd) for each in of_kind(events, Charged)]


@pytest.mark.parametrize("again", [False, True])
@scheduled
async def test_the_enclosing_budget_counts_each_charge_once_and_refuses(again):
    budget = Budget(usd=3)

    async def lead(session):
        return await spend_in_a_tree(budget=budget if again else None)

    async with open_session(Limits(tree=1), id="r", budget=budget) as root:
        child = start_subagent(root, lead)
    refusal = child.result_nowait()
    assert "3 of 3 dollars in the enclosing tree's budget" in refusal.message
    assert refusal.budget_of == "r"
    assert budget.spent == root.statistics().subtree == Usage(3, 30)
    assert child.session.statistics().subtree == Usage(3, 30)
    assert child.session.statistics().own == Usage()


@scheduled
async def test_an_inner_budget_refuses_first_and_is_named():
    outer, own = Budget(usd=9), Budget(usd=2)
    async with open_session(budget=outer):
        refusal = await spend_in_a_tree(budget=own)
    assert "2 of 2 dollars in the whole tree's budget" in refusal.message
    assert outer.spent.usd == own.spent.usd == 2


@scheduled
async def test_a_root_knows_the_session_around_it_and_a_late_charge_still_counts():
    async def lead(session):
        async with open_session() as middle, open_session() as inner:
            assert (inner.enclosing, middle.enclosing) == (middle, session)
        return inner

    async with open_session() as root:
        inner = await spawn_subagent(root, lead)
        inner.charge(usd=1)
    assert root.enclosing is None
    assert root.statistics().subtree.usd == 1


@scheduled
async def test_a_tree_says_where_it_was_opened_and_shows_no_budget_that_covers_it_already():
    async def lead(session):
        async with open_session(budget=budget, observers=[seen.append]):
            pass

    budget, seen = Budget(usd=1), []
    async with open_session(id="r", budget=budget) as root:
        await spawn_subagent(root, lead)
    assert (seen[0].enclosing_id, seen[0].budget_usd) == ("r.1", None)


@scheduled
async def test_a_subagents_own_budget_keeps_its_name_inside_a_tree():
    async def lead(session):
        return await spend_in_a_tree()

    async with open_session() as root:
        refusal = await spawn_subagent(root, lead, name="lead", budget=Budget(usd=1))
    assert "the budget of 'lead'" in refusal.message


def test_a_tree_that_has_closed_encloses_nothing():
    async def first():
        async with open_session(budget=Budget(usd=0)):
            return contextvars.copy_context()

    async def second():
        async with open_session() as root:
            await spawn_subagent(root, pay)
        return root.enclosing

    assert trio.run(first).run(trio.run, second) is None


@scheduled
async def test_an_observer_of_three_trees_hears_of_a_charge_once():
    def far_apart(event):
        seen.append(event)

    seen = []
    async with (
        open_session(observers=[far_apart]),
        open_session(observers=[id]),
        open_session(id="i", observers=[far_apart]) as inner,
    ):
        await pay(inner)
    assert charges(seen) == [("i", "a/b", 1)]


@scheduled
async def test_each_observer_hears_of_a_charge_once():
    @attrs.define
    class AlwaysEqual:
        seen: list = attrs.field(factory=list, eq=False)

        def __call__(self, event):
            self.seen.append(event)

    both, outer, inner = [], AlwaysEqual(), AlwaysEqual()

    async def lead(session):
        async with open_session(), open_session(id="i", observers=[both.append, inner]) as tree:
            await spawn_subagent(tree, pay)

    async with open_session(id="r", observers=[both.append, outer]) as root:
        await spawn_subagent(root, lead)
    assert charges(both) == charges(inner.seen) == [("i.1", "a/b", 1)]
    assert charges(outer.seen) == [("r.1", "a/b", 1)]


@scheduled
async def test_the_enclosing_budget_holds_requests():
    began = []

    async def request(session):
        async with session.expense(usd=2):
            began.append(trio.current_time() - start)
            await trio.sleep(1)

    start = trio.current_time()
    async with open_session(budget=Budget(usd=3)) as root:
        start_subagent(root, request)
        async with open_session() as inner:
            start_subagent(inner, request)
    assert began == [0, 1]


@scheduled
async def test_a_hard_budget_stops_a_tree_in_the_root_which_it_never_cancels():
    async with open_session(budget=Budget(usd=1, hard=True)) as root, open_session() as inner:
        child = start_subagent(inner, forever)
        await pay(root)
    assert (child.state, inner.state, root.state) == ("cancelled", "completed", "completed")


# In a thread that has a copy of the session's context


@pytest.mark.parametrize("again", [False, True])
def test_a_tree_in_another_thread_counts_upward_even_if_this_one_is_blocked(again):
    budget, both, outer, refusals = Budget(usd=3), [], [], []

    async def far():
        options = {"id": "far", "budget": budget if again else None, "observers": [both.append]}
        refusals.append(await spend_in_a_tree(**options))

    async def main():
        observers = [both.append, outer.append]
        async with open_session(id="r", budget=budget, observers=observers) as root:
            thread = threading.Thread(target=contextvars.copy_context().run, args=(trio.run, far))
            thread.start()
            thread.join()
            await trio.testing.wait_all_tasks_blocked()
        return root.statistics().subtree

    assert trio.run(main) == budget.spent == Usage(3, 30)
    assert (refusals[0].used, refusals[0].spawner_id) == (3, "far")
    assert len(charges(both)) == 3
    assert charges(outer) == [("r", "a/b", 1)] * 3
    assert [event.enclosing_id for event in of_kind(both, Opened)] == [None, "r"]


def test_a_tree_in_another_thread_is_refused_reservations_and_requests():
    async def far(root):
        async with open_session() as middle, open_session(observers=[seen.append]) as inner:
            assert middle.enclosing is root
            with inner.reserve(usd=1):
                async with inner.expense(usd=1):
                    await pay(inner)
            with pytest.raises(BudgetExhaustedError) as reserving, inner.reserve(usd=1):
                pass
            with pytest.raises(BudgetExhaustedError) as requesting:
                await inner.expense().__aenter__()
            assert reserving.value.spawner_id == requesting.value.spawner_id == root.id
            async with inner.expense(overdraw=True):
                start_monitor(inner, forever)

    async def main():
        async with open_session(budget=Budget(usd=1)) as root:
            await trio.to_thread.run_sync(trio.run, far, root)

    seen = []
    trio.run(main)
    assert [event.name for event in of_kind(seen, Refused)] == ["a reservation", "a request"]
    assert {event.reason for event in of_kind(seen, Throttled)} == {"budget"}


def test_a_charge_from_another_thread_counts_once_after_it_has_arrived():
    async def far(root):
        async with open_session() as inner:
            await pay(inner)
            while not root.statistics().subtree.usd:  # noqa: ASYNC110 (another thread records it)
                await trio.sleep(0.001)
            async with inner.expense(usd=9) as expense:
                return [expense.has_room(Usage(usd)) for usd in (2, 2.01)]

    async def main():
        async with open_session(budget=Budget(usd=3)) as root:
            return await trio.to_thread.run_sync(trio.run, far, root)

    assert trio.run(main) == [True, False]


def test_a_tree_in_another_thread_may_outlive_the_run_around_it_and_then_leaves_nothing():
    async def main():
        async with open_session(budget=budget):
            thread.submit(contextvars.copy_context().run, trio.run, far).add_done_callback(end)
            assert has_opened.wait(10)

    async def far():
        async with open_session() as inner:
            has_opened.set()
            assert has_ended.wait(10)
            await pay(inner)
        return inner.statistics().own

    budget, has_opened, has_ended = Budget(usd=3), threading.Event(), threading.Event()
    results = []

    def end(future):
        results.append(future.result())

    with ThreadPoolExecutor(1) as thread:
        trio.run(main)
        has_ended.set()
    assert results == [Usage(1, 10)]
    assert not budget._stoppers


def test_a_hard_budget_may_tell_a_tree_in_another_thread_that_has_just_ended():
    async def far():
        async with open_session():
            return list(budget._stoppers)

    async def main():
        async with open_session(budget=budget) as root:
            child = start_subagent(root, forever)
            for stop in in_a_blocking_thread(far):
                stop()
        return child.state

    budget = Budget(usd=1, hard=True)
    assert trio.run(main) == "cancelled"


def in_a_blocking_thread(fn):
    """The caller's thread records no charge until `fn` has ended."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, trio.run, fn).result()


@pytest.mark.parametrize("threads", [1, 2])
def test_an_expense_in_another_thread_has_only_the_room_of_the_enclosing_budget(threads):
    async def far():
        async with open_session(id="far", budget=Budget(usd=9)) as inner:
            inner.charge(usd=0.5)
            async with inner.expense(usd=0.5, tokens=10) as expense:
                assert expense.has_room(Usage(0.3, 10))
                assert not expense.has_room(Usage(0.3, 11))
                with pytest.raises(BudgetExhaustedError) as caught:
                    expense.require(Usage(0.4))
        return caught.value

    async def middle():
        async with open_session():
            return in_a_blocking_thread(far)

    async def main():
        async with open_session(id="r", budget=Budget(usd=1, tokens=100)) as root:
            root.charge(usd=0.2)
            return in_a_blocking_thread(far if threads == 1 else middle)

    refusal = trio.run(main)
    assert (refusal.spawner_id, refusal.budget_of) == ("far", "r")
    assert "0.7 of 1 dollars in the enclosing tree's budget" in refusal.message


def test_two_threads_down_a_last_turn_may_overdraw_but_keeps_to_the_nearer_budget():
    async def far():
        async with open_session() as inner, inner.expense(usd=1, overdraw=True) as expense:
            with pytest.raises(BudgetExhaustedError) as caught:
                expense.require(Usage(1))
        return caught.value.budget_of

    async def middle():
        async with open_session(id="middle", budget=Budget(usd=0.5)):
            return in_a_blocking_thread(far)

    async def main():
        async with open_session(budget=Budget(tokens=0)):
            return in_a_blocking_thread(middle)

    assert trio.run(main) == "middle"


def test_an_expense_in_another_thread_may_spend_the_reservation_around_it_but_no_savings():
    async def far():
        async with open_session() as inner, inner.expense(usd=1) as expense:
            return [expense.has_room(Usage(usd)) for usd in (0.75, 0.76)]

    async def main():
        async with open_session(budget=Budget(usd=1)) as root:
            with root.reserve(usd=0.5), root.savings() as savings:
                savings.keep(Usage(0.25))
                return in_a_blocking_thread(far)

    assert trio.run(main) == [True, False]


def test_expenses_in_another_thread_wait_for_each_other_and_never_share_room():
    async def request(session):
        async with session.expense(usd=0.4) as expense:
            fits = expense.has_room(Usage(0.4))
            fitted.append(fits)
            await trio.testing.wait_all_tasks_blocked()
            together.append(len(fitted))
            session.charge(usd=cost if fits else 0)

    async def far():
        async with open_session() as inner:
            for _ in range(3):
                inner.start_soon(request, inner)

    async def main():
        async with open_session(budget=Budget(usd=1)):
            in_a_blocking_thread(far)

    fitted, together, cost = [], [], 0.1
    trio.run(main)
    assert fitted == [True, True, True]
    assert together[0] == 2
    fitted, cost = [], 0.4
    trio.run(main)
    assert fitted == [True, True, False]


def test_a_budget_refuses_through_two_threads():
    async def middle():
        async with open_session():
            return await trio.to_thread.run_sync(trio.run, lambda: spend_in_a_tree(id="far"))

    async def main():
        async with open_session(id="r", budget=Budget(usd=0)):
            return await trio.to_thread.run_sync(trio.run, middle)

    refusal = trio.run(main)
    assert (refusal.budget_of, refusal.spawner_id) == ("r", "far")


def test_a_hard_budget_stops_a_tree_in_another_thread():
    async def pay_and_hang(session):
        await pay(session)
        await trio.sleep_forever()

    async def far():
        async with open_session() as inner:
            await spawn_subagent(inner, pay_and_hang)

    async def main():
        async with open_session(budget=Budget(usd=1, hard=True)):
            with pytest.raises(SubagentCancelledError, match="the budget is used up"):
                await trio.to_thread.run_sync(trio.run, far)

    trio.run(main)


def test_a_place_provides_the_way_to_a_far_session():
    class Place:
        def enclose(self, stop_spending):
            return contextlib.nullcontext(self)

        def includes(self, budget):
            return budget == "a stand-in"

        def charge(self, *charge):
            passed_on.append(charge)

    async def main():
        async with open_session() as home:
            await trio.to_thread.run_sync(trio.run, far, home)

    async def far(home):
        far_session.set(place := Place())
        async with open_session(budget="a stand-in") as root:
            assert (home.enclosure, root.enclosure) == (None, place)
            assert (root.enclosing, root.budget, far_session.get()) == (home, None, None)
            await pay(root)
            already_told.set((print,))
            await pay(root)
            await pay(root)
        assert far_session.get() is place
        with pytest.raises(TypeError, match=r"^budget must"):
            await open_session(budget=5).__aenter__()

    passed_on = []
    trio.run(main)
    assert passed_on == [(1, 10, "a/b", ()), (1, 10, "a/b", (print,)), (1, 10, "a/b", ())]


@scheduled
async def test_a_nested_observer_hears_each_tree_inside_once_and_not_the_outer_one():
    async def open_two(session):
        async with (
            open_session(id="middle", observers=[seen.append]),
            open_session(id="inner") as root,
        ):
            await spawn_subagent(root, pay)

    seen = []
    async with open_session() as root:
        with pytest.raises(TypeError, match=r"^fn must"):
            root.observe_nested(None)
        root.observe_nested(seen.append)
        await spawn_subagent(root, open_two)
    assert [event.session_id for event in of_kind(seen, Opened)] == ["middle", "inner"]
    assert [event.session_id for event in of_kind(seen, Charged)] == ["inner.1"]
    assert {event.session_id for event in seen} == {"middle", "inner", "inner.1"}
