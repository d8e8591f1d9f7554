"""Requests in each API, through the official SDK where there is one."""

import anthropic
import openai

from nursery_guard.config import load_config
from nursery_guard.meter import async_client

URL = "http://provider.test"
HELLO = [{"role": "user", "content": "Hello"}]


def config_of(tmp_path, text):
    path = tmp_path / "config.toml"
    path.write_text(text)
    return load_config(path)


def gpt_on(provider, session=None, **options):
    http = async_client(session, transport=provider.transport)
    return openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="made-up", http_client=http, **options)


def claude_on(provider):
    http = async_client(transport=provider.transport)
    return anthropic.AsyncAnthropic(base_url=URL, api_key="made-up", http_client=http)


async def post(http, path="/v1/chat/completions", model="gpt-4o", **fields):
    """Much faster than an SDK, for tests that make many requests."""
    return await http.post(URL + path, json={"model": model, "messages": HELLO, **fields})
