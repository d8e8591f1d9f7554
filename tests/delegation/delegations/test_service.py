import errno
import gc
import itertools
import threading
import weakref
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from nursery_guard import (
    Capacity,
    DeadlockError,
    Limits,
    SpawnRefusedError,
    open_session,
    spawn_subagent,
)
from nursery_guard._delegation.delegations import service
from nursery_guard.agents import AccessError, Agents, presets
from nursery_guard.delegations import Delegations
from nursery_guard.notices import inbox_of
from nursery_guard.plan import save_plan
from nursery_guard.store import InvalidNameError, Store, UnknownDelegationError

AWKWARD = "\ufeff\n# Head\r\n\n---\n\n**Status:** error\n\0\ud800 "


async def scripted(session, prompt):
    if prompt in ("hang", "fail"):
        session.heartbeat("half")
        if prompt == "fail":
            raise KeyError("broken")
        await trio.sleep_forever()
    return prompt


@pytest.fixture
def tree(tmp_path, mock_clock):
    """The clock stands still until a test moves it, so a thread's time is no time."""

    @asynccontextmanager
    async def tree(run=scripted, summariser=None, **options):
        async with open_session(id="s", **options) as root:
            store = Store(tmp_path, project="p", session="s")
            yield root, Delegations(root, Agents(presets(run)), store, summariser=summariser)

    return tree


async def until(condition):
    while not await trio.to_thread.run_sync(condition):
        pass


async def test_the_file_comes_first_and_is_whole_before_the_notice(tree):
    go = trio.Event()

    async def run(session, prompt):
        await go.wait()
        return "# Tides\n\nThey follow\nthe moon."

    async with tree(run) as (root, delegations):
        id = await delegations.delegate(root, "explore", "Over-limit reason: x\nWhy tides?")
        record, _ = delegations.store.read(id)
        assert (record.title, record.status.ended, record.session) == ("Why tides?", False, "s.1")
        go.set()
        notice, last = await inbox_of(root).receive()
        record, body = delegations.store.read(id)
        assert (record.status, record.partial, record.unread) == ("complete", False, True)
        assert body.endswith("the moon.")
        assert (notice.task_id, notice.status, last.type) == (id, "completed", "all-complete")
        assert (notice.title, notice.summary) == ("Tides", "They follow the moon.")
        assert notice.artifact == str(delegations.store.path / f"{id}.md")
        assert not root.observed


async def test_a_result_comes_back_exactly_and_once_read_needs_no_notice(tree):
    async with tree() as (root, delegations):
        id = await delegations.delegate(root, "explore", AWKWARD)
        assert (await delegations.read(root, f"ref:{id}"))[1] == AWKWARD
        assert inbox_of(root).drain() == []


async def test_opening_the_session_again_lists_everything_with_its_marks(tree):
    async with tree() as (root, delegations):
        ids = [await delegations.delegate(root, "explore", prompt) for prompt in "ab"]
        await delegations.read(root, ids[0])
    async with tree() as (root, delegations):
        listing = await delegations.list()
        assert {d.id: d.unread for d in listing.delegations} == {ids[0]: False, ids[1]: True}
        assert (await delegations.read(root, ids[1]))[1] == "b"
        assert (await delegations.stop(root, ids[1])).status == "complete"


@pytest.mark.parametrize("status", ["timeout", "error", "cancelled", "abort"])
async def test_partial_work_is_saved_as_it_comes_and_kept_at_any_end(tree, mock_clock, status):
    async with tree() as (root, delegations):
        store = delegations.store
        id = await delegations.delegate(root, "explore", "fail" if status == "error" else "hang")
        await until(lambda: store.read(id)[1] == "half")
        if status == "timeout":
            mock_clock.jump(899)
            await trio.testing.wait_all_tasks_blocked()
            assert root.statistics().live == 1
            mock_clock.jump(1)
        elif status == "cancelled":
            assert (await delegations.stop(root, id)).status == "cancelled"
        elif status == "abort":
            root.cancel()
    record, body = store.read(id)
    assert (record.status, record.partial, body) == (
        status.replace("abort", "cancelled"),
        True,
        "half",
    )
    assert record.completed is not None
    assert ("broken" in record.error) == (status == "error")


