import pytest
import trio

from nursery_guard.config import Config
from nursery_guard.notices import parse_notices
from tests.app.mcp.harness import (
    cancel_request,
    connected,
    id_in,
    job,
    notices,
    on_both_protocols,
    text,
)
from tests.helpers import scheduled

pytestmark = on_both_protocols


@scheduled(count=1)
async def test_the_tools_are_the_toolsets(tmp_path, protocol):
    async with connected(tmp_path, protocol, breadth=3) as server:
        tools = (await server.client.list_tools()).tools
        listed = [tool.model_dump(by_alias=True, exclude_none=True) for tool in tools]
        assert listed == server.toolset.schemas(server.root, "mcp")
        assert "3 running at once" in server.client.instructions


@scheduled(count=1)
async def test_faults_are_error_results_in_our_words(tmp_path, protocol):
    async with connected(tmp_path, protocol, depth=1) as server:
        for name, arguments, words in [
            ("task", job(1, background="yes"), "background must be a boolean"),
            ("task", None, "prompt is missing"),
            ("tusk", {}, "There is no tool 'tusk'"),
            ("task", job(1), "Depth limit reached"),
        ]:
            result = await server.call(name, arguments)
            assert result.is_error
            assert words in text(result)


@scheduled(count=2)
async def test_calls_run_at_once_and_within_the_limits(tmp_path, protocol):
    results = []

    async def call():
        results.append(await server.call("task", job(5)))

    async with connected(tmp_path, protocol, breadth=2) as server:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call)
        assert trio.current_time() == 5
    assert [result.is_error for result in results] == [True, False, False]
    assert "2 of 2" in text(results[0])
    assert "slept 5" in text(results[1])


