"""Rows, limits and caps, on a virtual clock."""

import itertools
from contextlib import suppress

import pandas
import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    DepthLimitError,
    Limits,
    events,
    open_session,
    spawn_subagent,
)
from nursery_guard.config import Config
from nursery_guard.host import open_host
from nursery_guard.journal import JournalError
from nursery_guard.meter import async_client
from nursery_guard.sweeps import Row, sweep
from nursery_guard.testing import Call, Reply, ScriptedModel
from tests.helpers import of_kind, scheduled, sleep
from tests.metering.helpers import config_of, post
from tests.metering.provider import Provider

once = scheduled(count=1)


def asking(provider, turns=1, **fields):
    """An agent whose every request is the same. It gives the length of each reply."""
    http = async_client(transport=provider.transport)

    async def agent(session, item=None):
        replies = [(await post(http, **fields)).raise_for_status().json() for _ in range(turns)]
        return [reply["usage"]["completion_tokens"] for reply in replies]

    return agent


def states(rows):
    return [(state, len(list(same))) for state, same in itertools.groupby(r.state for r in rows)]


@scheduled
async def test_each_item_is_the_root_of_its_own_tree_and_fails_alone():
    async def fn(session, item):
        assert session.root is session
        session.charge(usd=0.25, tokens=item)
        await spawn_subagent(session, sleep, 4 - item)
        if item == 2:
            session.cancel()
            await trio.sleep_forever()
        return 3 // item

    seen = []
    rows = await sweep(fn, iter(range(4)), observers=[seen.append])
    assert [(row.item, row.value, row.state, row.seconds) for row in rows] == [
        (0, None, "failed", 4),
        (1, 3, "completed", 3),
        (2, None, "cancelled", 2),
        (3, 1, "completed", 1),
    ]
    assert [type(row.error) for row in rows] == [ZeroDivisionError, *[type(None)] * 3]
    assert [(row.usd, row.tokens, row.subagents) for row in rows] == [
        (0.25, n, 1) for n in range(4)
    ]
    opened = {event.session_id for event in of_kind(seen, events.Opened)}
    assert sorted(opened) == [row.root_id for row in rows]

    table = pandas.DataFrame(rows)
    columns = "item value error state usd tokens requests subagents seconds root_id"
    assert (list(table), table.usd.sum()) == (columns.split(), 1)


@scheduled
async def test_items_begin_in_order_and_only_so_many_run_at_once():
    async def fn(session, item):
        began = trio.current_time()
        await trio.sleep(1)
        return began

    start = trio.current_time()
    rows = await sweep(fn, range(7), parallel=3)
    assert [row.value - start for row in rows] == [0, 0, 0, 1, 1, 1, 2]
    assert await sweep(fn, []) == []


@once
async def test_a_plain_function_is_told_what_to_do():
    [row] = await sweep(lambda session, item: item, [1])
    assert "must be an async function, or in_thread(fn)" in str(row.error)


@once
async def test_there_may_be_more_items_than_a_tree_may_have_subagents():
    assert states(await sweep(sleep, [0] * 250)) == [("completed", 250)]


@once
async def test_limits_come_from_the_item_or_the_config(tmp_path):
    async def deepest(session, item=None):
        try:
            return await spawn_subagent(session, deepest)
        except DepthLimitError:
            return session.depth

    async def values(**options):
        return [row.value for row in await sweep(deepest, [1, 3], **options)]

    config = config_of(tmp_path, "[limits]\ndepth = 2")
    assert await values(config=config) == [2, 2]
    assert await values(config=config, limits=Limits(depth=4)) == [4, 4]
    assert await values(config=config, limits=lambda depth: Limits(depth=depth)) == [1, 3]


@scheduled
async def test_a_row_counts_the_trees_that_its_function_opens():
    provider = Provider(delay=1)
    ask = asking(provider)

    async def inner(session):
        async with open_session() as root:
            await spawn_subagent(root, sleep)
        async with open_session() as root:
            await spawn_subagent(root, ask)
            await spawn_subagent(root, ask)

    async def fn(session, item):
        await ask(session)
        async with open_session() as root:
            await spawn_subagent(root, inner)

    seen = []
    rows = await sweep(fn, "ab", observers=[seen.append])
    assert len(of_kind(seen, events.Requested)) == len(of_kind(seen, events.Charged)) == 6
    assert [(row.requests, row.subagents) for row in rows] == [(3, 4)] * 2
    assert sum(row.usd for row in rows) == pytest.approx(provider.usd)
    assert sum(row.tokens for row in rows) == provider.tokens


