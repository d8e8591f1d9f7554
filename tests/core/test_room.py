"""What code that queues for slots needs to know: which gate is full, and when it may open."""

import re

import pytest
import trio

from nursery_guard import Limits, open_session, resume_subagent, start_monitor, start_subagent
from tests.helpers import scheduled, sleep


@scheduled(count=1)
async def test_the_full_gate_is_the_one_that_would_refuse():
    async with open_session(Limits(breadth=1, live=1)) as root:
        assert root.full_gate() is None
        child = start_subagent(root, sleep)
        assert (root.full_gate(), child.session.full_gate()) == ("breadth", "live")
        root.set_limits(Limits(breadth=2, live=2))
        assert root.full_gate() is None
        root.set_limits(Limits(breadth=None))
        assert root.full_gate() is None


@scheduled
async def test_a_watcher_hears_of_each_free_slot_and_of_new_limits():
    heard = []
    async with open_session() as root:
        with root.watch_room(lambda parent: heard.append((parent, trio.current_time()))):
            assert not root.observed
            start_monitor(root, sleep)
            second = resume_subagent(root, start_subagent(root, sleep), sleep)
            second.on_end(lambda: heard.append("on_end"))
            await second.wait()
            root.set_limits(Limits())
        start_subagent(root, sleep)
    assert heard == ["on_end", (root, 2), (None, 2)]


@scheduled(count=1)
async def test_a_watcher_that_raises_is_logged(log):
    async with open_session() as root:
        with root.watch_room(lambda parent: 1 / 0):
            assert await start_subagent(root, sleep, 1, "done").result() == "done"
    assert [type(error) for error in log.errors()] == [ZeroDivisionError]
    assert re.fullmatch(r"callback <function .*> raised an exception", log.messages[0])


async def test_a_watcher_must_be_a_function():
    async with open_session() as root:
        with pytest.raises(TypeError, match=r"^fn must be a function"), root.watch_room(None):
            pass
