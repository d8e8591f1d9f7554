import contextvars
import itertools
import traceback

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    DepthLimitError,
    Limits,
    SubagentCancelledError,
    SubagentConcurrencyError,
    SubagentTimeoutError,
    TreeLimitError,
    current_session,
    events,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.patterns import Retry, map_subagents
from tests.core.patterns.work import act, nap
from tests.helpers import forever, of_kind, scheduled, sleep


@scheduled
async def test_results_are_in_order_and_reported_as_each_ends():
    seen, reported = [], []
    async with open_session(Limits(breadth=2), observers=[seen.append]) as root:
        results = await map_subagents(
            root,
            nap,
            [5, 1, 2, 3],
            name="sleeps {}".format,
            on_result=lambda item, value: reported.append((item, value, trio.current_time())),
        )
    assert results == [5, 1, 2, 3]
    assert reported == [(1, 1, 1), (2, 2, 3), (5, 5, 5), (3, 3, 6)]
    assert [each.name for each in of_kind(seen, events.Admitted)][:2] == ["sleeps 5", "sleeps 1"]
    assert of_kind(seen, events.Refused) == []


@scheduled(count=2)
async def test_an_item_is_taken_only_when_there_is_room_for_it():
    taken_at = []

    def items():
        for _ in range(5):
            taken_at.append(trio.current_time())
            yield 1

    async with open_session(Limits(breadth=2)) as root:
        await map_subagents(root, nap, items())
    assert taken_at == [0, 0, 1, 1, 2]


@scheduled(count=2)
async def test_no_items_need_no_room():
    async with open_session(Limits(breadth=1, tree=1)) as root:
        start_subagent(root, sleep)
        assert await map_subagents(root, nap, []) == []
        assert await map_subagents(root, nap, iter([])) == []
        assert trio.current_time() == 0


@scheduled(count=1)
async def test_with_no_breadth_limit_all_start_at_once_and_an_endless_input_can_be_cancelled():
    async with open_session(Limits(breadth=None, tree=None)) as root:
        assert await map_subagents(root, nap, [1] * 600) == [1] * 600
        assert trio.current_time() == 1
        with trio.CancelScope() as scope:
            await map_subagents(root, nap, itertools.repeat(0), on_result=lambda *_: scope.cancel())
        assert root.children == ()


@scheduled
async def test_the_first_failure_cancels_the_rest_and_is_raised_as_itself(log):
    error = ValueError("first")
    async with open_session(Limits(breadth=2)) as root:
        with pytest.raises(ValueError, match="first") as caught:
            await map_subagents(root, act, [(9, "slow"), (1, error), (1, "never started")])
        assert (root.children, root.statistics().started, trio.current_time()) == ((), 2, 1)
    assert caught.value is error
    assert error.__context__ is None
    assert traceback.extract_tb(error.__traceback__)[-1].name == "act"
    assert log.records == []


@scheduled
async def test_a_failure_that_comes_second_is_logged_once(log):
    errors = [ValueError(), ValueError()]
    async with open_session() as root:
        with pytest.raises(ValueError) as caught:  # noqa: PT011
            await map_subagents(root, act, [(1, error) for error in errors])
    assert sorted([caught.value, *log.errors()], key=id) == sorted(errors, key=id)


@scheduled
async def test_a_value_that_was_ready_when_another_item_failed_is_still_reported():
    seen, reported = [], []
    async with open_session(observers=[seen.append]) as root:
        with pytest.raises(KeyError):
            await map_subagents(
                root, act, [(1, KeyError()), (1, "paid")], on_result=lambda _, v: reported.append(v)
            )
    completed = [each for each in of_kind(seen, events.Ended) if each.state == "completed"]
    assert reported == ["paid"] * len(completed)


@scheduled
async def test_with_return_exceptions_an_error_takes_the_items_place(log):
    error, reported = ValueError(), []
    async with open_session() as root:
        results = await map_subagents(
            root,
            act,
            [(1, error), (2, "ok"), (9, "late")],
            return_exceptions=True,
            on_result=lambda item, value: reported.append(value),
            timeout=3,
        )
    assert results[:2] == [error, "ok"]
    assert isinstance(results[2], SubagentTimeoutError)
    assert reported == results
    assert log.records == []


