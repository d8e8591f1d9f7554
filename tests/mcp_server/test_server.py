import pytest
import trio

from tests.helpers import scheduled
from tests.mcp_server.harness import (
    cancel_request,
    connected,
    id_in,
    job,
    notices,
    on_both_protocols,
    text,
)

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
        assert notices(result) == [quick, "all-complete"]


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
