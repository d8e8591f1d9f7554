"""Trees that are wired to a scripted model."""

from contextlib import asynccontextmanager

import trio

from nursery_guard import open_session
from nursery_guard.agents import Agent
from nursery_guard.config import Config
from nursery_guard.loop import ModelLoop
from nursery_guard.testing import Call, assert_no_leaks
from nursery_guard.tools import Tool, Toolset

DEFAULT = Config()


async def nap(session, seconds: float = 0, word: str = "rested"):
    """Sleep, and say the word."""
    await trio.sleep(seconds)
    return word


def task(prompt, agent="worker", **more):
    return Call("task", {"description": "a job", "prompt": prompt, "subagent_type": agent, **more})


def task_id(text):
    return text.split('id="')[1].split('"')[0]


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def piece(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def in_turn(*replies):
    """A transport that sends each list of chunks in turn, and then "ok". It keeps `bodies`."""
    left = list(replies)

    async def transport(body, receive):
        transport.bodies.append(body)
        for each in left.pop(0) if left else [chunk("stop", content="ok")]:
            receive(each)

    transport.bodies = []
    return transport


@asynccontextmanager
async def tree(
    transport=None, *, config=DEFAULT, model="acme/big", url=None, tools=(), loop=None, **options
):
    """Yields a root and its loop. A worker has a model of its own, and an outsider a provider.

    `loop` has further arguments for the loop, and `options` are the root's.
    """
    async with open_session(config.limits, id="root", **options) as root:
        toolset = Toolset(root, config=config, tools=[Tool(fn, access=()) for fn in (nap, *tools)])
        loop = ModelLoop(toolset, model, url, transport=transport, **(loop or {}))
        toolset.agents.add(
            Agent("worker", "", loop.run, model="acme/small"),
            Agent("outsider", "", loop.run, model="other/small"),
        )
        yield root, loop
    assert_no_leaks(root)


async def answer(transport=None, **options):
    """What the root's loop makes of one prompt."""
    async with tree(transport, **options) as (root, loop):
        return await loop.run(root, "Lead")
