"""Map, race, retry and messages, in every task order and with a cancel after every step."""

import contextlib

import pytest
import trio

from nursery_guard import Capacity, Limits, events, open_session, start_subagent
from nursery_guard.notices import MessageError, inbox_of, send
from nursery_guard.patterns import Retry, map_subagents, race_subagents, retry_subagent
from tests.explorer.test_scenarios import LONG, check_ends, prove
from tests.helpers import of_kind


async def echo(session, item):
    return item


async def fail_once(session, item):
    if session.run == 1:
        raise ConnectionError
    return item


def proving(call, log, limits, permits=None):
    """Prove `await call(root)` against a cancel of its caller and of the root."""

    async def scenario(cancels):
        seen, outcome = [], "cancelled"
        capacity = Capacity(total=permits)
        async with open_session(limits, capacity=capacity, observers=[seen.append]) as root:
            with trio.CancelScope() as caller:
                cancels.extend([caller.cancel, root.cancel])
                try:
                    outcome = await call(root)
                finally:
                    assert root.children == ()
        check_ends(root, seen)
        assert of_kind(seen, events.Refused) == []
        assert {type(error) for error in log.errors()} <= {ConnectionError}
        log.clear()
        return outcome

    return prove(scenario, log)


@pytest.mark.parametrize("breadth", [1, pytest.param(2, marks=LONG)])
def test_a_map_with_more_items_than_slots(breadth, log):
    items = "abc"[: breadth + 1]

    async def call(root):
        return "".join(await map_subagents(root, echo, items))

    assert proving(call, log, Limits(breadth=breadth)) == {items, "cancelled"}


@LONG
def test_two_maps_that_share_one_slot(log):
    async def call(root):
        results = []

        async def collect(item):
            results.extend(await map_subagents(root, echo, item))

        async with trio.open_nursery() as nursery:
            for item in "ab":
                nursery.start_soon(collect, item)
        return "".join(results)

    assert proving(call, log, Limits(breadth=1)) == {"ab", "ba", "cancelled"}


@pytest.mark.parametrize(("breadth", "winners"), [(1, "a"), pytest.param(2, "ab", marks=LONG)])
def test_a_race_of_two(breadth, winners, log):
    async def call(root):
        return await race_subagents(root, echo, "ab")

    assert proving(call, log, Limits(breadth=breadth)) == {*winners, "cancelled"}


def test_a_retry_on_one_tree_count(log):
    async def call(root):
        return await retry_subagent(root, fail_once, "a", retry=Retry(delay=0))

    assert proving(call, log, Limits(tree=1, breadth=1), permits=1) == {"a", "cancelled"}


def test_a_message_is_read_once_or_its_sender_is_told(log):
    async def scenario(cancels):
        seen, sent, read = [], [], []

        async def reader(session):
            read.extend(inbox_of(session).drain())

        async with open_session(observers=[seen.append]) as root:
            child = start_subagent(root, reader)
            cancels.append(child.cancel)
            for text in "ab":
                with contextlib.suppress(MessageError):
                    send(child, text)
                    sent.append(text)
                await trio.lowlevel.checkpoint()
        check_ends(root, seen)
        notices = [*read, *inbox_of(root).drain()]
        assert [notice.message for notice in notices] == sent
        return tuple(notice.type for notice in notices)

    assert prove(scenario, log) == {
        ("message", "message"),
        ("message", "undelivered"),
        ("undelivered",),
        ("undelivered", "undelivered"),
    }
