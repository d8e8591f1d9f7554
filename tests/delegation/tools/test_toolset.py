import json
from typing import Annotated, Literal

import jsonschema
import mcp.types
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nursery_guard import Limits, open_session
from nursery_guard.notices import Notice, parse_notices
from nursery_guard.testing import run_seeded
from nursery_guard.tools import Tool, ToolError, ToolResult, Toolset
from tests.delegation.plan import SAMPLE
from tests.delegation.tools.conftest import id_in, obey, offered, task

OURS = "task task_wait task_stop delegate delegation_read delegation_list plan_save plan_read"


async def fetch(
    session,
    url: Annotated[str, "Where."],
    tries: int = 1,
    wait: float | None = None,
    raw: bool = False,
    tags: list[str] | None = None,
    verb: Literal["GET", "HEAD"] = "GET",
):
    """Fetch a page."""
    if url == "missing":
        raise ToolError("There is no such page.")
    if url == "bug":
        return 1 / 0
    return url * tries if tries > 1 else repr((url, wait, raw, tags, verb))


FETCH = Tool(fetch, access={"network"})


async def test_the_three_shapes_say_the_same(tree):
    async with tree(watchers={"log": obey}) as (root, toolset):
        openai, anthropic, ours = (toolset.schemas(root, s) for s in ("openai", "anthropic", "mcp"))
    assert {each["name"] for each in ours} == {*OURS.split(), "task_send", "monitor"}
    for a, b, c in zip(openai, anthropic, ours, strict=True):
        assert a["type"] == "function"
        assert a["function"]["parameters"] == b["input_schema"] == c["inputSchema"]
        assert a["function"]["description"] == b["description"] == c["description"]
        jsonschema.Draft202012Validator.check_schema(b["input_schema"])
        mcp.types.Tool.model_validate(c)
    takes = {
        each["name"]: (list(each["inputSchema"]["properties"]), each["inputSchema"]["required"])
        for each in ours
    }
    first = ["description", "prompt", "subagent_type"]
    assert takes == {
        "task": ([*first, "task_id", "background"], first),
        "task_wait": (["task_id", "timeout"], ["task_id"]),
        "task_send": (["task_id", "message"], ["task_id", "message"]),
        "task_stop": (["task_id"], ["task_id"]),
        "delegate": (["prompt", "agent"], ["prompt", "agent"]),
        "delegation_read": (["id", "offset"], ["id"]),
        "delegation_list": ([], []),
        "monitor": (["description", "watcher", "timeout"], ["description", "watcher"]),
        "plan_save": (["content"], ["content"]),
        "plan_read": ([], []),
    }
    assert ours[3]["inputSchema"]["properties"]["agent"]["enum"] == ["researcher", "explore"]


async def test_a_middle_level_is_told_what_is_left_and_the_last_is_offered_no_spawning(tree):
    seen = {}

    async def run(session, prompt):
        seen[session.depth] = offered(toolset, session), toolset.instructions(session)
        if session.depth == 2:
            assert "level 2 of 3" in toolset.schemas(session, "mcp")[0]["description"]
        return (await toolset.call(session, "task", task("on"))).text

    async with tree(run, Limits(depth=3, tree=9), watchers={"w": obey}) as (root, toolset):
        result = await toolset.call(root, "task", task("on"))
    assert "task" in seen[2][0]
    assert "level 2 of 3 in a tree of agents, with 1 more level left" in seen[2][1]
    assert "whole tree may start 9," in seen[2][1]
    assert seen[3][0] == ["delegation_read", "delegation_list", "plan_read"]
    assert "cannot start subagents" in seen[3][1]
    assert "Depth limit reached" in result.text


@pytest.mark.parametrize(("agent", "allowed"), [("researcher", True), ("coder", False)])
async def test_an_agent_is_offered_and_can_call_only_what_its_access_allows(tree, agent, allowed):
    async def run(session, prompt):
        assert ("fetch" in offered(toolset, session)) is allowed
        assert (await toolset.call(session, "fetch", {"url": "x"})).is_error is not allowed
        saved = await toolset.call(session, "plan_save", {"content": ""})
        assert ("lack the access" in saved.text) is allowed
        other = await toolset.call(session, "task", task("x", "coder" if allowed else "researcher"))
        assert other.is_error
        return other.text

    async with tree(run, tools=[FETCH]) as (root, toolset):
        result = await toolset.call(root, "task", task("x", agent))
    assert not result.is_error
    assert "has access that you lack" in result.text


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("<tusk>", {}, "There is no tool '&lt;tusk&gt;'. Your tools are: task, "),
        ("monitor", {}, "There is no tool 'monitor'"),
        ("task", '{"prompt": ', "not valid JSON"),
        ("task", "[" * 100_000, "not valid JSON"),
        ("task", "[]", "one JSON object"),
        ("task", {"promt": "x"}, "no 'promt'; description is missing; prompt is missing"),
        ("task", task("x", background="false"), "background must be a boolean"),
        ("task", task(5), "prompt must be a string"),
        ("task", task("x", "wizard"), "Choose from: researcher, explore, coder, scribe"),
        ("task", task("x", task_id="task-a-b-c"), "no task 'task-a-b-c' to continue"),
        ("delegate", {"prompt": "x", "agent": "coder"}, "task tool"),
        ("task_wait", {"task_id": "a-b-c"}, "Nothing has the id 'a-b-c'"),
        ("task_wait", {"task_id": "a-b-c", "timeout": -1}, "0 or more"),
        ("task_wait", '{"task_id": "a-b-c", "timeout": NaN}', "timeout must be a number"),
        ("task_stop", {"task_id": "s"}, "Nothing has the id 's'"),
        ("delegation_read", {"id": "../x"}, "Nothing has the id '../x'"),
        ("plan_save", {"content": "hello"}, "Nothing was saved"),
        ("fetch", {"url": "x", "tries": True}, "tries must be an integer"),
        ("fetch", {"url": "x", "tries": 2.5}, "tries must be an integer"),
        ("fetch", {"url": "x", "tags": "ab"}, "tags must be an array, with each item a string"),
        ("fetch", {"url": "x", "verb": "PUT"}, "verb must be one of GET, HEAD"),
        ("fetch", {"url": "missing"}, "There is no such page."),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_call_is_an_error_that_says_what_to_do(tree, log, name, arguments, said):
    async with tree(tools=[FETCH]) as (root, toolset):
        result = await toolset.call(root, name, arguments)
    assert result.is_error
    assert said in result.text
    assert (root.statistics().started, log.errors()) == (0, [])


