import logging
import math
import weakref

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    DeadlockError,
    Usage,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
    wait_any,
)
from tests.helpers import of_kind, scheduled, sleep

now = trio.current_time


async def request(session, estimate, cost=0, after=0, takes=10):
    """Returns when it was let in."""
    await trio.sleep(after)
    async with session.expense(usd=estimate):
        began = now()
        await trio.sleep(takes)
        session.charge(usd=cost)
    return began


@scheduled
async def test_what_does_not_fit_waits_in_order_and_is_not_silent():
    budget = Budget(usd=1)
    async with open_session(budget=budget, stale_after=15) as root:
        asks = [(0.5, 0), (0.5, 0), (0.9, 1), (0.2, 2), (0, 3)]
        children = [start_subagent(root, request, usd, 0, after) for usd, after in asks]
        await trio.sleep(5)
        assert budget.held == Usage(usd=1)
        assert {child.state for child in children} == {"running"}
    assert [child.result_nowait() for child in children] == [0, 0, 10, 20, 20]
    assert budget.held == Usage()


@scheduled
async def test_an_expense_never_waits_for_a_reservation():
    budget = Budget(usd=1)
    async with open_session(budget=budget) as root:
        with root.reserve(usd=1):
            async with root.expense(usd=5):
                root.charge(usd=0.25)
                assert budget.held == Usage(usd=5.5)  # the charge draws both down
            assert (now(), budget.held) == (0, Usage(usd=0.75))


@scheduled
async def test_a_reservation_is_not_refused_for_an_expenses_estimate():
    async with open_session(budget=Budget(usd=1)) as root, root.expense(usd=1):
        with root.reserve(usd=0.75):
            with pytest.raises(BudgetExhaustedError) as caught, root.reserve(usd=0.5):
                pass
            assert caught.value.used == 0.75


@scheduled
async def test_the_end_of_a_reservation_can_make_room():
    async with open_session(budget=Budget(usd=1)) as root:
        with root.reserve(usd=0.5):
            children = [start_subagent(root, request, 0.5, 0, after) for after in (0, 1)]
            await trio.sleep(3)
    assert [child.result_nowait() for child in children] == [0, 3]


@scheduled
async def test_a_waiter_uses_the_estimate_as_it_is_by_then():
    known = [Usage(tokens=100)]

    async def ask(session):
        async with session.expense(estimate=lambda: known[-1]):
            await trio.sleep(10)
            known.append(Usage(tokens=20))

    async with open_session(budget=Budget(tokens=100)) as root:
        for _ in range(6):
            start_subagent(root, ask)
    assert now() == 20


@scheduled
async def test_a_cancelled_waiter_lets_the_next_go():
    budget = Budget(usd=1)
    async with open_session(budget=budget) as root:
        start_subagent(root, request, 0.5)
        start_subagent(root, request, 0.9, 0, 1, timeout=4)
        assert await spawn_subagent(root, request, 0.5, 0, 2) == 4
    assert budget.held == Usage()


@scheduled
async def test_a_charge_that_uses_the_budget_up_refuses_the_waiters_at_once():
    seen = []
    async with open_session(id="r", budget=Budget(usd=1), observers=[seen.append]) as root:
        start_subagent(root, request, 1)
        waiter = start_subagent(root, request, 1, 0, 1)
        await trio.sleep(2)
        root.charge(usd=1)
        with pytest.raises(BudgetExhaustedError) as caught:
            await waiter.result()
        assert (now(), caught.value.spawner_id) == (2, "r.2")
    assert [(e.session_id, e.name) for e in of_kind(seen, events.Refused)] == [("r.2", "a request")]
    throttles = [(e.time, e.reason, e.active) for e in of_kind(seen, events.Throttled)]
    assert throttles == [(1, "budget", True), (2, "budget", False)]


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("size", [{"usd": 1}, {"estimate": Usage}])
@scheduled(count=1)
async def test_only_a_soft_budget_can_be_overdrawn(hard, size):
    async with open_session(budget=Budget(usd=0, hard=hard)) as root:
        try:
            async with root.expense(**size, overdraw=True):
                went = True
        except BudgetExhaustedError:
            went = False
    assert went is not hard


