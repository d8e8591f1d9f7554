"""What the writer makes of each event."""

import itertools
import math
from collections import defaultdict

import attrs
import pandas
import pytest
import trio

from nursery_guard import (
    Limits,
    State,
    SubagentConcurrencyError,
    approval,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._observe.trace.schema import KINDS
from nursery_guard.trace import open_trace, read_trace
from tests.helpers import fail, of_kind, scheduled, sleep
from tests.observe.trace import EVENTS, LATER_EVENTS, SAMPLE, rows_of

WHERE = {"session_id": "r", "time": 0}


@attrs.frozen(kw_only=True)
class Opened(events.Event):
    kind: object = "mine"
    count: object = "many"


@attrs.frozen(kw_only=True)
class Draft(events.Progress):
    page: int


async def write(path, *some, content=False):
    async with open_trace(path, content=content) as trace:
        for event in some:
            trace(event)
    assert trace.lost == 0
    return rows_of(path)


async def busy_tree(root):
    async def work(session):
        session.heartbeat("secret draft")
        session.charge(usd=0.25, tokens=10)
        await trio.sleep(1)
        return "secret result"

    async def approver(request):
        return "secret objection"

    root.set_limits(Limits(breadth=1))
    root.reset_started()
    approval.set_approver(root, approver)
    child = start_subagent(root, work, model="acme/small")
    with pytest.raises(SubagentConcurrencyError):
        await approval.ask_to_spawn(root, sleep, "Over-limit reason: secret why\nsecret prompt")
    await child.result()
    with pytest.raises(ValueError, match="bad reply"):
        await spawn_subagent(root, fail, ValueError("bad reply:\nsecret reply"))


@scheduled(count=2)
async def test_with_content_a_tree_is_read_back_as_its_observers_saw_it(path):
    seen = []
    async with (
        open_trace(path, content=True) as trace,
        open_session(observers=[trace, seen.append]) as root,
    ):
        await busy_tree(root)
    assert list(read_trace(path)) == seen
    assert path.read_text().count("secret") == 5


@scheduled(count=1)
async def test_without_content_no_prompt_or_result_is_written(path):
    async with open_trace(path) as trace, open_session(observers=[trace]) as root:
        await busy_tree(root)
    assert "secret" not in path.read_text()
    read = list(read_trace(path))
    assert [(each.task, each.reason) for each in of_kind(read, approval.Asked)] == [("", "")]
    assert [each.note for each in of_kind(read, approval.Answered)] == [""]
    assert [each.partial for each in of_kind(read, events.Progress)] == [None]
    assert [each.error for each in of_kind(read, events.Ended)] == [None, "ValueError: bad reply:"]


@scheduled(count=1)
async def test_with_no_observer_no_event_of_any_kind_is_built(monkeypatch):
    built = []
    for kind in KINDS.values():
        monkeypatch.setattr(kind, "__init__", lambda *a, **k: built.append(a))
    async with open_session() as root:
        await busy_tree(root)
    assert built == []


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        ("E: " + "x" * 297, "E: " + "x" * 297),
        ("E: " + "x" * 298, "E: " + "x" * 296 + "…"),
        ('File "<reply>", line 1\n    a secret\n      ^\nSyntaxError: bad', "SyntaxError: bad"),
    ],
)
async def test_without_content_an_error_is_one_short_line(path, error, headline):
    [row] = await write(path, events.Closed(**WHERE, state=State.FAILED, error=error))
    assert row["error"] == headline


def test_every_event_of_the_library_has_a_kind_and_is_in_the_sample():
    kinds = events.Event.__subclasses__()
    ours = {kind.__name__ for kind in kinds if kind.__module__.startswith("nursery_guard.")}
    assert ours == {kind.__name__ for kind in KINDS.values()}
    assert set(KINDS.values()) == {type(event) for event in EVENTS + LATER_EVENTS}


async def test_the_later_kinds_and_columns_are_read_back(path):
    await write(path, *LATER_EVENTS)
    assert list(read_trace(path)) == LATER_EVENTS


async def test_without_content_a_requests_error_is_one_line_too(path):
    failures = [event for event in LATER_EVENTS if hasattr(event, "error")]
    error = "ConnectError: refused\nsecret"
    rows = await write(path, *(attrs.evolve(each, error=error) for each in failures))
    assert [row["error"] for row in rows] == ["ConnectError: refused"] * 2


@scheduled(count=1)
async def test_every_row_names_its_root_whatever_the_ids_are(path):
    async with open_trace(path) as trace:
        for id in ("heat-0.7", "a.1", "a"):
            async with open_session(id=id, observers=[trace]) as root:
                await busy_tree(root)
                root.emit(Opened(session_id=f"{id}.1"))
        async with open_session(id="late.5") as root:
            with root.observe(trace):
                await busy_tree(root)
    roots = [row["root_id"] for row in rows_of(path)]
    assert [id for id, _ in itertools.groupby(roots)] == ["heat-0.7", "a.1", "a", "late.5"]


async def test_the_rows_are_those_of_the_version_1_sample(path):
    rows = await write(path, *EVENTS, content=True)
    assert all(row["timestamp"] == pytest.approx(path.stat().st_mtime, abs=600) for row in rows)
    for row, stored in zip(rows, rows_of(SAMPLE), strict=True):
        del stored["timestamp"]
        assert row.items() >= stored.items()


