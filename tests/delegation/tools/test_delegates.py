"""The right to delegate, apart from access."""

import pytest

from nursery_guard import open_session, spawn_subagent
from nursery_guard.agents import Agent, access_of
from nursery_guard.store import Store
from nursery_guard.tools import Toolset
from tests.delegation.tools.conftest import offered, task
from tests.helpers import forever

CAST = {
    "lead": ((), ["writer", "reader", "absent"]),
    "chief": ((), ["lead"]),
    "loner": (["read", "write"], []),
    "writer": (["read", "write"], None),
    "reader": (["read"], None),
    "thinker": ((), None),
}


@pytest.fixture
def as_agent(tmp_path):
    """Run `check(session, toolset)` in the last of a line of agents, and again when resumed."""

    async def as_agent(line, check):
        async def run(session, prompt):
            if prompt == "access":
                return f"[{' '.join(sorted(access_of(session)))}]"
            name, _, rest = prompt.partition(" ")
            if not name:
                await check(session, toolset)
                return "checked"
            child = await toolset.agents.start(session, name, rest)
            await child.result()
            return await (await toolset.agents.start(session, name, rest, resume=child)).result()

        agents = [Agent(n, n, run, access=a, delegates=d) for n, (a, d) in CAST.items()]
        async with open_session() as root:
            store = Store(tmp_path, session="s")
            toolset = Toolset(root, agents, store=store, watchers={"log": forever})
            assert await run(root, line) == "checked"

    return as_agent


def choices(toolset, session):
    [schema] = [each for each in toolset.schemas(session, "mcp") if each["name"] == "task"]
    return schema["inputSchema"]["properties"]["subagent_type"]["enum"]


@pytest.mark.parametrize("line", ["lead", "chief lead"])
async def test_a_list_names_exactly_what_may_be_started_whatever_its_access(as_agent, line):
    async def check(session, toolset):
        assert (access_of(session), choices(toolset, session)) == (set(), ["writer", "reader"])
        started = await toolset.call(session, "task", task("access", "writer", background=True))
        read = await toolset.call(session, "task_wait", {"task_id": started.task_id})
        assert "[read write]" in read.text
        refused = await toolset.call(session, "task", task("access", "thinker"))
        assert "not one that you may start. Choose from: writer, reader." in refused.text

    await as_agent(line, check)


async def test_a_listed_agent_without_a_list_has_the_usual_rule(as_agent):
    async def check(session, toolset):
        assert choices(toolset, session) == ["reader", "thinker"]
        assert "[read]" in (await toolset.call(session, "task", task("access", "reader"))).text

    await as_agent("lead reader", check)


async def test_no_agent_gains_access_through_the_list_of_another(as_agent):
    async def check(session, toolset):
        refused = await toolset.call(session, "task", task("access", "chief"))
        assert "has access that you lack (read, write)" in refused.text
        assert not toolset.agents.may_show("chief", session)

    await as_agent("thinker", check)


async def test_a_delegation_cannot_reach_a_writer(as_agent):
    async def check(session, toolset):
        refused = await toolset.call(session, "delegate", {"prompt": "access", "agent": "lead"})
        assert "can change things" in refused.text

    await as_agent("", check)


async def test_an_empty_list_starts_nothing_even_through_a_plain_subagent(as_agent):
    async def starts_nothing(session, toolset):
        assert {"task", "delegate", "monitor"}.isdisjoint(offered(toolset, session))
        assert "cannot start subagents" in toolset.instructions(session)
        for name, arguments in [
            ("task", task("access", "thinker")),
            ("delegate", {"prompt": "access", "agent": "thinker"}),
            ("monitor", {"description": "a log", "watcher": "log"}),
        ]:
            assert (await toolset.call(session, name, arguments)).is_error
        assert session.children == ()

    async def check(session, toolset):
        await starts_nothing(session, toolset)
        await spawn_subagent(session, starts_nothing, toolset)

    await as_agent("loner", check)


@pytest.mark.parametrize("delegates", ["writer", [1], 1])
def test_delegates_must_be_a_list_of_names(delegates):
    with pytest.raises(TypeError, match="delegates"):
        Agent("lead", "Leads", forever, delegates=delegates)