@once
async def test_an_unknown_cost_is_none_and_a_configs_price_makes_it_known(tmp_path):
    provider = Provider()
    agent = asking(provider, model="home-made")
    [row] = await sweep(agent, [0])
    assert (row.state, row.usd, row.tokens) == ("completed", None, provider.tokens)
    config = config_of(tmp_path, "[prices.home-made]\ninput = 0\noutput = 10")
    assert (await sweep(agent, [0], config=config))[0].usd == 0.001


@scheduled
async def test_an_items_spent_budget_is_a_typed_error_that_touches_no_other(log):
    provider = Provider(output=300, delay=1)

    async def fn(session, turns):
        return await asking(provider, turns)(session)

    rows = await sweep(fn, [1, 50, 2], usd_each=0.01)
    assert [row.value for row in rows] == [[300], None, [300, 300]]
    error = rows[1].error
    assert (type(error), error.limit, error.budget_of) == (
        BudgetExhaustedError,
        0.01,
        rows[1].root_id,
    )
    assert 0.009 < rows[1].usd <= 0.01
    assert log.errors() == []


@once
async def test_a_configs_budget_is_for_each_item_and_usd_each_replaces_only_its_dollars(tmp_path):
    async def fn(session, item):
        session.charge(usd=1)
        return repr(session.budget), session.budget.spent.usd

    config = config_of(tmp_path, "[budget]\nusd = 2\ntokens = 9\nhard = true")
    for usd_each, usd in [(None, 2.0), (3, 3.0)]:
        rows = await sweep(fn, "abc", config=config, usd_each=usd_each)
        assert {row.value for row in rows} == {(f"Budget(usd={usd}, tokens=9, hard=True)", 1)}


@pytest.mark.parametrize(
    ("output", "usd", "usd_each"),
    [(1000, 1, None), (1000, 1, 0.1), (1000, 1, 5), (8, 0.02, None)],
)
@once
async def test_a_small_cap_buys_whole_answers_and_leaves_the_rest_not_started(
    output, usd, usd_each
):
    provider = Provider(output=output, delay=1)
    rows = await sweep(asking(provider, 3), range(100), parallel=100, usd=usd, usd_each=usd_each)
    whole = [row for row in rows if row.value == [output] * 3]
    assert 0.8 * usd < sum(row.usd for row in whole) <= provider.usd + 1e-9 <= usd
    assert rows[: len(whole)] == whole
    assert rows[len(whole) + 1 :] == [Row(item) for item in range(len(whole) + 1, 100)]


@once
async def test_a_cap_leaves_room_for_the_last_turns_of_hosts_and_no_forced_answer_counts():
    def script(request):
        is_forced = request.body.get("tool_choice") == "none"
        job = {"description": "A job", "prompt": "Help.", "subagent_type": "general"}
        if "task" in request.tools and len(request.messages) == 2 and not is_forced:
            return Reply("", [Call("task", job)] * 2, delay=1, usage=(1000, 50))
        return Reply("forced" if is_forced else "whole", delay=1, usage=(1000, 200))

    async def fn(session, depth):
        config, model = Config(limits=Limits(depth=depth)), ScriptedModel(script)
        async with open_host(config, model="openai/gpt-4o", transport=model) as host:
            await host.run("Work.")
        return {request.body.get("tool_choice") for request in model.requests}

    rows = await sweep(fn, [1, 2] * 50, parallel=100, usd=0.4)
    whole = [row for row in rows if row.state == "completed"]
    assert [row for row in whole if "none" in row.value] == []
    assert {(row.requests, row.subagents) for row in whole} == {(1, 0), (4, 2)}
    assert sum(row.usd for row in whole) > 0.3
    assert {row.state for row in rows[len(whole) + 1 :]} == {"not_started"}