@scheduled(count=2)
async def test_a_notice_rides_once_on_the_next_result_even_an_error(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        id = id_in(await server.call("task", job(1, background=True)))
        await trio.sleep(2)
        assert notices(await server.call("tusk")) == [id, "all-complete"]
        assert notices(await server.call("tusk")) == []


@scheduled(count=3)
async def test_a_cancel_ends_the_foreground_child_and_nothing_else(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        quick = id_in(await server.call("task", job(1, background=True)))
        slow = id_in(await server.call("task", job(100, background=True)))
        for name, arguments in ("task", job(50)), ("task_wait", {"task_id": slow}):
            with trio.move_on_after(2):
                await server.call(name, arguments)
        await trio.sleep(1)
        assert server.started == ["1", "100", "50"]
        assert server.root.statistics().live == 1
        result = await server.call("task_wait", {"task_id": slow})
        assert "slept 100" in text(result)
        first, _cancelled, last = notices(result)
        assert (first, last) == (quick, "all-complete")


@scheduled(count=3)
async def test_after_a_cancel_the_next_result_has_the_tasks_id_and_its_work(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        with trio.move_on_after(2):
            await server.call("task", job(50))
        await trio.sleep(0.1)
        [notice] = parse_notices((await server.call("delegation_list")).content[1].text)
        assert (notice.status, notice.partial) == ("stopped", "half asleep")
        assert "slept 1" in text(await server.call("task", job(1, task_id=notice.task_id)))


@scheduled(count=6)
async def test_a_result_that_is_ready_just_as_its_call_is_cancelled_is_not_lost(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        with trio.move_on_after(2) as patience:
            await server.call("task", job(2))
        await trio.sleep(0.1)
        assert len(notices(await server.call("delegation_list"))) == patience.cancelled_caught


@scheduled(count=1)
async def test_a_result_that_a_cancel_crossed_can_be_found_again(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        id = id_in(await server.call("task", job(1)))
        for request in range(10):
            await cancel_request(server.client, request)
        assert notices(await server.call("tusk")) == [id]


@scheduled(count=1)
async def test_a_client_that_cancels_every_answered_call_gets_a_notice_once(tmp_path, protocol):
    async def call(*args):
        result = await server.call(*args)
        for request in range(20):
            await cancel_request(server.client, request)
        return result

    async with connected(tmp_path, protocol) as server:
        id = id_in(await call("task", job(1, background=True)))
        seen = [notices(await call("tusk")) for _ in range(4)]
    assert seen == [[id, "all-complete"], [], [], []]


@scheduled(count=2)
async def test_a_slow_task_answers_in_time_and_goes_on_in_its_slot(tmp_path, protocol):
    async with connected(tmp_path, protocol, reply_within=20, breadth=1) as server:
        started = await server.call("task", job(50))
        assert ('state="running"' in text(started), trio.current_time()) == (True, 20)
        assert "1 of 1" in text(await server.call("task", job(1)))
        waited = await server.call("task_wait", {"task_id": id_in(started), "timeout": 999})
        assert ('state="running"' in text(waited), trio.current_time()) == (True, 40)
        assert "slept 50" in text(await server.call("task_wait", {"task_id": id_in(started)}))
        assert server.started == ["50"]


@scheduled(count=1)
async def test_only_the_tools_that_change_nothing_are_marked_read_only(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        tools = (await server.client.list_tools()).tools
    read_only = {tool.name for tool in tools if tool.annotations.read_only_hint}
    assert read_only == {"task_wait", "delegation_read", "delegation_list", "plan_read"}


@scheduled(count=1)
async def test_a_refusal_says_that_waiting_helps_only_where_it_does(tmp_path, protocol):
    afresh = "starts afresh once no subagent has run for 10 minutes"
    async with connected(tmp_path, protocol, tree=1) as server:
        await server.call("task", job(1))
        assert afresh in text(await server.call("task", job(1)))
    async with connected(tmp_path, protocol, config=Config(max_resumes=1)) as server:
        again = job(1, task_id=id_in(await server.call("task", job(1))))
        await server.call("task", again)
        assert afresh in text(await server.call("task", again))
        await trio.sleep(601)
        assert "slept 1" in text(await server.call("task", again))
    async with connected(tmp_path, protocol, depth=1) as server:
        assert "Waiting will not help" in text(await server.call("task", job(1)))


@pytest.mark.parametrize("more_work", [False, True])
@scheduled(count=1)
async def test_notices_come_again_if_a_cancel_crossed_their_result(tmp_path, protocol, more_work):
    async with connected(tmp_path, protocol) as server:
        id = id_in(await server.call("task", job(1, background=True)))
        await trio.sleep(2)
        await server.call("tusk")
        for request in range(10):
            await cancel_request(server.client, request)
        if more_work:
            assert notices(await server.call("task", job(9, background=True))) == [id]
        else:
            assert notices(await server.call("tusk")) == [id, "all-complete"]


@scheduled(count=1)
async def test_a_long_call_reports_progress(tmp_path, protocol):
    reports = []

    async def hear(progress, total, message):
        reports.append((trio.current_time(), progress, message))

    async with connected(tmp_path, protocol) as server:
        await server.call("task", job(25), progress_callback=hear)
        await trio.sleep(60)
    status = "agents 1/8 · monitors 0/3"
    assert reports == [(10, 1, status), (20, 2, status)]


@scheduled(count=2)
async def test_the_count_starts_afresh_after_each_ten_empty_minutes(tmp_path, protocol):
    async with connected(tmp_path, protocol, tree=1) as server:
        for _ in range(2):
            assert not (await server.call("task", job(1))).is_error
            await trio.sleep(599)
            assert "Tree limit reached" in text(await server.call("task", job(1)))
            await trio.sleep(2)


@scheduled(count=1)
async def test_any_work_restarts_the_ten_minutes(tmp_path, protocol):
    async with connected(tmp_path, protocol) as server:
        await server.call("task", job(1))
        await trio.sleep(500)
        await server.call("task", job(1000, background=True))
        await server.call("task", job(1))
        await trio.sleep(1590)
        assert server.root.statistics().started == 3
        await trio.sleep(10)
        assert server.root.statistics().started == 0
