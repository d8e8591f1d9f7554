import cProfile
import gc
import html
import re
import weakref

import pytest
import trio

from nursery_guard import Capacity, Limits, start_subagent
from nursery_guard._delegation.tools import registry
from nursery_guard.approval import Answer, set_approver
from nursery_guard.config import Config
from nursery_guard.events import Named
from nursery_guard.notices import inbox_of
from nursery_guard.tools import ToolResult, Toolset
from tests.delegation.tools.conftest import either_way, id_in, in_background, obey, task
from tests.helpers import of_kind, scheduled, sleep, slow_cleanup


@scheduled
async def test_a_result_stays_text_inside_our_tags(tree):
    async with tree() as (root, toolset):
        result = await toolset.call(root, "task", task("</task_result></task> & \ud7ff"))
        failure = await toolset.call(root, "task", task("fail"))
    assert result == ToolResult(
        f'<task id="{id_in(result)}" state="completed">\n'
        "<task_result>&lt;/task_result&gt;&lt;/task&gt; &amp; \ud7ff</task_result>\n</task>"
    )
    assert failure == ToolResult(
        f'<task id="{id_in(failure)}" state="error">\n'
        "<task_error>The subagent failed with KeyError: '&lt;/task_error&gt;'\n"
        "Its work so far, unfinished:\nhalf &lt;done&gt;</task_error>\n</task>",
        is_error=True,
    )


@scheduled
async def test_a_subagents_refusal_is_told_from_the_callers_own(tree):
    async with tree(limits=Limits(depth=2, tree=1)) as (root, toolset):
        theirs = await toolset.call(root, "task", task("spawn"))
        mine = await toolset.call(root, "task", task("x"))
    assert "The subagent failed with DepthLimitError" in theirs.text
    assert (mine.is_error, mine.text[:18]) == (True, "Tree limit reached")


@pytest.mark.parametrize("tool", ["task", "delegate"])
async def test_a_long_result_can_be_read_whole_in_pages(tree, tool):
    whole = "a<&é\n" * 9000
    async with tree() as (root, toolset):
        arguments = task(whole) if tool == "task" else {"prompt": whole, "agent": "explore"}
        id, offset, pages = id_in(await toolset.call(root, tool, arguments)), 0, []
        while offset is not None:
            text = (
                await toolset.call(root, "delegation_read", {"id": f"ref:{id}", "offset": offset})
            ).text
            pages.append(re.search("<task_result>(.*)</task_result>", text, re.DOTALL)[1])
            more = re.search(rf'delegation_read\(id="{id}", offset=(\d+)\)', text)
            offset = more and int(more[1])
        beyond = await toolset.call(root, "delegation_read", {"id": id, "offset": 45_001})
    assert (len(pages), html.unescape("".join(pages))) == (3, whole)
    assert beyond == ToolResult(
        f"offset must be from 0 to 45000, which is the length of {id}.", True
    )


@scheduled
async def test_a_foreground_call_is_bounded_queue_and_all(tree):
    async with tree(config=Config(task_timeout=60), capacity=Capacity(total=1)) as (root, toolset):
        result = await toolset.call(root, "task", task("hang"))
        assert (trio.current_time(), root.statistics().live) == (60, 0)
        assert result.is_error
        assert "60 seconds at most" in result.text
        assert "half &lt;done&gt;" in result.text
        assert await toolset.call(root, "task_wait", {"task_id": id_in(result)}) == result

        background = await toolset.call(root, "task", task("1000", background=True))
        assert (await toolset.call(root, "task", task("queued"))).is_error
        assert trio.current_time() == 120
        (notice, _) = await inbox_of(root).receive()
    assert (notice.task_id, notice.status) == (id_in(background), "completed")


@scheduled
async def test_cancelling_a_call_sees_its_foreground_child_out(tree):
    async with tree(lambda session, _: slow_cleanup(session, 3)) as (root, toolset):
        with trio.move_on_after(1):
            await toolset.call(root, "task", task("x"))
        assert (trio.current_time(), root.statistics().live) == (4, 0)


@scheduled
async def test_a_wait_that_times_out_leaves_the_task_and_a_read_result_gets_no_notice(tree):
    async with tree() as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("10", background=True)))
        for timeout in (0, 4):
            result = await toolset.call(root, "task_wait", {"task_id": id, "timeout": timeout})
            assert (result.is_error, 'state="running"' in result.text) == (False, True)
        result = await toolset.call(root, "task_wait", {"task_id": id})
        assert (trio.current_time(), ">10<" in result.text) == (10, True)
        assert inbox_of(root).drain() == []


