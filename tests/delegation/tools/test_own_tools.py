"""A host's tools: their records, their timeouts, and what MCP clients are told of them."""

import dataclasses
import subprocess
import sys
from typing import Annotated, NotRequired, TypedDict

import jsonschema
import mcp.types
import pydantic
import pytest
import trio

from nursery_guard import open_session, resume_subagent, spawn_subagent, start_subagent
from nursery_guard._delegation.tools import long_results
from nursery_guard.agents import Agent
from nursery_guard.tools import Tool, ToolError, ToolResult, Toolset
from tests.delegation.tools.conftest import obey
from tests.helpers import scheduled


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Label(TypedDict):
    text: str
    at: NotRequired[Point]


class Legend(TypedDict, total=False):
    labels: list[Label] | None


class Branch(pydantic.BaseModel):
    weight: int = pydantic.Field(gt=0)
    branches: list["Branch"] = []


async def draw(
    session,
    start: Annotated[Point, "Where."],
    labels: list[Label] | None = None,
    legend: Legend | None = None,
    branch: Branch | None = None,
):
    """Draw."""
    return repr((start, labels, legend, branch))


DRAW = Tool(draw, access=())
LABEL = {"text": "a", "at": {"x": 1}}


async def test_records_arrive_as_their_types_and_fit_one_whole_schema(tree):
    given = {
        "start": {"x": 1, "y": 2.5},
        "labels": [LABEL],
        "legend": {"labels": [{"text": "b"}]},
        "branch": {"weight": 1, "branches": [{"weight": 2}]},
    }
    async with tree(tools=[DRAW], only=["draw"]) as (root, toolset):
        result = await toolset.call(root, "draw", given)
        toolset.schemas(root, "mcp")[0]["inputSchema"]["properties"]["start"]["properties"].clear()
        schema = toolset.schemas(root, "mcp")[0]["inputSchema"]
    branch = Branch(weight=1, branches=[Branch(weight=2)])
    expected = Point(1.0, 2.5), [{"text": "a", "at": Point(1.0)}], given["legend"], branch
    assert result == ToolResult(repr(expected))
    start = schema["properties"]["start"]
    assert (start["description"], list(start["properties"])) == ("Where.", ["x", "y"])
    jsonschema.validate(given, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(given | {"labels": [{"text": "a", "at": {}}]}, schema)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"start": {}}, "start.x: Field required"),
        ({"start": {"x": "1"}}, "start.x: Input should be a valid number"),
        ({"start": {"x": float("nan")}}, "start must be plain JSON"),
        ({"start": "here"}, "start: Input should be an object"),
        ({"labels": [LABEL, {}]}, "start is missing; labels.1.text: Field required"),
        ({"branch": {"weight": 0}}, "branch.weight: Input should be greater than 0"),
    ],
)
async def test_a_bad_record_is_told_where_its_fault_is(tree, given, said):
    async with tree(tools=[DRAW]) as (root, toolset):
        result = await toolset.call(root, "draw", given)
    assert result.is_error
    assert said in result.text


def test_a_record_that_is_not_json_is_refused_when_the_tool_is_made():
    @dataclasses.dataclass
    class Odd:
        lock: trio.Lock

    async def odd(session, value: Odd):
        """Doc."""

    with pytest.raises(TypeError, match=r"parameter 'value'.*cannot be described in JSON"):
        Tool(odd, access=())


