"""Generated trees with maps, races, retries, messages, requests and subtree budgets."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nursery_guard import Budget, Capacity, Limits, SubagentTimeoutError, events, open_session
from nursery_guard._testing import play
from nursery_guard.notices import inbox_of, send
from nursery_guard.quota import Rate, open_quota
from nursery_guard.testing import InjectedError, assert_no_leaks, faults, run_seeded, trees
from tests.core.test_properties import MODELS, Model, abort, check_abort, limits, seeds, small
from tests.helpers import of_kind

generated = functools.partial(trees, faults=faults(), models=MODELS, max_nodes=12)
brief = settings(max_examples=settings.default.max_examples // 4)
abort_times = st.none() | st.integers(0, 6)


async def play_tree(tree, limits, permits=None, abort_at=None, quota=None, **options):
    seen = []
    options |= {"id": "r", "capacity": Capacity(total=permits), "observers": [seen.append]}
    with contextlib.suppress(InjectedError, SubagentTimeoutError):
        async with open_session(limits, **options) as root:
            if abort_at is not None:
                root.start_soon(abort, root, abort_at)
            await play.play(root, tree, quota)
    assert_no_leaks(root, *([quota] if quota else []))
    ended, admitted = (len(of_kind(seen, kind)) for kind in (events.Ended, events.Admitted))
    assert ended == admitted
    if abort_at is not None:
        check_abort(seen, tree)
    return seen


@contextlib.contextmanager
def noting_survivors(survivors):
    """Wrap the three calls, to note any session of theirs that is alive when they end."""

    async def checked(call, parent, fn, *args, **options):
        sessions = []

        async def noted(session, *args):
            sessions.append(session)
            await fn(session, *args)

        try:
            return await call(parent, noted, *args, name="by a pattern", **options)
        finally:
            survivors.extend(each for each in sessions if not each.state.ended)

    names = ("map_subagents", "race_subagents", "retry_subagent")
    wrapped = {name: functools.partial(checked, getattr(play, name)) for name in names}
    with mock.patch.multiple(play, **wrapped):
        yield


@brief
@given(generated(patterns=True), limits, small, abort_times, seeds)
def test_patterns_obey_the_limits_without_refusals_and_leave_nothing(
    tree, limits, permits, abort_at, seed
):
    survivors = []
    with noting_survivors(survivors):
        seen = run_seeded(play_tree, tree, limits, permits, abort_at, seed=seed)
    assert survivors == []
    model = Model(limits)
    for event in seen:
        if not isinstance(event, events.Refused):
            model.check(event)
        elif event.name == "by a pattern":
            assert not event.retryable


@brief
@given(generated(messages=True, patterns=True), small, abort_times, seeds)
def test_each_message_is_read_once_and_in_order_or_its_sender_is_told(
    tree, permits, abort_at, seed
):
    sent = {}

    def noted_send(child, text):
        send(child, text)
        sent[text] = child.session

    with mock.patch.object(play, "send", noted_send):
        seen = run_seeded(play_tree, tree, Limits(), permits, abort_at, seed=seed)
    readings = of_kind(seen, events.Progress)
    notices = [each.partial for each in readings]
    for session in sent.values():
        notices += inbox_of(session.parent).drain()
    assert Counter(notice.message for notice in notices) == Counter(sent.keys())
    for reader in set(sent.values()):
        read = [
            each.partial.message
            for each in readings
            if (each.session_id, each.run, each.partial.type) == (reader.id, reader.run, "message")
        ]
        addressed = [text for text, session in sent.items() if session is reader]
        assert read == addressed[: len(read)]


rates = st.builds(Rate, concurrent=small, requests_per_minute=st.none() | st.just(30))
budgets = st.none() | st.tuples(st.integers(1, 6), st.none(), st.booleans())


@pytest.mark.parametrize("gated", [False, True])
@brief
@given(generated(spending=True, patterns=True), rates, small, budgets, small, abort_times, seeds)
def test_no_tree_hangs_at_the_gate_or_leaks_a_lease_or_a_hold(
    gated, tree, rate, cap, budget, permits, abort_at, seed
):
    async def scenario():
        async with open_quota({"a": rate, "model": rate}, usd=cap) as quota:
            quota.pause("b", 2)
            options = {"budget": budget and Budget(*budget), "stale_after": 3}
            gate = quota if gated else None
            seen = await play_tree(tree, Limits(breadth=3), permits, abort_at, gate, **options)
            charged = sum(each.usd for each in of_kind(seen, events.Charged))
            assert quota.statistics().spent == (charged if gated else 0)
        return seen

    leases = {}
    for event in of_kind(run_seeded(scenario, seed=seed), events.LeaseChanged):
        leases[event.session_id, event.number] = event
        in_flight = Counter(each.rate for each in leases.values() if each.lease == "held")
        assert max(in_flight["a"], in_flight["model"]) <= (rate.concurrent or len(leases))
    assert {each.lease for each in leases.values()} <= {"free"}
