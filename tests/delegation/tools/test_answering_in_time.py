"""Callers that give up, and children that will not stop."""

import pytest
import trio

from nursery_guard import Capacity, Limits, spawn_subagent, start_subagent
from nursery_guard.approval import Answer, set_approver
from nursery_guard.config import Config
from nursery_guard.notices import inbox_of
from tests.delegation.tools.conftest import either_way, in_background, obey, task
from tests.helpers import scheduled, sleep


async def deaf(session, prompt):
    session.heartbeat("notes")
    with trio.CancelScope(shield=True):
        await trio.sleep(3600)
    return "late"


@scheduled
async def test_a_slow_task_goes_on_in_its_slot_and_answers_with_its_id(tree):
    async with tree(config=Config(task_timeout=60)) as (root, toolset):
        quick = await toolset.call(root, "task", task("5"), reply_within=20)
        assert (quick.state, inbox_of(root).drain()) == ("completed", [])
        slow = await toolset.call(root, "task", task("100"), reply_within=20)
        assert (slow.state, slow.is_error, trio.current_time()) == ("running", False, 25)
        assert (root.statistics().live, root.statistics().started) == (1, 2)
        notice, _ = await inbox_of(root).receive()
        assert (notice.task_id, notice.summary, trio.current_time()) == (slow.task_id, "100", 105)


@either_way
@scheduled(count=2)
async def test_waits_and_stops_answer_in_time_too(tree, tool):
    async with tree(deaf) as (root, toolset):
        id = await in_background(toolset, root, tool, "x")
        calls = [
            ("task_wait", {"task_id": id, "timeout": 500}),
            ("delegation_read", {"id": id}),
            ("task_stop", {"task_id": id}),
        ]
        states = [(await toolset.call(root, *call, reply_within=2)).state for call in calls]
        assert (states, trio.current_time()) == (["running"] * 3, 6)


@scheduled
async def test_the_time_to_reply_is_not_passed_on_to_a_subagents_own_calls(tree):
    async def run(session, prompt):
        if prompt == "middle":
            return (await toolset.call(session, "task", task("50"))).state
        return await obey(session, prompt)

    async with tree(run) as (root, toolset):
        id = (await toolset.call(root, "task", task("middle"), reply_within=5)).task_id
        assert ">completed<" in (await toolset.call(root, "task_wait", {"task_id": id})).text


@scheduled
async def test_the_time_to_reply_does_not_withdraw_a_question_to_the_person(tree):
    async def approver(request):
        await trio.sleep(30)
        return Answer.ALLOW_ONCE

    async with tree(limits=Limits(breadth=1)) as (root, toolset):
        set_approver(root, approver)
        start_subagent(root, sleep, 100)
        result = await toolset.call(root, "task", task("Over-limit reason: x\n9"), reply_within=5)
        assert (result.state, trio.current_time()) == ("running", 30)


@scheduled
async def test_a_cancelled_call_leaves_one_notice_at_once_with_the_id_and_the_partial_work(tree):
    async def call():
        with trio.move_on_after(1):
            await toolset.call(root, "task", task("x"))

    async with tree(deaf) as (root, toolset):
        root.start_soon(call)
        await trio.sleep(2)
        (notice,) = inbox_of(root).drain()
        assert (notice.status, notice.partial, notice.description) == ("stopped", "notes", "a job")
        await trio.sleep(4000)
        assert inbox_of(root).drain() == []
        result = await toolset.call(root, "task_wait", {"task_id": notice.task_id})
        assert (result.state, "notes" in result.text) == ("error", True)


@scheduled
async def test_a_call_that_is_cancelled_after_its_task_has_ended_loses_no_result(tree):
    async def middle(session):
        with trio.move_on_after(8) as scope:
            await toolset.call(session, "task", task("5"))
        return scope.cancelled_caught, [(n.status, n.summary) for n in inbox_of(session).drain()]

    async with tree(capacity=Capacity(total=1)) as (root, toolset):
        child = start_subagent(root, middle)
        await trio.sleep(1)
        start_subagent(root, sleep, 100)  # it takes the permit that the caller needs to go on
        assert await child.result() == (True, [("completed", "5")])


@scheduled
async def test_a_cancelled_resume_that_never_began_leaves_the_task_as_it_was(tree):
    async with tree() as (root, toolset):
        id = await in_background(toolset, root, "task", "9")
        with trio.move_on_after(1):
            await toolset.call(root, "task", task("x", task_id=id))
        notice, _ = await inbox_of(root).receive()
        assert (notice.status, trio.current_time()) == ("completed", 9)


@either_way
@pytest.mark.parametrize("total", [None, 1])
@scheduled(count=2)
async def test_a_stop_answers_after_the_grace_period_that_it_is_still_stopping(tree, tool, total):
    async def middle(session):
        id = await in_background(toolset, session, tool, "x")
        async with session.waiting():
            await trio.sleep(1)
        began = trio.current_time()
        result = await toolset.call(session, "task_stop", {"task_id": id})
        assert trio.current_time() - began == session.stop_grace
        assert (result.is_error, "still stopping" in result.text) == (False, True)
        assert (await inbox_of(session).receive())[0].status == "stopped"

    async def run(session, prompt):
        with trio.CancelScope(shield=True):
            async with session.waiting():  # so that it has no permit until it is stopped
                await trio.sleep(2)
        return await deaf(session, prompt)

    async with tree(run, capacity=Capacity(total=total)) as (root, toolset):
        await spawn_subagent(root, middle)


@scheduled
async def test_a_foreground_task_that_overruns_and_will_not_stop_holds_up_nobody(tree):
    async with tree(deaf, config=Config(task_timeout=60)) as (root, toolset):
        result = await toolset.call(root, "task", task("x"))
        assert trio.current_time() == 60 + root.stop_grace
        assert (result.state, "still stopping" in result.text) == ("running", True)
        notice, _ = await inbox_of(root).receive()
        result = await toolset.call(root, "task_wait", {"task_id": notice.task_id})
        assert "60 seconds at most" in result.text