def test_plain_tools_do_without_pydantic():
    program = """
import sys
from nursery_guard.tools import Tool
async def fn(session, words: list[str] | None = None): "Doc."
Tool(fn, access=())
sys.exit("pydantic" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


async def nap(session, seconds: int):
    """Take a while."""
    await trio.sleep(seconds)
    return "rested"


@scheduled
async def test_a_tool_with_a_timeout_is_not_silence_and_is_stopped_in_time(tree):
    async def run(session):
        return [await toolset.call(session, "nap", {"seconds": each}) for each in (50, 500)]

    async with tree(tools=[Tool(nap, access=(), timeout=60)]) as (root, toolset):
        rested, stopped = await spawn_subagent(root, run, stale_after=10, first_heartbeat=10)
    assert (rested, trio.current_time()) == (ToolResult("rested"), 110)
    assert (stopped.is_error, "may take 60 seconds" in stopped.text) == (True, True)


@scheduled(count=1)
async def test_a_tool_with_no_timeout_can_still_be_found_silent(tree):
    async with tree(tools=[Tool(nap, access=())]) as (root, toolset):
        arguments = "nap", {"seconds": 50}
        child = start_subagent(root, toolset.call, *arguments, stale_after=10, first_heartbeat=10)
    assert child.state == "timed_out"


async def test_a_tool_error_from_inside_a_nursery_is_the_models_to_read(tree, log):
    async def search(session):
        """Search."""
        async with trio.open_nursery():
            raise ToolError("Try fewer words.")

    async with tree(tools=[Tool(search, access=())]) as (root, toolset):
        assert await toolset.call(root, "search") == ToolResult("Try fewer words.", True)
    assert log.errors() == []


def hinted(toolset, session, hint):
    tools = map(mcp.types.Tool.model_validate, toolset.schemas(session, "mcp"))
    return {tool.name for tool in tools if getattr(tool.annotations, hint)}


async def test_mcp_clients_are_told_what_each_tool_can_do(tree):
    words = ("read", "write", "shell", "network")
    tools = [Tool(nap, access={word}, name=word) for word in words]
    async with tree(tools=tools, watchers={"log": obey}) as (root, toolset):
        reads = {"task_wait", "delegation_read", "delegation_list", "plan_read", "read", "network"}
        destroys = {"task", "task_send", "task_stop", "plan_save", "write", "shell"}
        reaches = {"task", "task_send", "delegate", "monitor", "shell", "network"}
        assert hinted(toolset, root, "read_only_hint") == reads
        assert hinted(toolset, root, "destructive_hint") == destroys
        assert hinted(toolset, root, "open_world_hint") == reaches
        assert "annotations" not in toolset.schemas(root, "anthropic")[0]

        harmless = Toolset(root, [Agent("reader", "", obey, access={"read"})])
        assert hinted(harmless, root, "destructive_hint") == {"task_stop", "plan_save"}


@scheduled(count=1)
async def test_a_parked_text_stays_readable_by_its_session_alone_even_after_a_resume(tree):
    async def park(session):
        return toolset._park(session, "an old <result>")

    async with tree() as (root, toolset):
        child = start_subagent(root, park)
        read = "delegation_read", {"id": await child.result()}
        again = resume_subagent(root, child, toolset.call, *read)
        assert await again.result() == ToolResult("an old <result>")
        assert (await toolset.call(root, *read)).is_error
        assert Toolset(root, only=["task"])._park(root, "x") is None


async def test_the_oldest_long_results_make_room_for_the_newest(tree, monkeypatch):
    monkeypatch.setattr(long_results, "MOST_CHARACTERS", 10)
    async with tree() as (root, toolset):
        ids = [toolset._park(root, text) for text in ("x" * 50, "aaaa", "bbbb", "cccc")]
        results = [await toolset.call(root, "delegation_read", {"id": id}) for id in ids]
    assert [result.is_error for result in results] == [True, True, False, False]


def test_none_may_come_first_in_an_optional_parameter():
    async def first(session, at: None | Point = None, count: None | int = None):  # noqa: RUF036
        """Draw."""

    async def last(session, at: Point | None = None, count: int | None = None):
        """Draw."""

    async def schemas():
        async with open_session() as root:
            tools = [Tool(first, access=()), Tool(last, access=())]
            return Toolset(root, tools=tools, only=["first", "last"]).schemas(root, "anthropic")

    one, other = trio.run(schemas)
    assert one["input_schema"] == other["input_schema"]