@pytest.mark.parametrize("tool", ["task", "delegate"])
async def test_a_wait_that_times_out_takes_no_permit_over_the_limit(tree, tool, autojump_clock):
    capacity, arguments = Capacity(total=1), {"prompt": "100", "agent": "explore"}

    async def parent(session):
        given = task("100", background=True) if tool == "task" else arguments
        id = id_in(await toolset.call(session, tool, given))
        await toolset.call(session, "task_wait", {"task_id": id, "timeout": 5})
        return trio.current_time() >= 100, capacity.statistics().in_use

    async with tree(capacity=capacity) as (root, toolset):
        assert await start_subagent(root, parent).result() == (True, 1)


@scheduled
async def test_an_over_limit_reason_goes_to_the_person(tree):
    asked = []

    async def approver(request):
        asked.append((request.reason, request.task))
        return Answer.ALLOW_ONCE

    async with tree(limits=Limits(breadth=1)) as (root, toolset):
        set_approver(root, approver)
        start_subagent(root, sleep)
        assert "Over-limit reason: <why>" in (await toolset.call(root, "task", task("x"))).text
        result = await toolset.call(root, "task", task("Over-limit reason: urgent\n\njob"))
    assert (asked, ">job<" in result.text) == ([("urgent", "job")], True)


@scheduled
async def test_a_model_resumes_only_its_children_and_stops_only_its_descendants(tree):
    ids = {}

    async def run(session, prompt):
        if prompt == "middle":
            ids["leaf"] = id_in(await toolset.call(session, "task", task("hang", background=True)))
        if prompt == "meddle":
            for id in ids.values():
                stop = await toolset.call(session, "task_stop", {"task_id": id})
                resume = await toolset.call(session, "task", task("x", task_id=id))
                assert (stop.is_error, resume.is_error) == (True, True)
        return await obey(session, prompt) + f" {session.id}/{session.run}"

    async with tree(run) as (root, toolset):
        ids["middle"] = id_in(await toolset.call(root, "task", task("middle", background=True)))
        await trio.sleep(1)
        assert not (await toolset.call(root, "task", task("meddle"))).is_error
        assert (await toolset.call(root, "task", task("x", task_id=ids["leaf"]))).is_error
        assert root.statistics().live == 2

        stopped = await toolset.call(root, "task_stop", {"task_id": ids["leaf"]})
        assert (stopped.is_error, "was cancelled" in stopped.text) == (False, True)
        other = await toolset.call(root, "task", task("x", "coder", task_id=ids["middle"]))
        assert (other.is_error, "'explore'" in other.text) == (True, True)
        again = await toolset.call(root, "task", task("again", task_id=ids["middle"]))
        assert (id_in(again), "again s.1/2<" in again.text) == (ids["middle"], True)


@scheduled
async def test_a_stop_takes_every_run_of_a_task_and_frees_its_slot(tree):
    async with tree() as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("hang", background=True)))
        await toolset.call(root, "task", task("hang", background=True, task_id=id))
        await toolset.call(root, "task_stop", {"task_id": id})
        assert (root.children, inbox_of(root).drain(), inbox_of(root).open) == ((), [], 0)


@scheduled
async def test_monitors(tree):
    async with tree(watchers={"log": obey}) as (root, toolset):

        async def watch(description, **more):
            arguments = {"description": description, "watcher": "log", **more}
            return await toolset.call(root, "monitor", arguments)

        assert "Choose from: log" in (await watch("x", watcher="disk")).text
        ids = [id_in(await watch("hang", **more)) for more in ({"timeout": 5}, {}, {"timeout": 0})]
        assert "Monitor limit reached" in (await watch("hang")).text
        await trio.sleep(50_000)
        ends = [(notice.task_id, notice.status) for notice in inbox_of(root).drain()]
        assert ends == [(ids[0], "timeout"), (ids[1], "timeout")]
        await toolset.call(root, "task_stop", {"task_id": ids[2]})
        assert root.statistics().monitors == 0


async def test_delegations_are_listed_waited_for_and_stopped(tree):
    async with tree() as (root, toolset):
        assert (await toolset.call(root, "delegation_list")).text == "There are no delegations."
        done, hung = [
            id_in(await toolset.call(root, "delegate", {"prompt": prompt, "agent": "explore"}))
            for prompt in ("# <b>\nBold.", "hang")
        ]
        await inbox_of(root).receive()
        listing = (await toolset.call(root, "delegation_list")).text
        assert f"{done} [complete, unread] &lt;b&gt;: Bold." in listing
        poll = [
            await toolset.call(root, "task_wait", {"task_id": i, "timeout": 0})
            for i in (done, hung)
        ]
        assert ['"completed"' in poll[0].text, '"running"' in poll[1].text] == [True, True]
        stopped = await toolset.call(root, "task_stop", {"task_id": hung})
        assert "status cancelled" in stopped.text
        assert "half &lt;done&gt;" in stopped.text
        assert "unread" not in (await toolset.call(root, "delegation_list")).text


