"""The guarantees, in every task order. `pytest -s` shows how many runs each took."""

import pytest
import trio

from nursery_guard import (
    Capacity,
    Limits,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.approval import Answer, Answered, Asked, ask_to_start, set_approver
from nursery_guard.testing import DeadlockDetected, NaiveSupervisor, assert_no_leaks, two_parents
from tests.explorer.explore import explore, replay
from tests.helpers import of_kind

BOUND = 500_000
ALLOW = Answer.ALLOW_ONCE
LONG = pytest.mark.long


def prove(scenario, log):
    found = explore(scenario, bound=BOUND)
    print(found)
    assert found.complete, str(found)
    assert log.records == []
    return found.outcomes


def check_ends(root, seen):
    """Nothing is held, and each run that was admitted has ended once."""
    assert_no_leaks(root)
    admitted, ended = (
        sorted((event.session_id, event.run) for event in of_kind(seen, kind))
        for kind in (events.Admitted, events.Ended)
    )
    assert admitted == ended


def test_the_naive_supervisor_deadlocks():
    async def scenario(cancels):
        await two_parents(NaiveSupervisor(2).spawn, "root")

    found = explore(scenario, bound=BOUND)
    assert isinstance(found.error, DeadlockDetected)
    with pytest.raises(DeadlockDetected):
        replay(scenario, found.order)


def test_the_same_two_parents_finish_here(log):
    async def scenario(cancels):
        async with open_session(Limits(breadth=2), capacity=Capacity(total=2)) as root:
            finished = await two_parents(spawn_subagent, root)
        assert_no_leaks(root)
        return tuple(finished)

    assert prove(scenario, log) == {("L2", "L2", "L3", "L3")}


@pytest.mark.parametrize(
    "victim",
    [pytest.param("parent", marks=pytest.mark.integration), pytest.param("root", marks=LONG)],
)
def test_two_parents_that_hold_every_permit_survive_a_cancel(victim, log):
    async def scenario(cancels):
        seen, capacity = [], Capacity(total=2)

        async def child(session):
            assert capacity.statistics().in_use <= 2

        async with open_session(capacity=capacity, observers=[seen.append]) as root:
            first, second = (start_subagent(root, spawn_subagent, child) for _ in range(2))
            assert capacity.statistics().in_use == 2
            cancels.append(root.cancel if victim == "root" else first.cancel)
        check_ends(root, seen)
        assert trio.current_time() == 0
        return first.state, second.state

    outcomes = prove(scenario, log)
    assert {first for first, _ in outcomes} == {"completed", "cancelled"}
    assert victim == "root" or {second for _, second in outcomes} == {"completed"}


@pytest.mark.parametrize(
    ("names", "orders"),
    [
        ("AB", {"AB", "A", "B", ""}),
        pytest.param("ABC", {"ABC", "AB", "AC", "BC", "A", ""}, marks=LONG),
    ],
)
def test_a_permit_handed_over_during_a_cancel(names, orders, log):
    async def scenario(cancels):
        seen, began, working, capacity = [], [], set(), Capacity(total=1)

        async def work(session):
            began.append(session.name)
            assert not working
            working.add(session)
            try:
                await trio.lowlevel.checkpoint()
            finally:
                working.remove(session)

        async with open_session(capacity=capacity, observers=[seen.append]) as root:
            children = [start_subagent(root, work, name=name) for name in names]
            cancels.extend(each.cancel for each in (*children, root))
        check_ends(root, seen)
        assert (root.statistics().started, trio.current_time()) == (len(began), 0)
        return "".join(began)

    assert prove(scenario, log) == orders


@pytest.mark.parametrize("askers", [1, pytest.param(2, marks=LONG)])
def test_an_approval_during_an_abort(askers, log):
    async def scenario(cancels):
        seen, extra = [], []

        async def approver(request):
            await trio.lowlevel.checkpoint()
            return ALLOW

        async def work(session, prompt):
            extra.append(prompt)

        async def asker(session):
            await ask_to_start(session, work, "Over-limit reason: urgent\njob")

        limits, capacity = Limits(live=askers), Capacity(total=1)
        async with open_session(limits, capacity=capacity, observers=[seen.append]) as root:
            set_approver(root, approver)
            child, *_ = [start_subagent(root, asker) for _ in range(askers)]
            cancels.extend([root.cancel, child.cancel])
        check_ends(root, seen)
        answers = [event.answer for event in of_kind(seen, Answered)]
        assert len(of_kind(seen, Asked)) == len(answers)
        assert (root.limits, trio.current_time()) == (limits, 0)
        assert max(each.live for each in of_kind(seen, events.Admitted)) <= askers + answers.count(
            ALLOW
        )
        return child.state, *answers, *extra

    # The cancel fell before the question, during it, before the start, after it, and not at all.
    assert {(end, *rest[:1], *rest[-1:]) for end, *rest in prove(scenario, log)} >= {
        ("cancelled",),
        ("cancelled", None, None),
        ("cancelled", ALLOW, ALLOW),
        ("cancelled", ALLOW, "job"),
        ("completed", ALLOW, "job"),
    }