@scheduled(count=2)
async def test_an_item_that_someone_cancels_is_a_failure():
    async def quit_if(session, quits):
        if quits:
            session.cancel()

    async with open_session() as root:
        kept, cancelled = await map_subagents(root, quit_if, [0, 1], return_exceptions=True)
        assert (kept, type(cancelled)) == (None, SubagentCancelledError)
        with pytest.raises(SubagentCancelledError):
            await map_subagents(root, quit_if, [0, 1])


@pytest.mark.parametrize("return_exceptions", [False, True])
@scheduled(count=1)
async def test_a_sized_input_that_cannot_fit_is_refused_before_any_work(return_exceptions):
    seen = []
    async with open_session(Limits(tree=4), observers=[seen.append]) as root:
        await spawn_subagent(root, sleep)
        with pytest.raises(TreeLimitError, match=r"1 of 4 .* This needs 4") as caught:
            await map_subagents(root, nap, range(4), return_exceptions=return_exceptions)
        assert root.statistics().started == 1
        assert await map_subagents(root, nap, range(3)) == [0, 1, 2]
    assert [each.message for each in of_kind(seen, events.Refused)] == [caught.value.message]


@scheduled
async def test_a_refusal_that_waiting_cannot_cure_cancels_the_rest():
    async with open_session(Limits(tree=2, breadth=2)) as root:
        with pytest.raises(TreeLimitError):
            await map_subagents(root, nap, iter([1, 9, 9]))
        assert (root.children, trio.current_time()) == ((), 1)
    async with open_session(Limits(depth=1)) as root:
        with pytest.raises(DepthLimitError):
            await map_subagents(root, nap, [1])


@scheduled(count=2)
async def test_one_refusal_in_the_trace_stands_for_all_the_later_items():
    seen = []
    async with open_session(Limits(tree=2), observers=[seen.append]) as root:
        results = await map_subagents(root, nap, iter([1] * 600), return_exceptions=True)
    assert results[:2] == [1, 1]
    assert [type(each) for each in results[2:]] == [TreeLimitError] * 598
    assert len(of_kind(seen, events.Refused)) == 1


@scheduled(count=2)
async def test_the_items_share_a_budget():
    async def spend(session, usd):
        session.charge(usd)

    async with open_session(Limits(breadth=1)) as root:
        results = await map_subagents(
            root, spend, [1] * 4, budget=Budget(usd=2), return_exceptions=True
        )
        assert [type(each) for each in results] == [type(None)] * 2 + [BudgetExhaustedError] * 2
        assert await map_subagents(root, spend, [1]) == [None]


@scheduled
async def test_nested_maps_finish_with_one_slot_each_and_one_permit():
    async def lead(session, row):
        return await map_subagents(session, nap, row)

    async with open_session(Limits(breadth=1), capacity=Capacity(total=1)) as root:
        assert await map_subagents(root, lead, [[1, 2], [3]]) == [[1, 2], [3]]


@scheduled
async def test_two_maps_under_one_parent_take_turns():
    ended_at = {}

    async def run_map(count):
        assert await map_subagents(root, nap, [1] * count) == [1] * count
        ended_at[count] = trio.current_time()

    async with open_session(Limits(breadth=2)) as root:
        root.start_soon(run_map, 18)
        await trio.sleep(0.5)
        root.start_soon(run_map, 2)
    assert ended_at == {2: 3, 18: 10}


@scheduled
async def test_it_takes_the_slots_that_other_children_leave():
    async with open_session(Limits(breadth=2)) as root:
        start_monitor(root, forever)
        start_subagent(root, sleep, 1)
        start_subagent(root, sleep, 2)
        await map_subagents(root, nap, [10, 10])
        assert trio.current_time() == 12
        assert not root.observed


