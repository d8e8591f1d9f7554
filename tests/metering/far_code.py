"""Subagents that another process can import."""

import asyncio

import openai
import trio

from nursery_guard import aio, open_session
from nursery_guard.config import Config
from nursery_guard.host import open_host
from nursery_guard.meter import async_client, client

ASYNC, BLOCKING = async_client(), client()
ASKED = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


async def ask(portal, url):
    """Once with a stream, and once without."""
    chat = openai.AsyncOpenAI(base_url=url, api_key="made-up", http_client=ASYNC).chat.completions
    whole = await chat.create(**ASKED)
    pieces = [
        each.choices[0].delta.content async for each in await chat.create(**ASKED, stream=True)
    ]
    return [whole.choices[0].message.content, "".join(filter(None, pieces))]


def ask_blocking(portal, url, http=BLOCKING):
    chat = openai.OpenAI(base_url=url, api_key="made-up", http_client=http).chat.completions
    whole = chat.create(**ASKED)
    pieces = [each.choices[0].delta.content for each in chat.create(**ASKED, stream=True)]
    return [whole.choices[0].message.content, "".join(filter(None, pieces))]


def ask_in_a_tree(portal, url, **fields):
    """Gives the reply's status and text."""

    async def main():
        async with open_session():
            return await _post(url, fields)

    return trio.run(main)


def ask_in_an_asyncio_tree(portal, url, **fields):
    async def main():
        async with aio.open_session():
            return await _post(url, fields)

    return asyncio.run(main())


async def _post(url, fields):
    reply = await ASYNC.post(f"{url}/chat/completions", json=ASKED | fields)
    return reply.status_code, reply.text


def ask_in_a_host(portal, url, config=Config()):  # noqa: B008 (it is frozen)
    async def main():
        async with open_host(config, model="openai/gpt-4o", base_url=url) as host:
            return 200, await host.run("Hello")

    return trio.run(main)
