"""Messages to a running loop."""

import pytest
import trio

from nursery_guard import start_subagent
from nursery_guard.notices import inbox_of, parse_notices, send
from nursery_guard.testing import Call, Reply, ScriptedModel
from tests.helpers import scheduled
from tests.models.loop import task, task_id, tree


def messages_in(request):
    told = "".join(m["content"] for m in request.messages if m["role"] != "assistant")
    return [notice.message for notice in parse_notices(told) if notice.type == "message"]


async def steer(model, *texts, **options):
    """Send the texts to a child after a second. Returns its answer."""
    async with tree(model, **options) as (root, loop):
        child = start_subagent(root, loop.run, "Job")
        await trio.sleep(1)
        for text in texts:
            send(child, text)
        result = await child.result()
        assert inbox_of(root).drain() == []
        return result


@scheduled(count=3)
async def test_messages_are_given_once_and_in_order_at_the_next_turn():
    model = ScriptedModel([Call("nap", {"seconds": 5}), Call("nap"), "ok"])
    await steer(model, "first", "second")
    assert list(map(messages_in, model.requests)) == [[], *[["first", "second"]] * 2]


@scheduled(count=3)
async def test_one_that_arrives_during_the_last_reply_earns_another_turn():
    model = ScriptedModel([Reply("early", delay=5), "late"])
    assert await steer(model, "wait", loop={"max_turns": 1}) == "late"
    assert messages_in(model.requests[-1]) == ["wait"]


@pytest.mark.parametrize("calls_task_wait", [False, True])
@scheduled(count=3)
async def test_one_wakes_a_loop_that_waits_for_background_work(calls_task_wait):
    heard_at = []

    def script(request):
        if request.prompt == "Slow":
            return Reply("found", delay=100)
        if request.last == "Job":
            return task("Slow", background=True)
        if messages_in(request):
            heard_at.append(trio.current_time())
        elif calls_task_wait:
            return Call("task_wait", {"task_id": task_id(request.last)})
        return "ok"

    await steer(ScriptedModel(script), "news")
    assert heard_at == [1, 100]
