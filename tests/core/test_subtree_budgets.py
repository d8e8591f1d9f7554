import pickle

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    SubagentCancelledError,
    Usage,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from tests.helpers import forever, of_kind, scheduled, sleep


async def pay(session, usd=1):
    session.charge(usd=usd)


async def spend_all(session):
    while True:
        try:
            await spawn_subagent(session, pay)
        except BudgetExhaustedError as refusal:
            return session.statistics().subtree.usd, refusal


@scheduled
async def test_two_leads_get_their_own_budget_or_what_is_left_of_the_trees():
    async with open_session(id="r", budget=Budget(usd=5)) as root:
        first, own = await spawn_subagent(root, spend_all, name="a", budget=Budget(usd=3))
        second, trees = await spawn_subagent(root, spend_all, name="b", budget=Budget(usd=3))
    assert (first, second) == (3, 2)
    assert (own.budget_of, own.spawner_id, trees.budget_of) == ("r.1", "r.1", "r")
    assert own.message.startswith("Budget limit reached: 3 of 3 dollars in the budget of 'a' are")
    assert "5 of 5 dollars in the whole tree's budget are spent" in trees.message
    assert pickle.loads(pickle.dumps(own)).budget_of == "r.1"


@scheduled
async def test_a_hard_budget_cancels_its_subtree_alone():
    async def lead(session):
        below.extend([start_subagent(session, forever), start_monitor(session, forever)])
        await spawn_subagent(session, pay)

    below = []
    async with open_session(id="r", budget=Budget(usd=9)) as root:
        sibling = start_subagent(root, sleep)
        with pytest.raises(SubagentCancelledError) as caught:
            await spawn_subagent(root, lead, budget=Budget(usd=1, hard=True))
    assert str(caught.value) == (
        "Subagent 'lead' (r.2) was cancelled, because its budget is used up."
    )
    assert [each.state for each in (*below, sibling)] == ["cancelled", "cancelled", "completed"]


@scheduled
async def test_a_hard_budget_that_siblings_share_cancels_them_all_and_then_refuses():
    budget = Budget(tokens=5, hard=True)
    async with open_session(id="r") as root:
        children = [start_subagent(root, forever, budget=budget) for _ in range(2)]
        children[0].session.charge(tokens=5)
        with pytest.raises(BudgetExhaustedError, match="in the budget of 'sleep'") as caught:
            start_subagent(root, sleep, budget=budget)
    assert (caught.value.budget_of, caught.value.spawner_id) == (None, "r")
    assert [child.state for child in children] == ["cancelled"] * 2
    assert root.statistics().own == Usage()


@pytest.mark.parametrize("ended", [False, True])
@scheduled
async def test_a_resume_keeps_the_budget_unless_it_is_given_another(ended):
    first, second = Budget(usd=2), Budget(usd=9)
    async with open_session() as root:
        child = start_subagent(root, pay, budget=first)
        again = resume_subagent(root, child, pay)
        resume_subagent(root, child, sleep, 0 if ended else 5)
        await again.wait()
        await trio.sleep(1)
        with pytest.raises(BudgetExhaustedError) as caught:
            resume_subagent(root, child, pay)
        assert caught.value.spawner_id == root.id
        resume_subagent(root, child, pay, budget=second)
        resume_subagent(root, child, pay)  # through the oldest handle
    assert (first.spent.usd, second.spent.usd) == (2, 2)


@scheduled
async def test_a_budget_that_already_covers_the_parent_is_charged_once():
    trees, own = Budget(usd=9), Budget(usd=9)

    async def lead(session):
        await spawn_subagent(session, pay, budget=trees)
        await spawn_subagent(session, pay, budget=own)
        return session.budgets, session.budget

    async with open_session(budget=trees) as root:
        assert await spawn_subagent(root, lead, budget=own) == ((own, trees), own)
    assert (trees.spent.usd, own.spent.usd) == (2, 2)


@scheduled
async def test_a_reservation_is_held_in_every_budget_or_in_none():
    trees, own = Budget(usd=2), Budget(usd=3)

    async def lead(session):
        with session.reserve(usd=2):
            session.charge(usd=0.5)
            assert trees.held.usd == own.held.usd == 1.5
            with pytest.raises(BudgetExhaustedError, match="whole tree's"), session.reserve(usd=1):
                pass
            assert own.held.usd == 1.5

    async with open_session(budget=trees) as root:
        await spawn_subagent(root, lead, budget=own)
    assert trees.held == own.held == Usage()


@scheduled
async def test_observers_hear_of_each_budget_where_it_is_given():
    seen = []
    async with open_session(budget=Budget(5, 50), observers=[seen.append]) as root:
        await spawn_subagent(root, spawn_subagent, pay, budget=Budget(3, 30))
        await spawn_subagent(root, pay, budget=root.budget)
    told = of_kind(seen, events.Opened | events.Admitted)
    assert [(e.budget_usd, e.budget_tokens) for e in told] == [
        (5, 50),
        (3, 30),
        *[(None, None)] * 2,
    ]


async def test_a_budget_must_be_one():
    async with open_session() as root:
        with pytest.raises(TypeError, match=r"^budget must be a Budget, not 3$"):
            start_subagent(root, pay, budget=3)