@scheduled
async def test_new_limits_apply_at_once():
    seen = []

    async def change_limits():
        await trio.sleep(1)
        root.set_limits(Limits(breadth=3))
        await trio.sleep(1)
        root.set_limits(Limits(breadth=1))

    async with open_session(Limits(breadth=1), observers=[seen.append]) as root:
        root.start_soon(change_limits)
        await map_subagents(root, nap, [10] * 5)
    assert [each.time for each in of_kind(seen, events.Admitted)] == [0, 1, 1, 11, 21]
    assert of_kind(seen, events.Refused) == []


@scheduled(count=20)
async def test_under_a_live_limit_no_map_loses_its_last_slot_to_another():
    seen = []

    async def lead(session, count):
        return len(await map_subagents(session, nap, [1] * count))

    limits = Limits(live=5, breadth=2)
    async with open_session(limits, observers=[seen.append]) as root:
        assert await map_subagents(root, lead, [6, 6]) == [6, 6]
    assert trio.current_time() == 5
    assert of_kind(seen, events.Refused) == []


@scheduled
async def test_live_slots_that_come_free_elsewhere_are_used_by_every_map():
    async def crowd(session):
        await map_subagents(session, nap, [2, 2])

    async def lead(session):
        await map_subagents(session, nap, [10, 10])

    async def late_lead(session):
        await trio.sleep(1)
        await lead(session)

    async with open_session(Limits(live=8)) as root:
        start_subagent(root, crowd)
        start_subagent(root, late_lead)
        start_subagent(root, late_lead)
        root.set_limits(Limits(live=7))
        await trio.sleep(0.5)
        root.set_limits(Limits(live=7, breadth=1))  # so that each lead gets one of the two left
        await trio.sleep(1)
        root.set_limits(Limits(live=7))
    assert trio.current_time() == 12


@scheduled
async def test_it_never_waits_for_live_slots_that_only_others_hold():
    async def lead(session, _):
        await map_subagents(session, nap, [1])

    async with open_session(Limits(live=2)) as root:
        with pytest.raises(SubagentConcurrencyError, match="None of them is yours"):
            await map_subagents(root, lead, range(2))
        assert (root.children, trio.current_time()) == ((), 0)


@scheduled(count=2)
async def test_a_grant_lets_one_more_item_past_a_full_gate():
    async with open_session(Limits(breadth=1)) as root:
        start_subagent(root, sleep, 5)
        with pytest.raises(SubagentConcurrencyError) as refused:
            start_subagent(root, sleep)
        ended_at = []
        await map_subagents(
            root,
            nap,
            [1, 1],
            grant=root.grant(refused.value),
            on_result=lambda *_: ended_at.append(trio.current_time()),
        )
    assert ended_at == [1, 6]


@scheduled
async def test_an_item_in_its_delay_lends_its_slot_and_then_goes_first():
    order = []

    async def work(session, item):
        order.append(item)
        await trio.sleep(1)
        if item == "a" and session.run == 1:
            raise ConnectionError
        return item

    async with open_session(Limits(breadth=1)) as root:
        assert await map_subagents(root, work, "abcd", retry=Retry()) == list("abcd")
    assert (order, trio.current_time()) == (list("abacd"), 5)


@scheduled(count=2)
async def test_items_and_callbacks_run_in_the_callers_context():
    label = contextvars.ContextVar("label")
    seen = set()

    async def work(session, item):
        seen.add(label.get())
        label.set("a child's")

    def items():
        for item in range(3):
            seen.add(current_session())
            yield item

    async with open_session(Limits(breadth=1)) as root:
        label.set("the caller's")
        await map_subagents(root, work, items(), on_result=lambda *_: seen.add(current_session()))
    assert seen == {"the caller's", root}


@scheduled
async def test_a_cancel_logs_the_errors_that_a_map_or_a_retry_was_holding(log):
    async def fail_once(session, item):
        if item == "fails" and session.run == 1:
            raise ValueError(item)
        await trio.sleep_forever()

    async with open_session() as root:
        for options in ({"return_exceptions": True}, {"retry": Retry()}):
            log.clear()
            with trio.move_on_after(60):
                await map_subagents(root, fail_once, ["fails", "hangs"], **options)
            assert [repr(error) for error in log.errors()] == ["ValueError('fails')"]