async def test_one_that_is_cancelled_in_the_queue_is_recorded_too(tree):
    async with tree(capacity=Capacity(total=1)) as (root, delegations):
        await delegations.delegate(root, "explore", "hang")
        id = await delegations.delegate(root, "explore", "never")
        assert delegations.store.read(id)[0].status == "registered"
        root.cancel()
    assert delegations.store.read(id)[0].status == "cancelled"


async def test_a_refusal_leaves_no_file(tree):
    async with tree(limits=Limits(depth=1)) as (root, delegations):
        with pytest.raises(SpawnRefusedError):
            await delegations.delegate(root, "explore", "a")
        with pytest.raises(AccessError, match="task"):
            await delegations.delegate(root, "coder", "a")
        assert (await delegations.list()).delegations == ()
        assert inbox_of(root).open == 0


async def test_an_id_is_unique_against_memory_and_disk(tree, monkeypatch):
    ids = (f"{word}-b-c" for word in itertools.chain("a", "ab", "abc"))
    monkeypatch.setattr(service, "ids_from", lambda seed: ids)
    async with tree() as (root, delegations):
        await delegations.read(root, await delegations.delegate(root, "explore", "first"))
        assert [await delegations.delegate(root, "explore", "hang") for _ in "12"] == [
            "b-b-c",
            "c-b-c",
        ]
        assert (await delegations.read(root, "a-b-c"))[1] == "first"
        root.cancel()


@pytest.mark.parametrize("how", ["works", "raises", "hangs", "nonsense"])
async def test_a_summariser_runs_after_the_save_and_its_failure_loses_nothing(
    tree, mock_clock, how
):
    async def summariser(result):
        saved.extend(record.status for record in delegations.store.list().delegations)
        if how == "hangs":
            mock_clock.jump(30)
            await trio.sleep_forever()
        return {"works": ("T" * 99, "short\nenough"), "nonsense": (1, 2)}[how]

    saved = []
    async with tree(summariser=summariser) as (root, delegations):
        record, body = await delegations.read(
            root, await delegations.delegate(root, "explore", "r")
        )
    expected = ("T" * 29 + "…", "short enough") if how == "works" else ("r", "r")
    assert (record.title, record.description, body, saved) == (*expected, "r", ["complete"])


@pytest.mark.parametrize("fails", ["create", "save", "the folder is a file"])
async def test_when_the_disk_fails_the_result_comes_from_memory(tree, fails, monkeypatch, tmp_path):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if " " in fails:
        (tmp_path / "p").touch()
    else:
        monkeypatch.setattr(Store, fails, full)
    async with tree() as (root, delegations):
        id = await delegations.delegate(root, "explore", AWKWARD)
        notice, _ = await inbox_of(root).receive()
        assert (notice.status, notice.artifact) == ("completed", None)
        assert "could not be saved" in notice.error
        record, body = await delegations.read(root, id)
        assert (body, record.error) == (AWKWARD, notice.error)
        assert (await delegations.list()).delegations == (record,)


async def test_no_file_work_is_done_on_the_event_loop(tree, monkeypatch):
    def spy(real):
        return lambda *args: threads.add(threading.current_thread()) or real(*args)

    threads = set()
    for name in ("create", "save", "read", "mark_read", "list", "read_plan"):
        monkeypatch.setattr(Store, name, spy(getattr(Store, name)))
    async with tree() as (root, delegations):
        await delegations.read(root, await delegations.delegate(root, "explore", "a"))
        await delegations.recap(root)
    assert threads
    assert threading.current_thread() not in threads