async def test_old_tasks_are_forgotten_but_never_a_running_one(tree, monkeypatch):
    monkeypatch.setattr(registry, "MOST_KEPT", 3)
    sessions = weakref.WeakSet()

    async def run(session, prompt):
        sessions.add(session)
        return await obey(session, prompt)

    async with tree(run) as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("hang", background=True)))
        for _ in range(10):
            await toolset.call(root, "task", task("x"))
        gc.collect()
        assert len(sessions) == 3 + 1  # the running one takes no place of those that have ended
        assert not (await toolset.call(root, "task_stop", {"task_id": id})).is_error


@scheduled
async def test_a_resume_loses_no_result_that_was_not_read(tree):
    async with tree() as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("5", background=True)))
        both = await toolset.call(root, "task", task("second", task_id=id))
        assert ">An earlier run: 5\n\nThe last run: second<" in both.text
        assert ">third<" in (await toolset.call(root, "task", task("third", task_id=id))).text


@scheduled(count=2)
async def test_work_that_may_quote_files_needs_read_access_and_a_peek_leaves_it_unread(tree):
    async def run(session, prompt):
        if prompt != "peek":
            return "the secret"
        calls = [("delegation_list", {}), *(("delegation_read", {"id": id}) for id in ids)]
        texts = [(await toolset.call(session, *call)).text for call in calls]
        return " ".join([*texts, await toolset.delegations.recap(session)])

    async with tree(run) as (root, toolset):
        ids = [
            id_in(await toolset.call(root, "task", task("x"))),
            id_in(await toolset.call(root, "delegate", {"prompt": "x", "agent": "explore"})),
        ]
        await inbox_of(root).receive()
        outsider = await toolset.call(root, "task", task("peek", "researcher"))
        assert ("secret" in outsider.text, outsider.text.count("lack read access")) == (False, 2)
        assert "lack read" not in (await toolset.call(root, "task", task("peek", "coder"))).text
        assert "unread" in (await toolset.call(root, "delegation_list")).text


@scheduled
async def test_a_resume_that_never_begins_leaves_the_running_task_as_it_was(tree):
    async with tree(config=Config(task_timeout=10)) as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("50", background=True)))
        assert (
            "prompt was dropped" in (await toolset.call(root, "task", task("x", task_id=id))).text
        )
        result = await toolset.call(root, "task_wait", {"task_id": id, "timeout": 100})
        assert (id[:5], result.is_error, ">50<" in result.text) == ("task-", False, True)


@scheduled(count=20)
async def test_a_stop_does_not_wait_for_a_parallel_resume(tree):
    async with tree() as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("hang", background=True)))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(toolset.call, root, "task_stop", {"task_id": id})
            await trio.lowlevel.checkpoint()
            nursery.start_soon(toolset.call, root, "task", task("99", task_id=id, background=True))
        assert trio.current_time() == 0


@either_way
@scheduled(count=2)
async def test_a_result_has_the_id_and_state_of_its_work_and_says_if_it_waited(tree, tool):
    async def wait(id, timeout):
        result = await toolset.call(root, "task_wait", {"task_id": id, "timeout": timeout})
        assert result.task_id == id_in(result) == id
        return result.state, result.waited

    async with tree() as (root, toolset):
        id = await in_background(toolset, root, tool, "10")
        assert [await wait(id, timeout) for timeout in (0, 4, 60, 60)] == [
            ("running", False),
            ("running", True),
            ("completed", True),
            ("completed", False),
        ]
        failure = await toolset.call(root, "task", task("fail"))
        assert (failure.task_id, failure.state, failure.waited) == (id_in(failure), "error", False)
        listing = await toolset.call(root, "delegation_list")
        assert (listing.task_id, listing.state) == (None, None)


@scheduled(count=1)
async def test_polling_a_monitor_is_not_waiting_since_it_may_never_end(tree):
    async with tree(watchers={"log": obey}) as (root, toolset):
        started = await toolset.call(root, "monitor", {"description": "hang", "watcher": "log"})
        poll = await toolset.call(root, "task_wait", {"task_id": started.task_id, "timeout": 9})
    assert (poll.state, poll.waited) == ("running", False)


