import itertools
import pickle

import pytest
import trio

from nursery_guard import Limits, TreeLimitError, open_session
from nursery_guard.patterns import NoWinnerError, Retry, race_subagents
from tests.core.patterns.work import act, nap
from tests.helpers import scheduled, slow_cleanup


@scheduled
async def test_the_first_value_wins_even_if_it_is_none():
    async with open_session() as root:
        assert await race_subagents(root, act, [(2, "slow"), (1, None)]) is None
        assert (root.children, trio.current_time()) == ((), 1)


@scheduled
async def test_failures_and_rejected_values_drop_out_and_the_failures_are_logged(log):
    error = ValueError()
    async with open_session() as root:
        steps = [(1, error), (2, "bad"), (3, "good"), (4, "good too")]
        assert await race_subagents(root, act, steps, accept=lambda text: "good" in text) == "good"
    assert log.errors() == [error]


@scheduled
async def test_of_two_that_tie_only_the_first_is_judged():
    judged = []
    async with open_session() as root:
        steps = [(1, "a"), (1, "b")]
        winner = await race_subagents(root, act, steps, accept=lambda v: not judged.append(v))
    assert judged == [winner]


@scheduled
async def test_nothing_starts_after_the_winner():
    async with open_session(Limits(breadth=1)) as root:
        assert await race_subagents(root, nap, range(1000), accept=lambda n: n == 2) == 2
        assert root.statistics().started == 3


@scheduled
async def test_it_returns_only_once_the_losers_have_cleaned_up():
    async def contend(session, wins):
        return await (nap(session, 1) if wins else slow_cleanup(session, 2))

    async with open_session() as root:
        assert await race_subagents(root, contend, [False, True]) == 1
        assert (root.children, trio.current_time()) == ((), 3)


@scheduled
async def test_with_no_winner_one_error_carries_every_outcome_in_order(log):
    error = ValueError("no\nluck")
    async with open_session() as root:
        with pytest.raises(NoWinnerError) as caught:
            await race_subagents(root, act, [(3, ""), (2, error), (1, 0)], accept=bool)
    assert caught.value.outcomes == ["", error, 0]
    assert str(caught.value) == (
        "The race had no winner: 1 failed and 2 not accepted. The first error: ValueError: no luck"
    )
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.outcomes[0]) == (str(caught.value), "")
    assert log.records == []


@scheduled(count=1)
async def test_a_race_of_nobody_has_no_winner():
    async with open_session() as root:
        with pytest.raises(NoWinnerError, match="no items") as caught:
            await race_subagents(root, nap, [])
    assert caught.value.outcomes == []


@scheduled(count=2)
async def test_a_refusal_ends_the_entries_but_not_the_race():
    async with open_session(Limits(tree=2)) as root:
        assert await race_subagents(root, nap, itertools.count(1), accept=lambda n: n == 2) == 2
        root.reset_started()
        with pytest.raises(NoWinnerError) as caught:
            await race_subagents(root, nap, itertools.count(1), accept=lambda n: False)
    assert [type(each) for each in caught.value.outcomes] == [int, int, TreeLimitError]


@scheduled
async def test_a_contender_is_retried():
    async def flaky(session, seconds):
        if session.run == 1:
            raise ConnectionError
        return await nap(session, seconds)

    async with open_session() as root:
        assert await race_subagents(root, flaky, [9, 1], retry=Retry()) == 1


@scheduled
async def test_the_error_of_a_contender_that_loses_during_its_delay_is_logged(log):
    error = ConnectionError()
    async with open_session() as root:
        assert await race_subagents(root, act, [(0, error), (1, 7)], retry=Retry(delay=9)) == 7
    assert (log.errors(), trio.current_time()) == ([error], 1)


@scheduled
async def test_a_cancel_loses_no_earlier_failure(log):
    error = ValueError()
    async with open_session() as root:
        with trio.move_on_after(2):
            await race_subagents(root, act, [(1, error), (9, "slow")])
    assert log.errors() == [error]
