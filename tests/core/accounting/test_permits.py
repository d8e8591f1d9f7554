"""The queue against the rule as it is stated: go through all the waiters, oldest first."""

from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from nursery_guard._core.accounting.permits import PermitQueue, Sizes

MODELS = [None, "a/x", "a/x", "a/y", "b/x", "b/x", "a/y", "b/y"]
small = st.none() | st.integers(1, 3)
sizes = st.builds(
    Sizes,
    small,
    small,
    st.dictionaries(st.just("a"), small),
    st.dictionaries(st.just("a/y"), small),
)
steps = st.one_of(
    st.tuples(st.sampled_from(["request", "request", "drop", "seize"]), st.integers(0, 7)),
    st.tuples(st.just("pause"), st.sampled_from("ab")),
    st.tuples(st.just("resize"), sizes),
)


@given(sizes, st.lists(steps, min_size=30, max_size=60))
def test_the_queue_serves_as_a_plain_scan_would(sizes, steps):
    queue, held, queued, paused = PermitQueue(sizes), set(), set(), set()
    tickets = [queue.issue(model, "id", Mock()) for model in MODELS]
    for step, what in steps:
        if step == "pause":
            paused ^= {what}
            queue.set_paused(what, what in paused)
        elif step == "resize":
            queue.resize(sizes := what)
        else:
            getattr(queue, step)(tickets[what])
            held = {"request": held, "drop": held - {what}, "seize": held | {what}}[step]
            queued = (queued | {what} if step == "request" else queued - {what}) - held
        for index in sorted(queued):
            pool, limit = sizes.pool_for(MODELS[index])
            in_pool = sum(sizes.pool_for(MODELS[each])[0] == pool for each in held)
            has_room = in_pool < (limit or 99) and len(held) < (sizes.total or 99)
            if has_room and (MODELS[index] or "-")[0] not in paused:
                held, queued = held | {index}, queued - {index}
        assert {t.order for t in queue.waiters()} == queued
        assert {t.order for t in tickets if t.queued} == queued
        assert {t.order for pool in queue.pools.values() for t in pool.holders} == held
        assert queue.in_use == len(held)


def test_waiters_that_give_up_leave_nothing_behind():
    queue = PermitQueue(Sizes(1, None, {}, {}))
    for _ in range(2):
        queue.request(queue.issue(None, "id", Mock()))
    for _ in range(1000):
        queue.request(ticket := queue.issue(None, "id", None))
        queue.drop(ticket)
    assert len(queue.pools[None].line._heap) <= 2


def test_a_holder_that_asks_again_still_holds_one_permit():
    queue = PermitQueue(Sizes(2, None, {}, {}))
    ticket = queue.issue(None, "id", Mock())
    for _ in range(2):
        queue.request(ticket)
    assert (queue.in_use, queue.waiters()) == (1, [])