@scheduled(count=30)
async def test_two_trees_that_nest_the_same_budgets_the_other_way_round_do_not_deadlock():
    async def tree(outer, inner):
        async with open_session(budget=outer) as root:
            for _ in range(3):
                start_subagent(root, request, 1, budget=inner)

    first, second = Budget(usd=1), Budget(usd=1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tree, first, second)
        nursery.start_soon(tree, second, first)
    assert now() == 60


@scheduled
async def test_a_waiter_for_its_own_budget_holds_up_nobody_else():
    async with open_session(budget=Budget(usd=2)) as root:
        own = Budget(usd=1)
        for _ in range(2):
            start_subagent(root, request, 1, budget=own)
        assert await spawn_subagent(root, request, 1, 0, 1) == 1


@scheduled
async def test_only_the_payers_charges_inside_the_block_are_counted():
    async def child(session):
        session.charge(usd=4)
        await spawn_subagent(session, request, 0)  # it is not inside, so it may wait

    async def late():
        await trio.sleep(5)
        root.charge(usd=8)
        await root.children[0].wait()

    async with open_session() as root:
        async with root.expense() as expense:
            assert expense.charged == Usage()
            root.charge(usd=1)
            root.charge(tokens=2)
            start_subagent(root, child, linked=True)
            root.start_soon(late)
            await trio.sleep(1)
        root.charge(usd=16)
    assert expense.charged == Usage(usd=1, tokens=2)


async def enter(manager):
    async with manager:
        pass


WAITS = {
    "wait for a subagent": lambda root, child: spawn_subagent(root, sleep),
    "wait for a subagent ": lambda root, child: child.result(),
    "wait for a subagent  ": lambda root, child: wait_any([child]),
    "wait": lambda root, child: enter(root.waiting()),
    "wait for a permit": lambda root, child: enter(Capacity().permit(None)),
    "begin a second request": lambda root, child: enter(root.expense()),
    "open a tree": lambda root, child: enter(open_session()),
}


@pytest.mark.parametrize("action", WAITS)
@scheduled(count=1)
async def test_inside_an_expense_nothing_may_wait_for_others(action):
    async with open_session() as root:
        child = start_subagent(root, sleep)
        async with root.expense():
            with pytest.raises(DeadlockError) as caught:
                await WAITS[action](root, child)
            assert (root.statistics().started, root.state) == (1, "running")
            await trio.sleep(2)
            await child.wait()  # it has ended, so this is no wait
        await WAITS[action](root, child)
    assert str(caught.value) == (
        f"This code is inside a request, and so cannot {action.strip()}: others may be waiting "
        "for the request to end. Do it after the block."
    )


@scheduled(count=1)
async def test_entering_is_a_checkpoint_and_leaving_is_none():
    async with open_session(budget=Budget(usd=1, tokens=9)) as root:
        expense = root.expense(0.5, 3)
        with trio.testing.assert_checkpoints():
            await expense.__aenter__()
        assert root.budget.held == Usage(0.5, 3)
        with trio.testing.assert_no_checkpoints():
            await expense.__aexit__(None, None, None)
        async with root.expense():
            assert root.budget.held == Usage()
        async with root.expense(estimate=lambda: Usage(0.25, 1)):
            assert root.budget.held == Usage(0.25, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"usd": math.inf}, ValueError, "usd must be finite"),
        ({"estimate": 1}, TypeError, "estimate must be a function, not 1"),
        ({"overdraw": 1}, TypeError, "overdraw must be a bool, not 1"),
    ],
)
async def test_misuse_names_the_argument(options, error, message):
    async with open_session() as root:
        with pytest.raises(error, match=f"^{message}"):
            root.expense(**options)


@scheduled
async def test_expenses_larger_than_the_budget_go_one_at_a_time():
    async with open_session(budget=Budget(usd=1)) as root:
        for _ in range(3):
            start_subagent(root, request, 5)
    assert now() == 30


async def test_the_callers_context_keeps_no_expense_alive():
    async with open_session() as root, root.expense() as expense:
        kept = weakref.ref(expense)
    del expense
    assert kept() is None


