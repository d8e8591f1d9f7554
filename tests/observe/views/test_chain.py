"""Why a tree took as long as it did."""

import contextlib
import itertools

import attrs
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from nursery_guard import (
    Budget,
    Capacity,
    Limits,
    SubagentTimeoutError,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.report import chain_lines
from nursery_guard._observe.views.summary import as_data
from nursery_guard._observe.views.tree_drawing import tree_lines
from nursery_guard.approval import ask_to_spawn, set_approver
from nursery_guard.patterns import Retry, map_subagents, race_subagents, retry_subagent
from nursery_guard.testing import InjectedError, faults, play, run_seeded, trees
from tests.helpers import fail, forever, sleep, slow_cleanup
from tests.observe.views import folded, history_of, plain, waits_behind_a_hog


def segments(history):
    """Such as `a#2 running 5`: who, doing what, for how long."""
    found = []
    for each in critical_chain(history).segments:
        who = each.row.name + (f"#{each.row.run}" if each.row.run > 1 else "")
        found.append(f"{who} {each.phase.activity} {each.end - each.start:g}")
    return found


def chain_of(body, limits=None, permits=None):
    """The chain, which must be the same in several task orders."""
    first, *others = (
        segments(history_of(body, limits, seed, capacity=permits and Capacity(total=permits)))
        for seed in range(4)
    )
    assert others == [first] * 3
    return first


def lines(history):
    return [line.strip() for line in plain(chain_lines(history, critical_chain(history)))]


@pytest.mark.parametrize("permits", [None, 3])
def test_a_race_marks_its_winner_and_not_its_cancelled_losers(permits):
    async def body(root):
        await race_subagents(root, sleep, [30, 4, 9], name=str)
        await trio.sleep(1)

    assert chain_of(body, permits=permits) == ["4 running 4", "root running 1"]
    assert [row.name for row in critical_chain(history_of(body)).rows] == ["root", "4"]


def test_so_does_a_race_written_by_hand():
    async def body(root):
        contenders = [start_subagent(root, sleep, n, name=str(n)) for n in (30, 4)]
        await wait_any(contenders)
        contenders[0].cancel()
        await contenders[0].wait()

    assert chain_of(body) == ["4 running 4"]


def test_a_loser_counts_only_for_its_cleanup():
    async def contend(session, seconds):
        await (sleep if seconds == 4 else slow_cleanup)(session, seconds)

    async def body(root):
        await race_subagents(root, contend, [3, 4], name=str)

    assert chain_of(body) == ["4 running 4", "3 stopping 3"]


def test_on_a_real_clock_a_loser_that_stops_at_once_is_not_marked():
    seen = []

    async def body(root):
        await race_subagents(root, sleep, [30, 4], name=str)

    history_of(body, observers=[seen.append])
    delayed = [attrs.evolve(e, time=e.time + place * 1e-4) for place, e in enumerate(seen)]
    assert [row.name for row in critical_chain(folded(*delayed)).rows] == ["root", "4"]


def test_a_first_run_is_on_the_chain_when_a_resume_queues_behind_it():
    async def body(root):
        first = start_subagent(root, sleep, 20, name="a")
        await resume_subagent(root, first, sleep, 5, name="a").result()

    assert chain_of(body) == chain_of(body, permits=1) == ["a running 20", "a#2 running 5"]
    assert lines(history_of(body))[2].endswith("a (run 2) queued behind it")


def test_and_when_the_resume_follows_its_end():
    async def body(root):
        first = start_subagent(root, sleep, 20, name="a")
        await first.result()
        await resume_subagent(root, first, sleep, 5, name="a").result()

    assert chain_of(body) == ["a running 20", "a#2 running 5"]


def test_the_holder_of_the_only_permit_is_on_the_chain():
    expected = ["quick running 1", "hog running 60", "lead running 1"]
    assert chain_of(waits_behind_a_hog, permits=1) == expected
    history = history_of(waits_behind_a_hog, capacity=Capacity(total=1))
    assert lines(history)[-1].endswith("held the permit that lead queued for")


def test_queueing_to_get_a_permit_back_counts_as_queued():
    history = history_of(waits_behind_a_hog, capacity=Capacity(total=1))
    data = as_data([history], 0)
    lead = data["sessions"][1]
    assert (lead["queued"], lead["waiting"], lead["running"]) == (60, 1, 1)
    assert data["models"][0]["queued"] == 61


def test_the_live_view_says_queued_too():
    live = History(whole=False)

    async def body(root):
        root.start_soon(waits_behind_a_hog, root)
        await trio.sleep(30)
        assert plain(tree_lines(live, 9))[1].startswith("├─ lead queued")

    history_of(body, capacity=Capacity(total=1), observers=[live])


def test_a_holder_is_blamed_even_if_it_had_to_be_cancelled():
    async def body(root):
        hog = start_subagent(root, forever, name="hog")
        late = start_subagent(root, sleep, 2, name="late")
        await trio.sleep(60)
        hog.cancel()
        await late.result()

    assert chain_of(body, permits=1) == ["hog running 60", "late running 2"]


def test_a_pause_has_no_holder_and_shows_as_queued():
    capacity = Capacity()

    async def body(root):
        capacity.pause("acme", 7)
        await spawn_subagent(root, sleep, 2, name="a", model="acme/m")

    history = history_of(body, capacity=capacity)
    assert segments(history) == ["a queued 7", "a running 2"]
    assert lines(history)[0].endswith("time  queued for a permit 7.0s, running 2.0s")


def test_a_waiter_with_its_holders_name_is_told_by_its_id():
    history = history_of(
        lambda root: map_subagents(root, sleep, [1, 1]), capacity=Capacity(total=1)
    )
    assert lines(history)[2].endswith("held the permit that root.2 queued for")


def test_a_map_goes_through_the_items_that_freed_each_others_slots():
    async def body(root):
        await map_subagents(root, sleep, [5, 2, 4, 7, 3], name=str)

    assert chain_of(body, Limits(breadth=2)) == ["5 running 5", "7 running 7"]
    assert chain_of(body, permits=2) == ["5 running 5", "7 running 7"]


async def fails_at_first(session, seconds):
    await trio.sleep(seconds if session.run == 1 else 1)
    if session.run == 1 and seconds == 3:
        raise ConnectionError


def test_a_retry_goes_through_its_failed_attempt_and_its_back_off():
    async def body(root):
        await retry_subagent(root, fails_at_first, 3, name="a", retry=Retry(delay=2))

    first, back_off, second = segments(history_of(body))
    assert (first, back_off[:13], second) == ("a running 3", "root waiting ", "a#2 running 1")


def test_a_retry_in_a_map_is_not_put_down_to_an_item_that_ended_meanwhile():
    async def body(root):
        items = [3, 3.45, 3.6]  # the back-off ends between 3.5 and 3.75
        await map_subagents(root, fails_at_first, items, name=str, retry=Retry(delay=0.5))

    assert [row.name for row in critical_chain(history_of(body)).rows] == ["root", "3", "3"]


def test_work_beside_a_longer_child_is_not_on_the_chain():
    async def body(root):
        await trio.sleep(1)
        child = start_subagent(root, sleep, 10, name="a")
        await trio.sleep(4)
        await child.result()

    assert chain_of(body) == ["root running 1", "a running 10"]


def test_a_wait_for_a_sibling_leads_to_that_sibling():
    async def follow(session, other):
        await other.wait()
        await trio.sleep(2)

    async def body(root):
        await spawn_subagent(root, follow, start_subagent(root, sleep, 8, name="a"), name="b")

    assert chain_of(body) == ["a running 8", "b running 2"]


def test_a_wait_that_the_core_cannot_see_into_is_inferred_only_from_a_prompt_end():
    async def body(root):
        done = trio.Event()
        start_subagent(root, sleep, 5, name="signals").on_end(done.set)
        async with root.waiting():
            await done.wait()
        start_subagent(root, sleep, 2, name="bystander")
        async with root.waiting():
            await trio.sleep(9)

    assert chain_of(body) == ["signals running 5", "root waiting 9"]
    assert lines(history_of(body))[2].endswith("inferred")


def test_a_wait_for_a_person_is_nobody_elses():
    async def approver(request):
        await trio.sleep(5.1)
        return "Allow once"

    async def body(root):
        set_approver(root, approver)
        start_subagent(root, sleep, 5, name="bystander")
        await ask_to_spawn(
            root, lambda session, _: sleep(session), "Over-limit reason: x\ny", name="a"
        )

    assert chain_of(body, Limits(breadth=1)) == ["root waiting 5.1", "a running 1"]


def test_a_timeout_a_failure_and_a_monitors_cleanup_each_take_their_time():
    async def body(root):
        start_monitor(root, slow_cleanup, 2, name="monitor")
        with contextlib.suppress(SubagentTimeoutError):
            await spawn_subagent(root, slow_cleanup, 1, name="slow", timeout=6)
        with contextlib.suppress(KeyError):
            await spawn_subagent(root, fail, KeyError(), 3, name="bad")

    expected = ["slow running 6", "slow stopping 1", "bad running 3", "monitor stopping 2"]
    assert chain_of(body) == expected


async def gives_up_on_a_spawn(session):
    with trio.move_on_after(30):
        await spawn_subagent(session, forever, name="hung")


async def gives_up_on_a_handle(session):
    child = start_subagent(session, forever, name="hung")
    with trio.move_on_after(30):
        await child.result()
    child.cancel()


async def gives_up_on_a_map(session):
    seconds = {"quick": 1, "hung": 100, "late": 200}
    with trio.move_on_after(30):
        await map_subagents(
            session, lambda item, name: sleep(item, seconds[name]), seconds, name=str
        )


async def times_out_above_it(session):
    async def lead(session):
        await spawn_subagent(session, forever, name="hung")

    with contextlib.suppress(SubagentTimeoutError):
        await spawn_subagent(session, spawn_subagent, lead, timeout=30)


async def has_a_watchdog(session):
    async def watchdog():
        await trio.sleep(30)
        child.cancel()

    child = start_subagent(session, forever, name="hung")
    session.start_soon(watchdog)
    await child.wait()


@pytest.mark.parametrize(
    "body",
    [
        gives_up_on_a_spawn,
        gives_up_on_a_handle,
        gives_up_on_a_map,
        times_out_above_it,
        has_a_watchdog,
    ],
)
def test_a_hung_child_that_is_given_up_on_has_the_time(body):
    assert chain_of(body) == ["hung running 30"]

    seen = []
    history_of(body, observers=[seen.append])
    delayed = [attrs.evolve(e, time=e.time + place * 1e-4) for place, e in enumerate(seen)]
    longest = max(critical_chain(folded(*delayed)).segments, key=lambda each: each.end - each.start)
    assert longest.row.name == "hung"


def test_and_then_its_cleanup():
    async def body(root):
        with trio.move_on_after(30):
            await spawn_subagent(root, slow_cleanup, 2, name="hung")

    assert chain_of(body) == ["hung running 30", "hung stopping 2"]


def test_a_child_that_is_cancelled_long_after_a_wait_is_not_blamed_for_it():
    async def body(root):
        bystander = start_subagent(root, forever)
        async with root.waiting():
            await trio.sleep(9)
        await trio.sleep(1)
        bystander.cancel()

    assert chain_of(body) == ["root waiting 9", "root running 1"]


def test_a_permit_that_a_cancelled_loser_never_used_is_put_down_to_the_winner():
    async def body(root):
        async def race():
            await race_subagents(root, sleep, [6, 7, 8], name=str)

        root.start_soon(race)
        await trio.sleep(1)
        await spawn_subagent(root, sleep, 2, name="next")

    assert chain_of(body, permits=1) == ["6 running 6", "next running 2"]


def test_a_wait_for_room_in_a_budget_leads_to_the_run_that_held_it():
    async def buy(session, seconds):
        await trio.sleep(1 / seconds)
        async with session.expense(usd=0.8):
            await trio.sleep(seconds)
            session.charge(usd=0.1)

    def body(root):
        return map_subagents(root, buy, [20, 2], name=str, budget=Budget(usd=1))

    assert chain_of(body) == ["20 running 20.05", "2 running 2"]
    blame = "held the room in the budget that 2 waited for · inferred"
    assert lines(history_of(body))[2].endswith(blame)


def test_a_throttled_block_shows_as_what_it_is():
    async def work(session):
        for reason, seconds in ("back-off", 4), ("tool", 2):
            with session.throttled(reason):
                await trio.sleep(seconds)

    assert chain_of(lambda root: spawn_subagent(root, work)) == [
        "work throttled 4",
        "work running 2",
    ]


def test_a_trace_that_stops_in_mid_wait_leads_to_what_is_still_going():
    seen = []

    async def body(root):
        child = start_subagent(root, sleep, 9, name="a")
        root.start_soon(child.wait)
        await trio.sleep(5)
        child.session.charge(tokens=1)

    history_of(body, observers=[seen.append])
    cut = next(place for place, event in enumerate(seen) if isinstance(event, events.Charged))
    assert segments(folded(*seen[: cut + 1])) == ["a running 5"]


@settings(max_examples=60)
@given(
    trees(faults=faults(), models=[None, "a/x"], patterns=True, spending=True),
    st.none() | st.integers(1, 3),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_the_chain_covers_the_whole_run_with_no_gap(tree, permits, real_clock, random):
    seen = []

    async def scenario():
        capacity = permits and Capacity(total=permits)
        with contextlib.suppress(InjectedError):
            async with open_session(capacity=capacity, observers=[seen.append]) as root:
                await play(root, tree)

    run_seeded(scenario, seed=0)
    if real_clock:  # on which every event takes a little time
        delays = itertools.accumulate(random.choice([1e-5, 0.02, 0.3]) for _ in seen)
        seen = [attrs.evolve(e, time=e.time + delay) for e, delay in zip(seen, delays, strict=True)]
    history = folded(*seen)
    chain, [root] = critical_chain(history), history.roots
    starts = [segment.start for segment in chain.segments]
    ends = [segment.end for segment in chain.segments]
    assert [*starts, root.end] == [root.start, *ends]
    for segment in chain.segments:
        stretches = [
            (a, b) for a, b, phase in segment.row.spans(root.end) if phase is segment.phase
        ]
        [(first, last)] = stretches
        assert first <= segment.start < segment.end <= last


@settings(max_examples=40)
@given(trees(models=[None, "a/x"]), st.none() | st.integers(1, 3))
def test_where_nothing_goes_wrong_every_wait_leads_to_somebodys_work(tree, permits):
    capacity = permits and Capacity(total=permits)
    history = history_of(lambda root: play(root, tree), capacity=capacity)
    assert {each.phase.activity for each in critical_chain(history).segments} <= {"running"}
