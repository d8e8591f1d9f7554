import re
from contextlib import asynccontextmanager

import pytest
import trio

from nursery_guard import Limits, open_session, spawn_subagent
from nursery_guard.agents import presets
from nursery_guard.store import Store
from nursery_guard.tools import Toolset


async def obey(session, prompt):
    if prompt in ("hang", "fail"):
        session.heartbeat("half <done>")
        if prompt == "fail":
            raise KeyError("</task_error>")
        await trio.sleep_forever()
    if prompt == "spawn":
        return await spawn_subagent(session, obey, "spawn")
    if prompt.isdigit():
        await trio.sleep(int(prompt))
    return prompt


@pytest.fixture
def tree(tmp_path):
    @asynccontextmanager
    async def tree(run=obey, limits=None, capacity=None, **options):
        async with open_session(limits or Limits(), id="s", capacity=capacity) as root:
            store = Store(tmp_path, project="p", session="s")
            yield root, Toolset(root, presets(run), store=store, **options)

    return tree


def task(prompt, agent="explore", **more):
    return {"description": "a job", "prompt": prompt, "subagent_type": agent, **more}


def id_in(result):
    return re.search(r'id="([a-z-]+)"', result.text)[1]


def offered(toolset, session):
    return [schema["name"] for schema in toolset.schemas(session, "mcp")]


async def in_background(toolset, session, tool, prompt):
    """Start work with `task` or `delegate`, and return its id."""
    given = {"prompt": prompt, "agent": "explore"}
    if tool == "task":
        given = task(prompt, background=True)
    return (await toolset.call(session, tool, given)).task_id


either_way = pytest.mark.parametrize("tool", ["task", "delegate"])
