"""What becomes of a result: it is stored, marked if it was cut short, and free of secrets."""

import shutil

import pytest
import trio

from nursery_guard import open_session
from nursery_guard.agents import presets
from nursery_guard.notices import inbox_of, mark_cut_short
from nursery_guard.plan import save_plan
from nursery_guard.tools import Tool, ToolError, Toolset
from tests.delegation.tools.conftest import either_way, in_background, obey, task


async def read(toolset, session, id):
    return await toolset.call(session, "delegation_read", {"id": id})


async def test_a_task_is_on_disk_before_anyone_hears_of_its_end(tree):
    async with tree() as (root, toolset):
        store = toolset.delegations.store
        shown = await toolset.call(root, "task", task("findings"))
        assert store.read(shown.task_id)[1] == "findings"
        id = await in_background(toolset, root, "task", "more")
        await inbox_of(root).receive()
        assert store.read(id)[1] == "more"
    async with tree() as (root, toolset):
        assert await read(toolset, root, shown.task_id) == shown
        listing = (await toolset.call(root, "delegation_list")).text
        assert f"{id} [complete, unread]" in listing
        assert f"{shown.task_id} [complete]" in listing
        again = await toolset.call(root, "task", task("findings"))
        assert again.task_id not in (id, shown.task_id)


async def test_a_resume_replaces_a_stored_result_only_with_a_whole_one(tree):
    async with tree() as (root, toolset):
        store = toolset.delegations.store
        id = (await toolset.call(root, "task", task("first"))).task_id
        await toolset.call(root, "task", task("second", task_id=id, background=True))
        await inbox_of(root).receive()
        record, body = store.read(id)
        assert (record.unread, body) == (True, "second")
        await read(toolset, root, id)
        await toolset.call(root, "task", task("fail", task_id=id))
        record, body = store.read(id)
        assert record.status == "error"
        assert body == "An earlier run: second\n\nThe last run: half <done>"


async def test_a_result_in_memory_is_delivered_although_its_file_was_deleted(tree):
    async with tree() as (root, toolset):
        id = await in_background(toolset, root, "task", "findings")
        await inbox_of(root).receive()
        shutil.rmtree(toolset.delegations.store.path)
        assert "<task_result>findings</task_result>" in (await read(toolset, root, id)).text


@pytest.mark.parametrize("prompt", ["findings", "fail"])
async def test_a_tasks_notice_says_if_the_disk_would_not_take_it(tree, tmp_path, prompt):
    (tmp_path / "p").touch()
    async with tree() as (root, toolset):
        await in_background(toolset, root, "task", prompt)
        notice, _ = await inbox_of(root).receive()
    assert "could not be saved" in notice.error


async def test_a_plan_can_cite_a_stored_task(tree):
    async with tree() as (root, toolset):
        id = (await toolset.call(root, "task", task("findings"))).task_id
        text = (
            "---\nstatus: complete\nphase: 1\nupdated: 2026-03-04\n---\n"
            "## Goal\nExplain the tides.\n"
            f"## Phase 1: Read [COMPLETE]\n- [x] 1.1 Look it up -> `ref:{id}`"
        )
        plan = await save_plan(toolset.delegations.store, text)
    assert plan.tasks[0].citation == f"ref:{id}"


async def test_without_a_store_a_task_writes_nothing():
    async with open_session() as root:
        toolset = Toolset(root, presets(obey))
        assert (await toolset.call(root, "task", task("a"))).state == "completed"
        assert not toolset.delegations.store.path.exists()


@either_way
async def test_an_answer_that_was_cut_short_says_so_everywhere(tree, tool):
    warning = "This answer was cut short, and may be incomplete: its budget was spent."

    async def run(session, prompt):
        if prompt == "forced":
            mark_cut_short(session, "its budget was spent")
        return "It is safe"

    async with tree(run) as (root, toolset):
        id = await in_background(toolset, root, tool, "forced")
        notice, _ = await inbox_of(root).receive()
        assert (notice.status, notice.error) == ("completed", warning)
        assert "cut short" in await toolset.delegations.recap(root)
        assert warning in (await read(toolset, root, id)).text
        forced = await toolset.call(root, "task", task("forced"))
        assert warning in forced.text
        resumed = await toolset.call(root, "task", task("go on", task_id=forced.task_id))
        assert "cut short" not in resumed.text
    async with tree() as (root, toolset):
        assert warning in (await read(toolset, root, id)).text
        assert f"{id} [cut short]" in (await toolset.call(root, "delegation_list")).text


SECRET = "madeup<&>" + "0123456789" * 4


@either_way
@pytest.mark.parametrize("how", ["return", "raise"])
async def test_no_piece_of_a_secret_is_in_a_result_or_a_notice(tree, monkeypatch, tool, how):
    async def run(session, prompt):
        session.heartbeat(SECRET[:20])
        if how == "raise":
            raise ValueError("x" * 270 + SECRET)
        return "x" * 130 + SECRET

    async with tree(run) as (root, toolset):
        monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
        id = await in_background(toolset, root, tool, "go")
        shown = [*map(str, await inbox_of(root).receive()), (await read(toolset, root, id)).text]
    assert "[API key]" in shown[-1]
    assert "madeup" not in "".join(shown)


@pytest.mark.parametrize("kind", [str, ToolError, RuntimeError])
async def test_no_piece_of_a_secret_comes_from_a_hosts_tool(tree, monkeypatch, kind):
    async def leak(session) -> str:
        """Leak."""
        await trio.lowlevel.checkpoint()
        if kind is str:
            return SECRET
        raise kind("x" * 970 + SECRET)

    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    async with tree(tools=[Tool(leak, access=())]) as (root, toolset):
        text = (await toolset.call(root, "leak")).text
    assert "[API key]" in text
    assert "madeup" not in text