@once
async def test_only_the_sweeps_own_cap_fails_an_item_that_catches_its_refusal():
    async def fn(session, wanted):
        session.charge(usd=0.1)
        with suppress(BudgetExhaustedError), session.reserve(usd=wanted):
            pass
        with suppress(DepthLimitError):
            await spawn_subagent(session, sleep)

    rows = await sweep(fn, [2, 0], usd=1)
    assert [(row.state, row.usd) for row in rows] == [("failed", 0.1), ("not_started", 0)]
    assert (type(rows[0].error), rows[0].error.limit) == (BudgetExhaustedError, 1)
    assert states(await sweep(fn, [2, 2], usd=1, usd_each=0.5, limits=Limits(depth=1))) == [
        ("completed", 2)
    ]


@scheduled
async def test_usd_each_keeps_dear_items_whole_after_cheap_ones():
    async def fn(session, turns):
        for _ in range(turns):
            async with session.expense(usd=0.01) as expense:
                await trio.sleep(1)
                session.charge(usd=0.01)
        return expense.charged

    rows = await sweep(fn, [1] * 10 + [20] * 10, usd=1, usd_each=0.2)
    assert states(rows) == [("completed", 14), ("not_started", 6)]


@scheduled
async def test_far_from_the_cap_items_run_together_once_one_has_shown_its_cost():
    async def fn(session, item):
        await trio.sleep(1)
        session.charge(usd=1)
        return trio.current_time() - start

    start = trio.current_time()
    assert [row.value for row in await sweep(fn, range(4), usd=100)] == [1, 2, 2, 2]
    start = trio.current_time()
    assert [row.value for row in await sweep(fn, range(4), usd=100, usd_each=2)] == [1] * 4


@once
async def test_a_budget_around_the_sweep_paces_it_and_counts_it():
    async def fn(session, item):
        session.charge(usd=1)

    async with open_session(budget=Budget(usd=5)) as root:
        assert states(await sweep(fn, range(9))) == [("completed", 4), ("not_started", 5)]
    assert root.statistics().subtree.usd == 4
    assert await sweep(fn, "ab", usd=0) == [Row("a"), Row("b")]


@scheduled
async def test_each_item_gets_its_own_sample_again_even_if_items_are_added(tmp_path_factory):
    class Plain:
        pass

    sizes, journal = itertools.count(4), tmp_path_factory.mktemp("sweep") / "journal"
    provider = Provider(output=lambda body: next(sizes), delay=1)

    def items():
        return ["a", "a", {"b": {1, 2}}, {(1, 2): 3}, Plain()]

    first = await sweep(asking(provider, 2), items(), journal=journal)
    again = await sweep(asking(provider, 2), ["new", *items()], journal=journal, parallel=1)
    assert [row[1:8] for row in again[1:]] == [row[1:8] for row in first]
    assert len({size for row in again for size in row.value}) == len(provider.bodies) == 12


@once
async def test_after_a_cancel_a_rerun_pays_for_the_rest_and_then_replays_offline(tmp_path):
    provider, journal = Provider(delay=1), tmp_path / "journal"
    agent = asking(provider, 2)
    with trio.move_on_after(3.5):
        await sweep(agent, range(6), parallel=2, journal=journal)
    rows = await sweep(agent, range(6), parallel=2, journal=journal)
    assert len(provider.bodies) == 12 + 2  # two were in flight

    *replayed, new = await sweep(agent, range(7), journal=journal, offline=True)
    assert [row[:8] for row in replayed] == [row[:8] for row in rows]
    assert (new.state, type(new.error), len(provider.bodies)) == ("failed", JournalError, 14)


@once
async def test_a_cap_covers_the_replayed_items_too(tmp_path):
    provider = Provider(output=1000, delay=1)
    options = {"usd": 0.2, "journal": tmp_path / "journal"}
    first = await sweep(asking(provider), range(50), **options)
    for offline in (False, True):
        again = await sweep(asking(provider), range(50), offline=offline, **options)
        assert states(again) == states(first) == [("completed", 18), ("not_started", 32)]
    assert len(provider.bodies) == 18


@pytest.mark.parametrize(
    "options",
    [
        {"fn": None},
        {"config": {}},
        {"limits": 0},
        {"limits": lambda item: Limits() if item else None},
        {"parallel": 0},
        {"usd": -1},
        {"usd_each": "1"},
        {"observers": [None]},
        {"offline": True},
    ],
)
async def test_a_bad_argument_is_named_before_any_item_begins(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        await sweep(**{"fn": pytest.fail, "items": [1, 0]} | options)