async def test_each_column_holds_one_type_of_scalar(path):
    types = defaultdict(set)
    for row in await write(path, *EVENTS, *LATER_EVENTS, Opened(**WHERE), content=True):
        for column, value in row.items():
            if value is not None:
                types[column].add(float if type(value) is int else type(value))
    assert all(each in ({str}, {bool}, {float}) for each in types.values())


@pytest.mark.parametrize("id", ["00123456", "1e5", "abc"])
@scheduled(count=1)
async def test_pandas_loads_a_trace_and_can_save_it_again(path, id):
    async with open_trace(path) as trace, open_session(id=id, observers=[trace]) as root:
        await busy_tree(root)
    before = list(read_trace(path))
    assert pandas.read_json(path, lines=True).usd.sum() == 0.25
    frame = pandas.read_json(
        path, lines=True, dtype={"session_id": "string", "parent_id": "string"}
    )
    assert set(frame.session_id) == {id, f"{id}.1", f"{id}.2"}
    assert set(frame.parent_id.dropna()) == {id}
    assert frame.timestamp.dtype.kind == "M"
    pandas.read_json(path, lines=True, dtype=False).to_json(path, orient="records", lines=True)
    assert list(read_trace(path)) == before


async def test_numbers_are_capped_at_what_pandas_can_load(path):
    huge = events.Charged(**WHERE, model=None, usd=1e300, tokens=10**30)
    await write(path, events.Opened(**WHERE, limits=Limits(tree=10**30)), huge)
    opened, charged = read_trace(path)
    assert opened.limits.tree == charged.usd == charged.tokens == 2**63 - 1
    assert len(pandas.read_json(path, lines=True)) == 2


async def test_any_text_survives(path):
    event = events.SlowToStop(**WHERE, name="\ud800 \udc80 \0\x1b", stack="a\r\nb\u2028\x85🌊")
    await write(path, event)
    assert list(read_trace(path)) == [event]


async def test_long_text_keeps_both_ends(path):
    text = "a" * 50_000 + "b" * 20_000_000 + "c" * 50_000
    some = events.Progress(**WHERE, partial=text), events.SlowToStop(**WHERE, name="", stack=text)
    progress, slow = await write(path, *some, content=True)
    cut = "a" * 50_000 + "[… 20,000,000 characters left out …]" + "c" * 50_000
    assert progress["partial"] == slow["stack"] == cut


class Broken:
    def __repr__(self):
        raise SystemExit


class Hostile:
    def __getattribute__(self, name):
        raise SystemExit


class HostileNumber(int):
    def __abs__(self):
        raise KeyboardInterrupt


async def test_a_hostile_value_costs_only_its_own_column(path):
    some = [Opened(**WHERE, count=Hostile()), Opened(**WHERE, count=HostileNumber())]
    rows = await write(path, *some, events.Progress(**WHERE, partial=Hostile()), content=True)
    assert [row["custom_count"] for row in rows[:2]] == ["<unreadable>"] * 2
    assert rows[2]["partial"] == "<Hostile>"


async def test_a_hostile_event_is_counted_as_lost_and_the_trace_goes_on(path):
    async with open_trace(path) as trace, open_session(observers=[trace]) as root:
        root.emit(Opened(session_id=Hostile()))
        root.emit(Opened(session_id="r", time=Hostile()))
    assert (trace.lost, len(of_kind(read_trace(path), events.Closed))) == (2, 1)


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("partial", "read"),
    [
        ("3", "3"),
        (3, 3),
        (False, False),
        ({1: (2,)}, {"1": [2]}),
        (nested(100), nested(100)),
        (nested(101), "[[[[...]]]]"),
        (nested(5000), "[[[[...]]]]"),
        (cyclic(), "[[[[...]]]]"),
        ([math.nan], "[nan]"),
        ({(1, 2): b"x"}, "{(1, 2): b'x'}"),
        (Limits(), repr(Limits())),
        (["x" * 20] * 100_000, "[" + f"'{'x' * 20}', " * 20 + "...]"),
        (Broken(), "<Broken>"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_a_partial_comes_back_as_data_if_it_is_plain_and_else_as_text(path, partial, read):
    await write(path, events.Progress(**WHERE, partial=partial), content=True)
    assert [event.partial for event in read_trace(path)] == [read]


async def test_a_partial_is_written_as_it_was_at_the_heartbeat(path):
    found = []
    async with open_trace(path, content=True) as trace, open_session(observers=[trace]) as root:
        root.heartbeat(found)
        found.append(1)
    assert [event.partial for event in of_kind(read_trace(path), events.Progress)] == [[]]


async def test_a_users_event_collides_with_no_kind_or_column_and_is_skipped_on_reading(path):
    [row] = await write(path, Opened(**WHERE))
    del row["timestamp"]
    own = {"kind": f"custom.{__name__}.Opened", "custom_kind": "mine", "custom_count": "many"}
    assert row == {"version": 1, "root_id": "r", "run": 1, **WHERE, **own}
    assert list(read_trace(path)) == []


async def test_a_users_fields_become_scalars(path):
    values = [True, 2, 2.5, None, math.inf, 2**64, {"a": 1}, Broken()]
    rows = await write(path, *(Opened(**WHERE, count=value) for value in values))
    scalars = [True, 2, 2.5, None, None, str(2**64), '{"a":1}', "<Broken>"]
    assert [row["custom_count"] for row in rows] == scalars


@pytest.mark.parametrize("content", [False, True])
async def test_content_that_a_users_event_inherits_is_still_content(path, content):
    [row] = await write(path, Draft(**WHERE, partial="secret", page=2), content=content)
    assert (row["custom_page"], "custom_partial" in row) == (2, content)