@scheduled
async def test_an_expense_that_goes_alone_has_room_only_for_what_is_left():
    seen = []
    async with open_session(
        id="r", budget=Budget(usd=1, tokens=100), observers=[seen.append]
    ) as root:
        root.charge(usd=0.7)
        async with root.expense(usd=0.5, tokens=10) as expense:
            assert expense.has_room(Usage(0.3, 10))
            assert not expense.has_room(Usage(0.31, 10))
            assert not expense.has_room(Usage(0.3, 11))  # more than it holds
            expense.require(Usage(0.3, 10))
            with pytest.raises(
                BudgetExhaustedError, match=r"0\.7 of 1 dollars.*needs 0\.4"
            ) as caught:
                expense.require(Usage(0.4, 0))
    assert caught.value.budget_of == "r"
    assert [event.name for event in of_kind(seen, events.Refused)] == ["a request"]


@scheduled
async def test_an_expense_has_room_in_the_reservation_around_it():
    async with open_session(budget=Budget(usd=1)) as root:
        with root.reserve(usd=1):
            async with root.expense(usd=0.5) as expense:
                assert expense.has_room(Usage(0.5))


@scheduled
async def test_savings_are_room_for_their_owner_alone_and_charges_leave_them():
    async def spend_all(session):
        async with session.expense(usd=1) as expense:
            assert not expense.has_room(Usage(0.76))
            session.charge(usd=0.75)

    budget = Budget(usd=1)
    async with open_session(budget=budget) as root:
        with root.savings() as savings:
            savings.keep(Usage(usd=0.25))
            await spawn_subagent(root, spend_all)
            assert budget.held == Usage(usd=0.25)
            async with root.expense(usd=1, savings=savings) as expense:
                assert expense.has_room(Usage(0.25))
                assert not expense.has_room(Usage(0.26))
        savings.keep(Usage(usd=0.25))
        assert budget.held == Usage()
        with pytest.raises(TypeError, match=r"^savings must"):
            root.expense(savings=0.25)


@scheduled
async def test_a_budget_stop_that_nobody_collects_is_logged_without_a_traceback(log):
    async def overspend(session):
        session.charge(usd=1)
        async with session.expense():
            pass

    async with open_session(budget=Budget(usd=1)) as root:
        start_subagent(root, overspend)
    (record,) = log.records
    assert (record.levelname, record.exc_info) == ("WARNING", None)
    assert "1 of 1 dollars" in record.getMessage()
    assert record.getMessage().startswith("'overspend' (")


@scheduled
async def test_a_broken_log_loses_only_the_warning_about_a_budget(log):
    async def overspend(session):
        session.reserve(usd=2).__enter__()

    logger = logging.getLogger("nursery_guard")
    logger.addFilter(broken := lambda record: 1 / 0)
    try:
        async with open_session(budget=Budget(usd=1)) as root:
            child = start_subagent(root, overspend)
    finally:
        logger.removeFilter(broken)
    assert (child.state, root.state) == ("failed", "completed")


@scheduled
async def test_savings_that_shrink_let_a_waiter_in():
    budget = Budget(usd=3)
    async with open_session(budget=budget) as root:
        with root.savings() as savings:
            savings.keep(Usage(2))
            start_subagent(root, request, 1)
            waiter = start_subagent(root, request, 1, 0, 1)
            await trio.sleep(2)
            savings.keep(Usage(1))
            assert budget.held == Usage(2)
            async with root.waiting():
                assert await waiter.result() == 2
            async with root.expense(estimate=lambda: Usage(3), savings=savings) as expense:
                assert expense.has_room(Usage(3))


@scheduled
async def test_a_reservation_that_has_ended_is_no_room_for_a_subagent_started_inside_it():
    async def late(session):
        await trio.sleep(1)
        async with session.expense(usd=2) as expense:
            return expense.has_room(Usage(1.5))

    async with open_session(budget=Budget(usd=1)) as root:
        with root.reserve(usd=1):
            child = start_subagent(root, late)
    assert child.result_nowait() is False


async def test_ctrl_c_cannot_split_a_change_of_savings():
    class Watching:
        tokens = 0

        @property
        def usd(self):
            return float(trio.lowlevel.currently_ki_protected())

    budget = Budget(usd=1)
    async with open_session(budget=budget) as root:
        with root.savings() as savings:
            savings.keep(Watching())
            assert budget.held.usd == 1
