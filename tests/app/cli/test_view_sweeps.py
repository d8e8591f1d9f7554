"""`view` on several trees: in one file, in several, and from the first release."""

import json

import pytest
import trio

from nursery_guard import events, open_session, spawn_subagent
from nursery_guard._app.cli import main
from nursery_guard._observe.trace import read_rows
from nursery_guard._observe.views import TracedTrees
from nursery_guard.sweeps import sweep
from nursery_guard.testing import run_seeded
from nursery_guard.trace import open_trace
from tests.app.cli.test_view import view
from tests.helpers import fail
from tests.observe.trace import SAMPLE


async def work(session, seconds):
    session.charge(usd=seconds * 1e-6, tokens=10)
    await trio.sleep(seconds)


async def tree(trace, id, seconds):
    async with open_session(id=id, observers=[trace]) as root:
        await spawn_subagent(root, work, seconds, model="acme/small")


def record(path, id, seconds, clock_starts_at=0):
    async def run():
        await trio.sleep(clock_starts_at)
        async with open_trace(path, append=True) as trace:
            await tree(trace, id, seconds)

    run_seeded(run, seed=0)


def data(capsys, *paths):
    return json.loads(view(capsys, *paths, "--json").out)


def test_runs_in_one_file_keep_their_own_clocks_even_with_one_id(tmp_path, capsys):
    path = tmp_path / "sweep.jsonl"
    for id, seconds, clock in ("heat-0.7", 5, 9000), ("r", 2, 0), ("r", 3, 400):
        record(path, id, seconds, clock)
    found = data(capsys, path)
    assert [(each["label"], each["seconds"]) for each in found["trees"]] == [
        ("heat-0.7", 5),
        ("r", 2),
        ("r #2", 3),
    ]
    assert [(each["root_id"], each["tree"], each["end"]) for each in found["sessions"][1::2]] == [
        ("heat-0.7", 0, 5),
        ("r", 1, 2),
        ("r", 2, 3),
    ]
    out, err = view(capsys, path)
    assert ("Tree heat-0.7\n" in out, "Tree r #2\n" in out, err) == (True, True, "")
    comparison = out.partition("\nTree ")[0]
    assert comparison.startswith("All 3 trees")
    assert comparison.endswith("acme/small: runs 3, queued 0ms in all, 30 tokens, $0.000010\n")