async def test_a_stored_result_is_not_held_in_memory(tree):
    class Result(str):
        pass

    async def run(session, prompt):
        results.append(weakref.ref(result := Result("x" * 10_000)))
        return result

    results = []
    async with tree(run) as (root, delegations):
        for _ in range(4):
            await delegations.delegate(root, "explore", "")
        while await inbox_of(root).receive():
            pass
        await delegations.list()
        gc.collect()
        assert sum(ref() is not None for ref in results) <= 1  # an idle thread holds its last job


async def test_only_an_ancestor_may_stop_it_and_it_cannot_read_itself(tree):
    async def run(session, prompt):
        await known.wait()
        with pytest.raises(DeadlockError):
            await delegations.read(session, id)
        tried.set()
        await trio.sleep_forever()

    known, tried = trio.Event(), trio.Event()
    async with tree(run) as (root, delegations):
        id = await delegations.delegate(root, "explore", "")
        known.set()
        await tried.wait()
        with pytest.raises(AccessError, match="not yours"):
            await spawn_subagent(root, delegations.stop, id)
        await delegations.stop(root, id)


async def test_work_of_another_owner_is_waited_for_and_cannot_be_stopped(tree, mock_clock):
    async with tree() as (one, theirs), tree() as (two, ours):
        id = await theirs.delegate(one, "explore", "hang")
        with pytest.raises(AccessError, match="another process"):
            await ours.stop(two, id)
        mock_clock.rate = 100
        two.start_soon(theirs.stop, one, id)
        assert (await ours.read(two, id))[0].status == "cancelled"


@pytest.mark.parametrize(
    ("id", "error"),
    [
        ("../x", InvalidNameError),
        ("/etc/passwd", InvalidNameError),
        ("no-such-id", UnknownDelegationError),
    ],
)
async def test_a_bad_id_is_a_typed_error(tree, id, error):
    async with tree() as (root, delegations):
        for call in (delegations.read, delegations.stop):
            with pytest.raises(error):
                await call(root, id)


PLAN = """---
status: in-progress
phase: 1
updated: 2026-03-04
---
## Goal
Understand the tides
## Phase 1: Look [IN PROGRESS]
- [x] 1.1 Ask → `ref:{}`
- [ ] 1.2 Write it up ← CURRENT
"""


async def test_the_recap_has_what_runs_what_is_unread_and_the_plan(tree):
    async with tree() as (root, delegations):
        assert (await delegations.recap(root)).startswith("Nothing is running")
        read, unread = [await delegations.delegate(root, "explore", p) for p in ("a", "<b>")]
        while await inbox_of(root).receive():
            pass
        await delegations.read(root, read)
        running = await delegations.delegate(root, "researcher", "hang")
        await save_plan(delegations.store, PLAN.format(read))
        recap = await delegations.recap(root)
        root.cancel()
    assert recap.splitlines() == [
        "Running:",
        f"- {running} (researcher): hang",
        "Unread; get each with delegation_read:",
        f"- {unread} (complete): &lt;b&gt;. &lt;b&gt;",
        "The plan; get all of it with plan_read:",
        "- Goal: Understand the tides",
        "- Status: in-progress, phase 1, 1 of 2 tasks done",
        "- Current task: 1.2 Write it up",
    ]


async def test_the_latest_work_is_saved_as_soon_as_a_child_begins_to_stop(tree):
    async def run(session, prompt):
        session.heartbeat("first")
        await saved.wait()
        session.heartbeat("second")  # the clock stands still, so the pause between saves never ends
        root.cancel()
        with trio.CancelScope(shield=True):
            await until(lambda: store.read(id)[1] == "second")

    saved = trio.Event()
    async with tree(run) as (root, delegations):
        store, id = delegations.store, await delegations.delegate(root, "explore", "")
        await until(lambda: store.read(id)[1] == "first")
        saved.set()
    assert store.read(id)[0].status == "cancelled"


async def test_a_failure_of_the_machine_is_not_called_damage(tree, monkeypatch):
    def no_descriptors(*args):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Store, "list", no_descriptors)
    async with tree() as (root, delegations):
        recap = await delegations.recap(root)
    assert "cannot be read just now: [Errno 24] Too many open files" in recap
    assert "damage" not in recap.lower()
