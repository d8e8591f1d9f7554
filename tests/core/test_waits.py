"""Waiting, and waits that could never end."""

import contextvars

import pytest
import trio
import trio.testing

from nursery_guard import (
    Budget,
    Capacity,
    DeadlockError,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from tests.helpers import forever, scheduled, sleep


async def wait_for(session, handles, names, after):
    """Wait for any of the named handles, and say how that went."""
    await trio.sleep(after)
    try:
        await wait_any(handles[name] for name in names)
    except DeadlockError:
        return "deadlock"
    return "ok"


@scheduled
async def test_a_result_can_be_had_late_repeatedly_and_from_several_tasks():
    seen = []

    async def collect():
        seen.append(await child.result())

    async with open_session() as root:
        child = start_subagent(root, sleep, 1, "x")
        root.start_soon(collect)
        root.start_soon(collect)
    await collect()
    assert seen == ["x"] * 3


@scheduled
async def test_wait_any():
    async with open_session() as root:
        slow, fast = start_subagent(root, sleep, 2), start_subagent(root, sleep, 1)
        assert await wait_any([slow, fast, fast]) is fast
        assert await wait_any([slow, fast]) is fast
        assert trio.current_time() == 1
        with pytest.raises(ValueError, match="children is empty"):
            await wait_any([])
        with pytest.raises(TypeError, match="each of children must be a Subagent"):
            await wait_any([root])
    assert await wait_any(iter([slow, fast])) is slow


@pytest.mark.parametrize(
    ("waits", "refused"),
    [
        ({"a": "a"}, "a"),
        ({"a": "b", "b": "a"}, "b"),
        ({"a": "b", "b": "c", "c": "a"}, "c"),
        ({"a": "bz", "b": "a"}, ""),
        ({"a": "az"}, ""),
        ({"a": "bc", "b": "a", "c": "a"}, "c"),
        ({"a": "bc", "b": "a", "c": "az"}, ""),
        ({"a": "c", "b": "c", "c": "z"}, ""),
        ({"a": "bz", "b": "c", "c": "ab"}, ""),
    ],
)
@scheduled
async def test_only_a_wait_that_closes_a_cycle_is_refused(waits, refused):
    async with open_session() as root:
        handles = {"z": start_subagent(root, sleep, 10)}
        for after, (name, targets) in enumerate(waits.items()):
            handles[name] = start_subagent(root, wait_for, handles, targets, after)
    assert "".join([name for name in waits if await handles[name].result() != "ok"]) == refused


@pytest.mark.parametrize("start", [start_subagent, start_monitor])
@scheduled
async def test_a_wait_on_an_ancestor_is_refused(start):
    async with open_session() as root:
        top = start_subagent(root, sleep, 5, name="top")
        middle = start_subagent(top.session, sleep, 5)
        with pytest.raises(DeadlockError, match=r"'low' .* cannot wait for 'top'"):
            await start(middle.session, lambda session: top.wait(), name="low").result()
        assert trio.current_time() == 0


@pytest.mark.parametrize(
    ("start", "verdict"), [(start_subagent, "deadlock"), (start_monitor, "ok")]
)
@scheduled
async def test_a_session_counts_as_waiting_on_its_subagents_but_not_its_monitors(start, verdict):
    async with open_session() as root:
        handles = {"a": start_subagent(root, sleep, 5)}
        start(handles["a"].session, wait_for, handles, "b", 0)
        handles["b"] = start_subagent(root, wait_for, handles, "a", 1)
        assert await handles["b"].result() == verdict


@scheduled
async def test_an_owner_cannot_wait_for_a_monitor_that_waits_for_it():
    async def owner(session):
        handles["m"] = start_monitor(session, wait_for, handles, "b", 0)
        return await wait_for(session, handles, "m", 2)

    async with open_session() as root:
        handles = {"a": start_subagent(root, owner)}
        handles["b"] = start_subagent(root, wait_for, handles, "a", 1)
        assert await handles["a"].result() == "deadlock"


@scheduled
async def test_a_resumed_run_counts_as_waiting_on_the_one_before():
    async with open_session() as root:
        handles = {}
        first = start_subagent(root, wait_for, handles, "b", 0)
        handles["b"] = resume_subagent(root, first, sleep)
        assert await first.result() == "deadlock"


@scheduled
async def test_a_run_can_wait_for_a_later_one_that_it_has_cancelled():
    async def first(session):
        second.cancel()
        await second.wait()

    async with open_session() as root:
        child = start_subagent(root, first)
        second = resume_subagent(root, child, sleep)
        await child.result()


@scheduled
async def test_a_cancelled_wait_is_no_longer_part_of_a_cycle():
    async def cancel_and_wait(session):
        await trio.sleep(1)
        handles["a"].cancel()
        return await wait_any([handles["a"]])

    async with open_session() as root:
        handles = {"b": start_subagent(root, cancel_and_wait)}
        handles["a"] = start_subagent(root, wait_for, handles, "b", 0)
        assert await handles["b"].result() is handles["a"]


@scheduled
async def test_the_caller_of_spawn_waits_on_the_child_even_under_another_parent():
    verdicts = []

    async def cleanup_waits_for_caller(session):
        caller.cancel()
        with trio.CancelScope(shield=True), pytest.raises(DeadlockError) as caught:
            await caller.wait()
        verdicts.append(caught.type)

    async with open_session() as root:
        caller = start_subagent(root, lambda _: spawn_subagent(root, cleanup_waits_for_caller))
    assert verdicts == [DeadlockError]


@scheduled
async def test_a_session_counts_as_waiting_on_a_root_opened_inside_it():
    async def host(session):
        async with open_session() as inner:
            sub = await spawn_subagent(inner, wait_for, handles, "b", 2)
            return sub, await start_monitor(inner, wait_for, handles, "a", 0).result()

    async with open_session() as root:
        handles = {"a": start_subagent(root, host)}
        handles["b"] = start_subagent(root, wait_for, handles, "a", 1)
        assert await handles["a"].result() == ("deadlock", "deadlock")


@scheduled
async def test_a_task_that_outlives_its_session_can_wait_for_anything():
    async def leave_a_task(session):
        outside.start_soon(wait_for, session, handles, "b", 1)

    async with trio.open_nursery() as outside, open_session() as root:
        handles = {"b": start_subagent(root, sleep, 2)}
        child = start_subagent(root, leave_a_task)
        await trio.sleep(1.5)
        assert child.state == "completed"


@scheduled
async def test_a_wait_belongs_to_the_calling_tasks_session():
    async def waits(session):
        async with root.waiting():
            await trio.sleep(2)
        await trio.sleep(2)

    async with trio.open_nursery() as outside, open_session() as root:
        child = start_subagent(root, waits)
        watched = start_monitor(root, forever)
        contextvars.Context().run(outside.start_soon, watched.wait)
        await trio.sleep(1)
        assert child.state == "waiting"
        await trio.sleep(2)
        assert child.state == "running"


@scheduled
async def test_on_end_is_called_once_before_any_waiter_and_is_no_wait(log):
    calls = []
    async with open_session() as root:
        child = start_subagent(root, sleep, 1, "value")
        child.on_end(broken := lambda: 1 / 0)
        child.on_end(lambda: calls.append((child.result_nowait(), root.statistics().live)))
        with pytest.raises(trio.WouldBlock):
            child.result_nowait()
        await child.wait()
        assert calls == [("value", 0)]
        child.on_end(lambda: calls.append("late"))
    assert calls == [("value", 0), "late"]
    assert [type(error) for error in log.errors()] == [ZeroDivisionError]
    assert log.messages == [f"callback {broken!r} raised an exception"]


@scheduled
async def test_a_refused_wait_is_still_a_checkpoint():
    async def wait_for_itself(session):
        with trio.testing.assert_checkpoints(), pytest.raises(DeadlockError):
            await child.wait()

    async with open_session() as root:
        child = start_subagent(root, wait_for_itself)
        await child.result()


@scheduled
async def test_a_monitor_of_a_nested_root_cannot_wait_for_the_session_around_it():
    async def host(session):
        async with open_session() as inner:
            monitor = start_monitor(inner, wait_for, handles, "a", 0)
            await trio.sleep(1)
        return monitor.result_nowait()

    async with open_session() as root:
        handles = {"a": start_subagent(root, host)}
        assert await handles["a"].result() == "deadlock"


@scheduled
async def test_a_waiter_that_belongs_to_no_session_is_part_of_no_cycle():
    async with trio.open_nursery() as outside, open_session() as root:
        handles = {"b": start_subagent(root, sleep, 2)}
        child = start_subagent(root, wait_for, handles, "b", 1)
        contextvars.Context().run(outside.start_soon, child.wait)
        assert await child.result() == "ok"


@scheduled
async def test_a_task_that_outlives_a_nested_root_no_longer_waits_for_the_session_around_it():
    async def host(session):
        async with open_session() as inner:
            outside.start_soon(wait_for, inner, handles, "b", 1)
        await trio.sleep(5)

    async with trio.open_nursery() as outside, open_session() as root:
        handles = {"b": start_subagent(root, sleep, 3)}
        child = start_subagent(root, host)
        await trio.sleep(2)
        assert child.state == "running"


async def wait_in_cleanup(session, wait):
    try:
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await wait()


@pytest.mark.parametrize("levels", [0, 1])
@pytest.mark.parametrize("waits_from", ["its cleanup", "the start"])
@scheduled
async def test_a_cycle_through_a_stopping_monitor_raises(waits_from, levels):
    broken = []

    async def wait_for(name):
        try:
            await handles[name].wait()
        except DeadlockError:
            broken.append(trio.current_time())

    async def watcher(session):
        if waits_from == "its cleanup":
            await wait_in_cleanup(session, lambda: wait_for("other"))
        with trio.CancelScope(shield=True):
            await wait_for("other")

    async def owner(session, levels):
        if levels:
            return await spawn_subagent(session, owner, levels - 1)
        start_monitor(session, watcher)
        return await trio.sleep(1)

    async with open_session() as root:
        handles = {
            "owner": start_subagent(root, owner, levels),
            "other": start_subagent(root, lambda session: wait_for("owner")),
        }
    assert broken == [1]


@scheduled
async def test_a_stopping_monitor_that_closes_no_cycle_disturbs_no_wait():
    async def owner(session):
        monitor = start_monitor(session, wait_in_cleanup, lambda: sleep(session, 5))
        await trio.sleep(1)
        monitor.cancel()
        await monitor.wait()
        return trio.current_time()

    async with open_session() as root:
        background = start_subagent(root, owner)
        assert await background.result() == 6
        assert await spawn_subagent(root, owner) == 12


@scheduled
async def test_a_cycle_through_a_line_of_resumes_skips_those_that_are_stopping():
    async def first(session):
        await trio.sleep(1)
        with pytest.raises(DeadlockError):
            await last.wait()
        await dropped.wait()

    async with open_session() as root:
        child = start_subagent(root, first, linked=True)
        dropped = resume_subagent(root, child, sleep, budget=Budget(usd=1, hard=True))
        dropped.session.start_soon(wait_in_cleanup, None, lambda: sleep(root, 5))
        resume_subagent(root, child, sleep, budget=Budget())
        last = resume_subagent(root, child, sleep)
        dropped.session.charge(usd=1)
    assert last.state == "completed"


@pytest.mark.parametrize("by", ["its timeout", "a scope", "an abort"])
@scheduled
async def test_an_exception_that_leaves_a_wait_is_not_lost_in_the_queue(by, log):
    error = KeyError()

    async def parent(session):
        with trio.move_on_after(5 if by == "a scope" else 99):
            async with session.waiting():
                start_subagent(root, sleep, 10)  # takes the permit
                raise error

    async with open_session(capacity=Capacity(total=1)) as root:
        child = start_subagent(root, parent, timeout=5 if by == "its timeout" else None)
        if by == "an abort":
            await trio.sleep(1)
            root.cancel()
    assert log.errors() == [error]
    assert child.state == {"its timeout": "timed_out", "a scope": "failed"}.get(by, "cancelled")


@scheduled
async def test_a_task_that_has_outlived_its_session_holds_nobody_up():
    async def leaks_a_task(session):
        nursery.start_soon(wait_late)

    async def wait_late():
        await trio.sleep(1)
        await other.wait()

    async def parent(session):
        await spawn_subagent(session, leaks_a_task)
        await trio.sleep(2)

    async with trio.open_nursery() as nursery, open_session() as root:
        first = start_subagent(root, parent)
        other = start_subagent(root, lambda session: first.wait())
    assert trio.current_time() == 2
