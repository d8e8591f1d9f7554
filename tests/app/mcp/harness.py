"""The server and the SDK's client in one process, speaking JSON-RPC over memory streams."""

import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio
from mcp import Client, types
from mcp.shared.memory import create_client_server_memory_streams

from nursery_guard import Limits
from nursery_guard._app.mcp import serve
from nursery_guard.agents import Agent
from nursery_guard.config import Config
from nursery_guard.notices import parse_notices
from nursery_guard.store import Store
from nursery_guard.tools import Toolset

OLD, NEW = "2025-11-25", "2026-07-28"
MODES = {OLD: "legacy", NEW: "auto"}
on_both_protocols = pytest.mark.parametrize("protocol", MODES)
URGENT = "Over-limit reason: the site is down\n"


class Person:
    """Fills in each form, after `delay` seconds."""

    def __init__(self, answer="Allow once", *, action="accept", delay=0, **more):
        self.reply = types.ElicitResult(action=action, content={"answer": answer, **more})
        self.delay, self.asked = delay, []

    async def __call__(self, context, params):
        self.asked.append(params)
        await trio.sleep(self.delay)
        return self.reply


@asynccontextmanager
async def connected(
    folder, protocol, person=None, *, client_options=(), reply_within=None, config=None, **limits
):
    """`sleeper` takes seconds. `manager` takes "5x2": sleep 5, ask twice for more, sleep 5."""
    started = []

    async def sleeper(session, prompt):
        started.append(prompt)
        session.heartbeat("half asleep")
        await trio.sleep(float(prompt))
        return f"slept {prompt}"

    async def manager(session, prompt):
        wait, _, times = prompt.partition("x")
        await trio.sleep(float(wait))
        await toolset.call(session, "task", job(1e5, background=True))
        answers = [
            await toolset.call(session, "task", job(f"{URGENT}1")) for _ in range(int(times))
        ]
        await trio.sleep(float(wait))
        for child in session.children:
            child.cancel()
        return "\n".join(answer.text for answer in answers)

    config = config or Config(limits=Limits(**limits))
    agents = [Agent("sleeper", "Sleeps", sleeper), Agent("manager", "Manages", manager)]
    async with config.open_session() as root:
        toolset = Toolset(root, agents, config=config, store=Store(folder, session="test"))

        @asynccontextmanager
        async def transport():
            async with (
                create_client_server_memory_streams() as (ours, theirs),
                trio.open_nursery() as nursery,
            ):
                nursery.start_soon(serve, root, toolset, theirs, reply_within)
                yield ours
                await ours[1].aclose()

        options = {"mode": MODES[protocol], "elicitation_callback": person, **dict(client_options)}
        async with Client(transport(), **options) as client:
            assert client.protocol_version == protocol
            yield SimpleNamespace(
                client=client, call=client.call_tool, root=root, toolset=toolset, started=started
            )
        root.cancel()


def job(prompt, agent="sleeper", **more):
    return {"description": "a job", "prompt": str(prompt), "subagent_type": agent, **more}


def text(result):
    return result.content[0].text


def id_in(result):
    return re.match('<task id="(.+?)"', text(result))[1]


def notices(result):
    """The task id of each, or its type."""
    found = parse_notices("".join(block.text for block in result.content[1:]))
    return [notice.task_id or notice.type for notice in found]


async def cancel_request(client, id):
    params = types.CancelledNotificationParams(request_id=id)
    await client.session.send_notification(types.CancelledNotification(params=params))
    await trio.sleep(0.1)