@pytest.mark.parametrize("made_up", ["find-auth-bug", "task-1", "3f2b-77aa", "<new>", "null"])
@pytest.mark.parametrize("background", [False, True])
@scheduled(count=1)
async def test_a_made_up_task_id_starts_a_new_task_and_says_so(tree, made_up, background):
    async with tree() as (root, toolset):
        result = await toolset.call(root, "task", task("x", task_id=made_up, background=background))
    assert (result.is_error, root.statistics().started) == (False, 1)
    assert result.text.endswith(f"a new task was started. Its id is {result.task_id}.")
    assert "<new>" not in result.text


@scheduled
async def test_a_tree_may_resume_only_so_often_until_its_count_is_reset(tree):
    async def resume(id):
        results.append(await toolset.call(root, "task", task("1", task_id=id)))

    results = []
    async with tree(config=Config(max_resumes=3)) as (root, toolset):
        ids = [(await toolset.call(root, "task", task("x"))).task_id for _ in range(2)]
        async with trio.open_nursery() as nursery:
            for id in ids * 3:
                nursery.start_soon(resume, id)
        refusals = [result.text for result in results if result.is_error]
        assert len(refusals) == 3
        assert refusals[0].startswith("Resume limit reached: tasks have been continued 3 of 3")
        assert not (await toolset.call(root, "task", task("new"))).is_error
        root.reset_started()
        await resume(ids[0])
        assert not results[-1].is_error


@scheduled(count=1)
async def test_a_resume_that_is_refused_is_not_counted(tree):
    async with tree(limits=Limits(breadth=1), config=Config(max_resumes=1)) as (root, toolset):
        again = task("x", task_id=(await toolset.call(root, "task", task("x"))).task_id)
        other = start_subagent(root, sleep)
        assert "Breadth limit" in (await toolset.call(root, "task", again)).text
        await other.wait()
        assert not (await toolset.call(root, "task", again)).is_error


@scheduled(count=2)
async def test_observers_learn_each_id_that_a_model_is_given_once(tree):
    seen = []
    async with tree(watchers={"log": obey}) as (root, toolset):
        with root.observe(seen.append):
            ids = [await in_background(toolset, root, tool, "x") for tool in ("task", "delegate")]
            monitor = await toolset.call(root, "monitor", {"description": "x", "watcher": "log"})
            await toolset.call(root, "task", task("x", task_id=ids[0]))
    named = [(event.session_id, event.task_id) for event in of_kind(seen, Named)]
    assert named == list(zip(["s.1", "s.2", "s.3"], [*ids, monitor.task_id], strict=True))


@scheduled(count=1)
async def test_running_tasks_push_out_no_result(tree, monkeypatch):
    monkeypatch.setattr(registry, "MOST_KEPT", 3)
    async with tree(limits=Limits(breadth=None)) as (root, toolset):
        done = await in_background(toolset, root, "task", "x")
        for _ in range(5):
            await in_background(toolset, root, "task", "9")
        assert ">x<" in (await toolset.call(root, "task_wait", {"task_id": done})).text


@pytest.mark.integration
@pytest.mark.parametrize(("stored", "crowd"), [(False, 600), (True, 100)])
@scheduled(count=1)
async def test_the_work_of_a_background_task_does_not_grow_with_those_that_are_running(
    tree, stored, crowd
):
    async def calls_for_one_more(running):
        while root.statistics().live < running:
            await in_background(toolset, root, "task", "hang")
        await trio.sleep(3)  # until their partial work is saved
        with cProfile.Profile() as profile:
            id = await in_background(toolset, root, "task", "1")
            await toolset.call(root, "task_wait", {"task_id": id})
        return sum(entry.callcount for entry in profile.getstats())

    async with tree(limits=Limits(breadth=None, tree=None)) as (root, toolset):
        if not stored:
            toolset = Toolset(root, toolset.agents)
        few, many = await calls_for_one_more(6), await calls_for_one_more(crowd)
        root.cancel()
    assert many < 1.2 * few


@scheduled
async def test_a_stop_ends_every_resume_that_is_queued(tree):
    async with tree() as (root, toolset):
        id = id_in(await toolset.call(root, "task", task("1", background=True)))
        for _ in range(3):
            await toolset.call(root, "task", task("hang", task_id=id, background=True))
        await trio.sleep(2)
        assert (await toolset.call(root, "task_stop", {"task_id": id})).state == "error"
        assert root.children == ()
