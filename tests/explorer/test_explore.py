"""The explorer itself, on scenarios whose orders can be counted by hand."""

import itertools

import pytest
import trio

from tests.explorer.explore import NotRepeatable, explore, replay


async def three_tasks(cancels):
    order = []

    async def note(name):
        order.append(name)

    async with trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(note, name)
    return tuple(order)


def test_it_runs_each_order_once_and_says_when_the_bound_stopped_it():
    found = explore(three_tasks, bound=6)
    assert (str(found), found.outcomes) == ("6 runs, complete", set(itertools.permutations("abc")))
    assert str(explore(three_tasks, bound=5)) == "5 runs, stopped at the bound"


def test_a_cancel_is_tried_after_every_step():
    async def scenario(cancels):
        with trio.CancelScope() as scope:
            cancels.append(scope.cancel)
            for step in range(3):
                try:
                    await trio.lowlevel.checkpoint()
                except trio.Cancelled:
                    return step
        return "whole"

    assert explore(scenario, bound=100).outcomes == {0, 1, 2, "whole"}


def test_a_failure_comes_with_an_order_that_replays():
    async def scenario(cancels):
        assert await three_tasks(cancels) != ("b", "c", "a")

    found = explore(scenario, bound=100)
    assert (found.complete, f"replay(scenario, {found.order})" in str(found)) == (False, True)
    assert replay(three_tasks, found.order) == ("b", "c", "a")


def test_an_error_in_a_cancel_is_a_failure():
    async def scenario(cancels):
        cancels.append(lambda: 1 / 0)
        await trio.lowlevel.checkpoint()

    assert isinstance(explore(scenario, bound=9).error, ZeroDivisionError)


def test_a_scenario_that_changes_between_runs_is_caught():
    sizes = itertools.count(2)

    async def scenario(cancels):
        async with trio.open_nursery() as nursery:
            for _ in range(next(sizes)):
                nursery.start_soon(trio.lowlevel.checkpoint)

    with pytest.raises(NotRepeatable):
        explore(scenario, bound=9)


def test_it_refuses_a_trio_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(trio, "__version__", "0.99.0")
    with pytest.raises(RuntimeError, match=r"trio 0\.99\.0"):
        explore(three_tasks, bound=9)