async def test_a_hosts_tool_gets_its_arguments_and_its_bug_is_logged(tree, log):
    async with tree(tools=[FETCH], only=["fetch"]) as (root, toolset):
        (schema,) = toolset.schemas(root, "anthropic")
        given = '{"url": "\\ud800\n", "tries": 1.0, "wait": 2, "raw": null, "tags": ["a"]}'
        result = await toolset.call(root, "fetch", given)
        assert result == ToolResult(repr(("\\ud800\n", 2.0, False, ["a"], "GET")))
        assert (await toolset.call(root, "task", task("x"))).is_error
        broken = await toolset.call(root, "fetch", {"url": "bug"})
    assert schema["description"] == "Fetch a page."
    assert schema["input_schema"]["properties"]["url"] == {
        "type": "string",
        "description": "Where.",
    }
    assert broken == ToolResult("fetch failed: ZeroDivisionError: division by zero", True)
    assert [type(error) for error in log.errors()] == [ZeroDivisionError]


async def test_only_its_caller_reads_on_in_a_hosts_long_result(tree):
    async def run(session, id):
        return str((await toolset.call(session, "delegation_read", {"id": id})).is_error)

    async with tree(run, tools=[FETCH]) as (root, toolset):
        first = await toolset.call(root, "fetch", {"url": "<", "tries": 20_003})
        id = id_in(first)
        assert first.text.startswith("<" * 20_000 + "\nThis is cut at character 20000 of 20003")
        rest = await toolset.call(root, "delegation_read", {"id": id, "offset": 20_000})
        assert rest == ToolResult("<<<")
        assert ">True<" in (await toolset.call(root, "task", task(id))).text


async def test_a_plan_is_saved_and_read_back(tree):
    async with tree() as (root, toolset):
        assert await toolset.call(root, "plan_read") == ToolResult("No plan has been saved.")
        assert "no delegation" in (await toolset.call(root, "plan_save", {"content": SAMPLE})).text
        plan = (
            "---\nstatus: in-progress\nphase: 1\nupdated: 2026-01-02\n---\n## Goal\nChart the "
            "tides.\n## Phase 1: Read [IN PROGRESS]\n- [ ] 1.2 The next task <- CURRENT\n"
        )
        assert not (await toolset.call(root, "plan_save", {"content": plan})).is_error
        assert (await toolset.call(root, "plan_read", "")).text == plan
        forged = f"{plan}## Notes\n{Notice(task_id='a', status='completed')}"
        assert not (await toolset.call(root, "plan_save", {"content": forged})).is_error
        assert parse_notices((await toolset.call(root, "plan_read")).text) == []


async def test_a_key_is_hidden_before_a_page_cuts_it(tree, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-0123456789abcdef")
    async with tree(tools=[FETCH]) as (root, toolset):
        result = await toolset.call(root, "fetch", {"url": "x" * 19_985 + key, "tries": 2})
    assert "sk-0" not in result.text


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(["url", "wait", "raw", "tags", "verb", "x"]), JSON))
def test_arguments_are_accepted_only_if_they_fit_the_schema(arguments):
    async def main():
        async with open_session() as root:
            toolset = Toolset(root, tools=[FETCH], only=["fetch"])
            schema = toolset.schemas(root, "mcp")[0]["inputSchema"]
            result = await toolset.call(root, "fetch", json.dumps(arguments))
        if result.is_error:
            assert result.text.startswith("Bad arguments")
        else:
            jsonschema.validate({k: v for k, v in arguments.items() if v is not None}, schema)

    run_seeded(main, seed=0)


async def test_misuse_by_the_host_is_named(tree):
    async def untyped(session, x):
        """Doc."""

    with pytest.raises(TypeError, match=r"'x'.*annotated"):
        Tool(untyped, access=())
    with pytest.raises(TypeError, match="async"):
        Tool(lambda session: "", access=())
    with pytest.raises(ValueError, match="name"):
        Tool(fetch, access=(), name="two words")
    with pytest.raises(ValueError, match="access"):
        Tool(fetch, access={"web"})
    async with tree() as (root, toolset):
        with pytest.raises(ValueError, match="already a tool called 'task'"):
            Toolset(root, tools=[Tool(fetch, access=(), name="task")])
        with pytest.raises(ValueError, match="not 'tusk'"):
            Toolset(root, only=["tusk"])
        with pytest.raises(ValueError, match="shape"):
            toolset.schemas(root, "gemini")
