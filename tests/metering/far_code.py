"""Subagents that another process can import. Each asks once with a stream, and once without."""

import openai

from nursery_guard.meter import async_client, client

ASYNC, BLOCKING = async_client(), client()
ASKED = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


async def ask(portal, url):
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