def test_several_files_add_up_and_one_that_is_named_twice_counts_once(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    record("a.jsonl", "r", 1)
    record("b.jsonl", "r", 2)
    found = data(capsys, "./a.jsonl", "b.jsonl", "a.jsonl")
    assert [each["label"] for each in found["trees"]] == ["r in a.jsonl", "r in b.jsonl"]
    assert found["models"][0]["tokens"] == 20
    assert "overwrite" in view(capsys, "a.jsonl", "b.jsonl", "--html", "b.jsonl", status=1).err
    assert "one trace" in view(capsys, "a.jsonl", "b.jsonl", "--follow", status=1).err


@pytest.mark.parametrize(("ids", "warning"), [("ab", ""), ("aa", "ran at the same time")])
def test_trees_that_run_side_by_side_are_told_apart_by_id(tmp_path, capsys, ids, warning):
    async def run():
        async with open_trace(tmp_path / "t") as trace, trio.open_nursery() as nursery:
            for seconds, id in enumerate(ids, 1):
                nursery.start_soon(tree, trace, id, seconds)

    run_seeded(run, seed=0)
    out, err = view(capsys, tmp_path / "t", "--json")
    assert (warning in err, bool(err)) == (True, bool(warning))
    if not warning:
        seconds = {each["root_id"]: each["seconds"] for each in json.loads(out)["trees"]}
        assert seconds == {"a": 1, "b": 2}


def test_labels_keep_what_differs_and_many_trees_are_only_compared(tmp_path, capsys):
    for number in range(11):
        record(tmp_path / "t", f"{'experiment-' * 8}depth{number}{'-and-so-on' * 8}", 1)
    assert [each["label"] for each in data(capsys, tmp_path / "t")["trees"]] == [
        f"…depth{number}-and…" for number in range(11)
    ]
    out = view(capsys, tmp_path / "t").out
    assert "  …depth10-and… completed 1.0s, subagents 1 · 10 tokens, $0.0000010\n" in out
    assert "Tree " not in out


def test_more_trees_than_the_limit_are_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nursery_guard._observe.views.traced_trees.MOST_TREES", 1)
    record(tmp_path / "t", "a", 1)
    record(tmp_path / "t", "b", 1)
    assert "more trees than the limit of 1" in view(capsys, tmp_path / "t", status=1).err


@pytest.mark.parametrize("count", [16, 17])
def test_a_charge_reaches_the_outermost_tree_or_the_nesting_is_refused(tmp_path, capsys, count):
    async def nest(session, trace, left):
        if left:
            async with open_session(observers=[trace]) as root:
                await spawn_subagent(root, nest, trace, left - 1)
        else:
            session.charge(tokens=10)

    async def run():
        async with open_trace(tmp_path / "t") as trace:
            await nest(None, trace, count)

    run_seeded(run, seed=0)
    if count == 16:
        assert [each["tokens"] for each in data(capsys, tmp_path / "t")["trees"]] == [10] * 16
    else:
        assert "deeper than the limit of 16" in view(capsys, tmp_path / "t", status=1).err


@pytest.mark.parametrize("files", ["aa", "ab", "aA"])
@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_nested_trees_charge_counts_for_both_trees_and_once_in_the_sum(
    tmp_path, capsys, files, in_a_thread
):
    async def run():
        async with (
            open_trace(tmp_path / "a", append=True) as a,
            open_trace(tmp_path / "a", append=True) as also_to_a,
            open_trace(tmp_path / "b") as b,
        ):
            outer, inner = ({"a": a, "A": also_to_a, "b": b}[name] for name in files)

            async def nest(session):
                while files == "aA" and not (tmp_path / "a").stat().st_size:  # noqa: ASYNC110
                    await trio.sleep(0.01)  # the file then has the outer tree first
                if in_a_thread:
                    await trio.to_thread.run_sync(trio.run, tree, inner, "inner", 0)
                else:
                    await tree(inner, "inner", 0)

            async with open_session(id="outer", observers=[outer]) as root:
                await spawn_subagent(root, nest)

    trio.run(run)
    found = data(capsys, *(tmp_path / name for name in files.lower()))
    assert [each["tokens"] for each in found["trees"]] == [10, 10]
    assert (found["tokens"], sum(each["tokens"] for each in found["models"])) == (10, 10)
    assert found["sessions"][1]["subtree"]["tokens"] == 10


def test_the_flag_adds_a_run_after_one_that_crashed(tmp_path, capsys):
    (tmp_path / "top").mkdir()
    path = tmp_path / "t.jsonl"
    record(path, "crashed", 1)
    path.write_bytes(path.read_bytes()[:-20])
    assert main(["demo", str(tmp_path / "top"), "--trace", str(path), "--trace-append"]) == 0
    assert main(["demo", str(tmp_path / "top"), "--trace-append"]) == 1
    assert "--trace-append needs --trace" in capsys.readouterr().err
    out, err = view(capsys, path, "--follow")
    assert "All 2 trees" in out
    assert err.endswith("the trace ends before its tree does: crashed\n")


@pytest.mark.parametrize("is_a_sweep", [False, True])
def test_following_goes_on_until_the_last_tree_of_the_run_has_ended(tmp_path, is_a_sweep):
    async def run():
        async with open_trace(tmp_path / "t", append=True) as trace:
            if is_a_sweep:
                await sweep(work, [1, 3, 2], observers=[trace])
            else:
                async with open_session(observers=[trace]):
                    await tree(trace, "inner", 1)

    record(tmp_path / "t", "crashed", 1)
    (tmp_path / "t").write_bytes((tmp_path / "t").read_bytes()[:-20])
    run_seeded(run, seed=0)
    traced, under_way = TracedTrees(), []
    for row in read_rows(tmp_path / "t"):
        traced.take([row])
        under_way.append(traced.is_under_way())
    assert under_way.index(False) == len(under_way) - 1


def test_following_outlasts_the_gap_between_two_items_of_a_sweep(tmp_path, capsys, monkeypatch):
    async def run():
        async with open_trace(path) as trace:
            await sweep(work, [1, 2], parallel=1, observers=[trace])

    def write_the_rest(seconds):
        with path.open("ab") as file:
            file.writelines(rest)
        rest.clear()

    path = tmp_path / "t"
    run_seeded(run, seed=0)
    rest = path.read_bytes().splitlines(keepends=True)
    first_end = next(number for number, line in enumerate(rest, 1) if b'"closed"' in line)
    path.write_bytes(b"".join(rest[:first_end]))
    del rest[:first_end]
    monkeypatch.setattr("time.sleep", write_the_rest)
    assert len(data(capsys, path, "--follow")["trees"]) == 2


def test_an_old_trace_says_what_it_cannot_tell(tmp_path, capsys):
    out, err = view(capsys, SAMPLE)
    assert "too old to tell who held a permit" in out
    assert "too old to say what sessions waited for" in err
    path = tmp_path / "t.jsonl"
    path.write_bytes(SAMPLE.read_bytes())
    record(path, "r", 1)
    assert [each["records_waits"] for each in data(capsys, path)["trees"]] == [False, True]


def test_the_real_cause_in_an_exception_group_and_the_task_id_are_shown(tmp_path, capsys):
    async def grouped(session):
        session.emit(events.Named(session_id=session.id, task_id="task-calm-teal-heron"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, session, KeyError("api_key"), 1)

    async def run():
        async with open_trace(tmp_path / "t") as trace, open_session(observers=[trace]) as root:
            await spawn_subagent(root, grouped)

    with pytest.raises(ExceptionGroup):
        run_seeded(run, seed=0)
    assert view(capsys, tmp_path / "t").out.splitlines()[:2] == [
        "root failed 1.0s KeyError: 'api_key'",
        "└─ grouped task-calm-teal-heron failed 1.0s KeyError: 'api_key'",
    ]
    assert data(capsys, tmp_path / "t")["sessions"][1]["task_id"] == "task-calm-teal-heron"


@pytest.mark.parametrize("before", [None, 0o666])
def test_a_page_is_as_private_as_its_trace(tmp_path, capsys, before):
    page = tmp_path / "page.html"
    if before:
        page.touch()
        page.chmod(before)
    view(capsys, SAMPLE, "--html", page)
    assert page.stat().st_mode & 0o777 == 0o600
