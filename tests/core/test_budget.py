import contextvars
import decimal
import math
import pickle
from decimal import Decimal

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Limits,
    SubagentCancelledError,
    SubagentConcurrencyError,
    Usage,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.testing import assert_no_leaks
from tests.helpers import forever, of_kind, scheduled, sleep


async def spend(session, usd, tokens=0):
    session.charge(usd, tokens)


@scheduled
async def test_use_rolls_up_with_or_without_a_budget():
    async def parent(session):
        session.charge(0.1, 10)
        await spawn_subagent(session, spend, 0.2, 20, model="p/a")

    seen = []
    async with open_session(id="r", observers=[seen.append]) as root:
        child = start_subagent(root, parent)
        with root.reserve(usd=1e9):
            root.charge(tokens=1, model="p/top")
    root.charge(tokens=1)
    stats = child.session.statistics()
    assert (stats.own, stats.subtree) == (Usage(0.1, 10), Usage(0.3, 30))
    assert (root.statistics().own, root.statistics().subtree) == (Usage(0, 2), Usage(0.3, 32))
    charges = [(e.session_id, e.model, e.usd, e.tokens) for e in of_kind(seen, events.Charged)]
    assert charges == [("r", "p/top", 0, 1), ("r.1", None, 0.1, 10), ("r.1.1", "p/a", 0.2, 20)]


@scheduled
async def test_with_room_for_five_reservations_five_of_eight_proceed():
    async def careful(session):
        try:
            with session.reserve(usd=0.2):
                await trio.sleep(1)
                session.charge(usd=0.15)
        except BudgetExhaustedError as refusal:
            return refusal.spawner_id
        return "done"

    budget, seen = Budget(usd=1), []
    async with open_session(budget=budget, observers=[seen.append]) as root:
        children = [start_subagent(root, careful) for _ in range(8)]
        refused = [child for child in children if await child.result() != "done"]
    assert [child.result_nowait() for child in refused] == [child.id for child in refused]
    assert budget.spent == Usage(0.75, 0)
    refusals = [(e.name, e.gate, e.count, e.limit) for e in of_kind(seen, events.Refused)]
    assert refusals == [("a reservation", "budget", 1, 1)] * 3
    assert_no_leaks(root)


async def test_a_thousand_small_charges_use_it_up_exactly():
    budget = Budget(usd=1.00)
    async with open_session(budget=budget) as root:
        for _ in range(999):
            root.charge(usd=0.001)
        assert not budget.used_up
        root.charge(usd=Decimal("0.001"))
        with pytest.raises(BudgetExhaustedError) as caught:
            start_subagent(root, sleep)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.gate, error.unit, error.used, error.limit) == ("budget", "usd", 1, 1)
    assert (error.spawner_id, error.retryable) == (root.id, False)
    assert "1 of 1 dollars are spent. Waiting will not help." in error.message
    assert (budget.spent.usd, root.statistics().started) == (1, 0)


@scheduled
async def test_charges_inside_draw_holds_down_innermost_first():
    budget = Budget(usd=10, tokens=100)
    async with open_session(budget=budget) as root:
        with root.reserve(usd=3, tokens=50):
            with root.reserve(usd=2):
                await spawn_subagent(root, spend, 1, 10)
                assert budget.held == Usage(4, 40)
            assert budget.held == Usage(3, 40)
            async with open_session(budget=Budget(usd=5)) as other:
                other.charge(1)
            assert budget.held == Usage(2, 40)
            root.charge(5)
            assert (budget.spent, budget.held) == (Usage(7, 10), Usage(0, 40))
            message = "50 of 100 tokens are spent or reserved, and this needs 51"
            with pytest.raises(BudgetExhaustedError, match=message), root.reserve(tokens=51):
                pass
    assert budget.held == Usage()


@scheduled
async def test_a_used_up_budget_refuses_last_and_lets_running_ones_finish():
    async with open_session(Limits(breadth=2), budget=Budget(tokens=10)) as root:
        ended, running = start_subagent(root, sleep, 1), start_subagent(root, sleep, 5)
        root.charge(tokens=25)
        with pytest.raises(SubagentConcurrencyError):
            start_subagent(root, sleep)
        await ended.wait()
        for child in (ended, running):
            with pytest.raises(BudgetExhaustedError, match="25 of 10 tokens"):
                resume_subagent(root, child, sleep)
        assert root.statistics().live == 1
    assert running.state == "completed"


@scheduled
async def test_a_hard_budget_cancels_the_subagents_of_every_tree_that_shares_it():
    budget = Budget(usd=1, hard=True)
    async with open_session(budget=budget) as one, open_session(budget=budget) as two:
        children = [start_subagent(root, forever) for root in (one, two)]
        monitor = start_monitor(one, forever)
        one.charge(0.5)
        await trio.sleep(1)
        assert [child.state for child in children] == ["running"] * 2
        two.charge(0.5)
        for child in children:
            with pytest.raises(SubagentCancelledError, match="budget is used up"):
                await child.result()
        assert monitor.state == "running"
    assert not budget._stoppers


@pytest.mark.parametrize("unit", ["usd", "tokens"])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (-1, ValueError),
        (math.nan, ValueError),
        (math.inf, ValueError),
        ("1", TypeError),
        (True, TypeError),
    ],
)
async def test_bad_amounts_are_refused_by_name(unit, value, error):
    async with open_session() as root:
        for take in (Budget, root.charge, root.reserve):
            with pytest.raises(error, match=f"^{unit} must be"):
                take(**{unit: value})
    assert root.statistics().own == Usage()


def test_tokens_are_whole():
    assert repr(Budget(tokens=1e6)) == "Budget(usd=None, tokens=1000000, hard=False)"
    with pytest.raises(ValueError, match="whole"):
        Budget(tokens=2.5)


async def test_a_budget_is_in_use_while_its_tree_is_open():
    budget = Budget(usd=1)
    assert budget.in_use is False
    async with open_session(budget=budget):
        assert budget.in_use is True
    assert budget.in_use is False


def test_a_budget_shows_its_settings():
    budget = Budget(usd=0.5, hard=True)
    assert (budget.usd, budget.tokens, budget.hard) == (0.5, None, True)
    with pytest.raises(TypeError, match=r"^hard must be a bool"):
        Budget(hard="yes")


async def test_a_reservation_leaves_nothing_in_the_callers_context():
    async with open_session(budget=Budget(usd=1)) as root:
        before = dict(contextvars.copy_context())
        with root.reserve():
            assert root.budget.held == Usage()
        assert dict(contextvars.copy_context()) == before


async def test_dollars_are_counted_to_eighteen_decimal_places():
    async with open_session() as root:
        root.charge(usd=1.4e-18)
    assert root.statistics().own == Usage(1e-18)


async def test_a_charge_is_exact_whatever_precision_the_user_gives_decimals():
    async with open_session() as root:
        with decimal.localcontext(prec=2):
            root.charge(usd=1.2345)
    assert root.statistics().own.usd == 1.2345


async def test_a_budgets_refusal_names_no_quota():
    async with open_session(budget=Budget(usd=0)) as root:
        with pytest.raises(BudgetExhaustedError) as caught:
            start_subagent(root, sleep)
    assert caught.value.quota is None
