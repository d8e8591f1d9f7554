"""What map, race and retry have in common: who may call them, and what they leave behind."""

import gc
import itertools
import weakref

import attrs
import pytest
import trio

from nursery_guard import (
    Capacity,
    DeadlockError,
    Limits,
    SessionClosedError,
    SubagentCancelledError,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.patterns import (
    NoWinnerError,
    Retry,
    map_subagents,
    race_subagents,
    retry_subagent,
)
from nursery_guard.testing import assert_no_leaks
from tests.core.patterns.work import act, nap
from tests.helpers import forever, of_kind, scheduled, slow_cleanup


async def by_map(parent, fn, item, **options):
    return (await map_subagents(parent, fn, [item], **options))[0]


async def by_race(parent, fn, item, **options):
    return await race_subagents(parent, fn, [item], **options)


every_call = pytest.mark.parametrize("call", [by_map, by_race, retry_subagent])


@every_call
@scheduled
async def test_a_cancel_unwinds_only_once_the_cleanup_is_done(call, log):
    async with open_session() as root:
        with trio.move_on_after(1) as scope:
            await call(root, slow_cleanup, 2)
        assert (scope.cancelled_caught, root.children, trio.current_time()) == (True, (), 3)
    assert log.records == []


@every_call
@scheduled(count=2)
async def test_a_cancel_during_a_delay_is_prompt_and_logs_the_error(call, log):
    error = ConnectionError()
    async with open_session() as root:
        with trio.move_on_after(1):
            await call(root, act, (0, error), retry=Retry(delay=60))
    assert (trio.current_time(), log.errors()) == (1, [error])


@every_call
@scheduled(count=1)
async def test_a_caller_that_is_already_cancelled_starts_nothing(call):
    seen = []
    async with open_session(observers=[seen.append]) as root:
        with trio.CancelScope(deadline=0) as scope:
            await call(root, nap, 1)
    assert (scope.cancelled_caught, of_kind(seen, events.Admitted)) == (True, [])


@every_call
@scheduled
async def test_a_cancelled_call_hands_on_its_place_in_the_line(call):
    async def impatient():
        with trio.move_on_after(1):
            await call(root, nap, 9)

    async with open_session(Limits(breadth=1)) as root:
        holder = start_subagent(root, forever)
        root.start_soon(impatient)
        await trio.sleep(0.5)
        root.start_soon(call, root, nap, 1)
        await trio.sleep(0.5)
        holder.cancel()
    assert trio.current_time() == 2
    assert not root.observed


@every_call
@scheduled
async def test_the_parents_own_call_is_cancelled_with_it(call, log):
    raised = []

    async def lead(session):
        try:
            await call(session, nap, 9)
        except BaseException as error:
            raised.append(type(error))
            raise

    async with open_session() as root:
        child = start_subagent(root, lead)
        await trio.sleep(1)
        child.cancel()
    assert (raised, log.records) == ([trio.Cancelled], [])


@every_call
@scheduled
async def test_a_caller_that_outlives_the_parent_is_told(call):
    async def cancel_soon():
        await trio.sleep(1)
        parent.cancel()

    async with open_session() as root:
        parent = start_subagent(root, slow_cleanup, 2)
        root.start_soon(cancel_soon)
        for _ in ("as it stops", "once it is stopping"):
            with pytest.raises(SubagentCancelledError):
                await call(parent.session, nap, 9)
            assert trio.current_time() == 1
        await parent.wait()
        with pytest.raises(SessionClosedError):
            await call(parent.session, nap, 9)


@scheduled(count=2)
async def test_a_stopping_parent_does_not_run_through_the_items():
    reported = []
    async with open_session() as root:
        root.cancel()
        with trio.CancelScope(shield=True), pytest.raises(SubagentCancelledError):
            await map_subagents(
                root,
                nap,
                itertools.count(),
                return_exceptions=True,
                on_result=lambda item, value: reported.append(item),
            )
    assert reported == []


@scheduled(count=2)
async def test_a_name_function_that_stops_the_parent_starts_nothing():
    async with open_session() as root:
        await map_subagents(root, nap, [1, 2], name=lambda item: root.cancel() or "late")
        pytest.fail("the cancel should have left the block")
    assert root.statistics().started == 0


@every_call
@scheduled
async def test_the_permit_that_is_given_up_is_the_callers(call):
    async def sibling(session):
        return await call(session.parent, nap, 1)

    async with open_session(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, sibling) == 1


@every_call
@scheduled(count=2)
async def test_a_task_outside_every_session_may_call(call):
    async def host(task_status):
        async with open_session(Limits(breadth=1)) as root:
            start_subagent(root, nap, 1)
            task_status.started(root)
            await trio.sleep(9)

    async with trio.open_nursery() as nursery:
        assert await call(await nursery.start(host), nap, 1) == 1
        assert trio.current_time() == 2


@every_call
@scheduled
async def test_callers_that_hold_all_the_slots_they_wait_for_do_not_hang(call):
    async def sibling(session):
        try:
            return await call(session.parent, nap, 1)
        except DeadlockError:
            return 0

    async with open_session(Limits(breadth=2)) as root:
        siblings = [start_subagent(root, sibling) for _ in range(2)]
        assert sorted([await each.result() for each in siblings]) == [0, 1]


@scheduled
async def test_an_item_that_waits_for_a_caller_from_another_session_does_not_hang():
    async def item(session, seconds):
        await trio.sleep(seconds)
        if seconds == 1:
            await caller.wait()

    async def sibling(session):
        await map_subagents(root, item, [2, 1])

    async with open_session() as root:
        caller = start_subagent(root, sibling)
        with pytest.raises(DeadlockError):
            await caller.result()
        assert root.children == ()


@every_call
@scheduled(count=2)
async def test_inside_an_expense_it_is_a_deadlock_error_and_nothing_starts(call):
    async def payer(session):
        async with session.expense(usd=1):
            with pytest.raises(DeadlockError):
                await call(session, nap, 1)
        return session.statistics().started

    async with open_session(capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, payer) == 1
    assert_no_leaks(root)


def raising_iterator(error):
    yield from (9, 1)
    raise error


def raise_for(culprit, error):
    def callback(item, *_):
        if item == culprit:
            raise error
        return "fine"

    return callback


@pytest.mark.parametrize("error", [KeyError(), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("source", ["items", "name", "on_result", "accept"])
@scheduled(count=2)
async def test_an_error_from_a_callback_cancels_the_rest_and_is_raised(source, error, log):
    async with open_session(Limits(breadth=2)) as root:
        with pytest.raises(type(error)) as caught:  # noqa: PT012
            if source == "items":
                await map_subagents(root, nap, raising_iterator(error), return_exceptions=True)
            elif source == "name":
                await map_subagents(root, nap, [9, 1, 2], name=raise_for(2, error))
            elif source == "on_result":
                await map_subagents(root, nap, [9, 1, 2], on_result=raise_for(1, error))
            else:
                await race_subagents(root, nap, [9, 1, 2], accept=raise_for(1, error))
        assert (root.children, root.statistics().started, trio.current_time()) == ((), 2, 1)
    assert (caught.value, log.records) == (error, [])


@scheduled
async def test_a_callback_that_has_raised_is_not_called_again(log):
    async with open_session() as root:
        with pytest.raises(KeyError):
            await map_subagents(root, nap, [1] * 4, on_result=raise_for(1, KeyError()))
    assert log.records == []


@scheduled
async def test_a_failure_is_logged_if_a_cancel_comes_during_the_others_cleanup(log):
    error = ValueError()

    async def work(session, fails):
        await (act(session, (1, error)) if fails else slow_cleanup(session, 3))

    async with open_session() as root:
        with trio.move_on_after(2):
            await map_subagents(root, work, [False, True])
        assert (root.children, trio.current_time()) == ((), 4)
    assert log.errors() == [error]


@attrs.frozen
class Hostile(Exception):
    """It is false, has no text, and refuses every new attribute."""

    def __bool__(self):
        return False

    def __str__(self):
        raise KeyError

    def __getattr__(self, name):
        raise KeyError(name)


@scheduled(count=1)
async def test_an_exception_with_strange_habits_is_still_raised_as_itself():
    error = Hostile()
    async with open_session() as root:
        with pytest.raises(Hostile) as caught:
            await retry_subagent(root, act, (1, error))
        assert caught.value is error
        with pytest.raises(NoWinnerError, match="1 failed"):
            await race_subagents(root, act, [(1, error)])
        assert await race_subagents(root, act, [(1, error), (2, "won")]) == "won"


async def async_callback(*_):
    pass


@pytest.mark.parametrize(
    ("call", "arguments", "words"),
    [
        (map_subagents, {"parent": None}, "parent must be a Session"),
        (map_subagents, {"fn": 3}, "fn must be a function"),
        (map_subagents, {"items": 3}, "items must be a list"),
        (map_subagents, {"retry": 3}, "retry must be a Retry"),
        (map_subagents, {"name": 3}, "name must be a str"),
        (map_subagents, {"name": lambda item: item}, "name must be a str"),
        (map_subagents, {"timeout": "1"}, "timeout must be a number"),
        (map_subagents, {"items": [], "linked": True}, "there is no option 'linked'"),
        (map_subagents, {"return_exceptions": "no"}, "return_exceptions must be a bool"),
        (map_subagents, {"on_result": async_callback}, "on_result must be a plain function"),
        (map_subagents, {"on_result": lambda *_: async_callback()}, "must be a plain function"),
        (race_subagents, {"accept": "yes"}, "accept must be a function"),
        (race_subagents, {"accept": async_callback}, "accept must be a plain function"),
        (race_subagents, {"accept": lambda _: async_callback()}, "must be a plain function"),
    ],
)
@scheduled(count=1)
async def test_misuse_names_the_argument(call, arguments, words):
    async with open_session() as root:
        with pytest.raises(TypeError, match=words):
            await call(**{"parent": root, "fn": nap, "items": [1], **arguments})


@every_call
async def test_a_call_from_another_thread_is_refused(call):
    async with open_session(Limits(breadth=1)) as root:
        await call(root, nap, 0)
        holder = start_subagent(root, forever)
        with pytest.raises(RuntimeError, match="thread"):
            await trio.to_thread.run_sync(trio.run, call, root, nap, 0)
        assert not root.observed
        holder.cancel()


@scheduled
async def test_the_trace_names_the_subagent_that_the_caller_really_waited_for():
    seen = []

    async def lead(session):
        await map_subagents(session, nap, [1, 3, 2])
        await race_subagents(session, nap, [2, 1, 3])
        with pytest.raises(KeyError):
            await map_subagents(session, act, [(2, None), (1, KeyError()), (3, None)])
        with pytest.raises(KeyError):
            await retry_subagent(session, act, (1, KeyError()))

    async with open_session(id="r", observers=[seen.append]) as root:
        await spawn_subagent(root, lead)
    woken = [
        (each.woken_by, each.woken_by_run)
        for each in of_kind(seen, events.StateChanged)
        if (each.session_id, each.previous) == ("r.1", "waiting")
    ]
    assert woken == [("r.1.2", 1), ("r.1.5", 1), ("r.1.8", 1), ("r.1.10", 3)]


@scheduled(count=1)
async def test_a_long_map_keeps_no_session_that_has_ended():
    sessions = weakref.WeakSet()

    async def work(session, item):
        sessions.add(session)
        if item == 99:
            gc.collect(1)
            return len(sessions)
        return None

    async with open_session(Limits(breadth=2)) as root:
        assert (await map_subagents(root, work, range(100)))[-1] <= 4
