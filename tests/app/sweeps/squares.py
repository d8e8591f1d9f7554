"""A model for the experiment of docs/experiments.md, and that page's code.

Alone, it squares a third of all numbers rightly. Each level of drafts makes another third right.
"""

import json
import re

import httpx2

from tests.helpers import PROJECT, doc_examples

SDK_AGENT, SWEEP, LOOP_AGENT, READING = [
    example["code"] for example in doc_examples(PROJECT / "docs/experiments.md")
]
USD_EACH = (100 * 2.5 + 10 * 10) / 1e6
"""What a request costs at gpt-4o's prices."""


def number_in(body):
    return int(re.search(r"What is (\d+) squared", json.dumps(body["messages"]))[1])


def respond(body):
    """For a `Provider`'s `failure`."""
    n, said = (
        number_in(body),
        [str(m["content"]) for m in body["messages"] if m["role"] != "system"],
    )
    drafts = [int(draft) for draft in re.findall(r"number\D{1,4}(\d+)", " ".join(said))]
    tools = [tool["function"]["name"] for tool in body.get("tools", [])]
    if "task" in tools and not drafts:
        job = {
            "description": "Draft",
            "prompt": f"What is {n} squared?",
            "subagent_type": "general",
        }
        call = {"type": "function", "function": {"name": "task", "arguments": json.dumps(job)}}
        calls = [call | {"index": index, "id": f"call_{index}"} for index in range(2)]
        return _response(body, {"tool_calls": calls}, "tool_calls")
    number = max(n * n, drafts[0] - 1) if drafts else n * n + n % 3
    return _response(body, {"content": json.dumps({"number": number})}, "stop")


def _response(body, message, reason):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    whole = {"id": "c", "created": 1, "model": body["model"], "usage": usage}
    key = "delta" if body.get("stream") else "message"
    choice = {"index": 0, "finish_reason": reason, key: {"role": "assistant", **message}}
    text, kind = json.dumps(whole | {"choices": [choice]}), "application/json"
    if body.get("stream"):
        text, kind = f"data: {text}\n\ndata: [DONE]\n\n", "text/event-stream"
    response = httpx2.Response(200, headers={"content-type": kind}, text=text)
    del response.headers["content-length"]  # the provider sends it in chunks
    return response
