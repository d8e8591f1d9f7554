"""A chat completions server with no delay, in a process of its own, and a request for it."""

import contextlib
import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# The reply and its headers have the fields that OpenAI's have.
REPLY = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "gpt-4o-2024-08-06",
    "choices": [
        {
            "index": 0,
            "message": {
                "role": "assistant",
                "content": "Found. " * 50,
                "refusal": None,
                "annotations": [],
            },
            "logprobs": None,
            "finish_reason": "stop",
        }
    ],
    "usage": {
        "prompt_tokens": 1500,
        "completion_tokens": 100,
        "total_tokens": 1600,
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "audio_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    },
    "service_tier": "default",
    "system_fingerprint": "fp_1",
}
HEADERS = {
    "openai-organization": "made-up",
    "openai-processing-ms": "1",
    "openai-version": "2020-10-01",
    "x-ratelimit-limit-requests": "1000000",
    "x-ratelimit-limit-tokens": "10000000000",
    "x-ratelimit-remaining-requests": "999999",
    "x-ratelimit-remaining-tokens": "9999998000",
    "x-ratelimit-reset-requests": "1ms",
    "x-ratelimit-reset-tokens": "1ms",
    "x-request-id": "req_1",
}


def request(number):
    """About 6 kB, and different for each number."""
    text = f"Question {number}. " + "Some context. " * 430
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": text}]}


def agents_turn(number):
    """As large, but with instructions, three tools, and four calls of them with their results."""
    messages = [
        {"role": "system", "content": "Some instructions. " * 50},
        {"role": "user", "content": f"Question {number}."},
    ]
    for id in "abcd":
        call = {"id": id, "type": "function", "function": {"name": "read", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": "Some context. " * 70})
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name in ("read", "list", "search")
    ]
    return {"model": "gpt-4o", "messages": messages, "tools": tools}


def streamed(number):
    return request(number) | {"stream": True}


def _as_events():
    """The reply in 50 pieces, and then its usage."""
    head = {key: REPLY[key] for key in ("id", "created", "model", "service_tier")}
    head["object"] = "chat.completion.chunk"
    choices = [{"delta": {"content": "Found. "}}] * 50 + [{"delta": {}, "finish_reason": "stop"}]
    events = [head | {"choices": [{"index": 0, **choice}]} for choice in choices]
    events.append(head | {"choices": [], "usage": REPLY["usage"]})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"])


@contextlib.contextmanager
def instant_provider():
    """Gives its base URL."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # so that the head and the body leave together
    whole = "application/json", json.dumps(REPLY).encode()
    stream = "text/event-stream", _as_events().encode()

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"]))
        kind, body = self.stream if b'"stream"' in asked else self.whole
        self.send_response(200)
        for name, value in {**HEADERS, "Content-Type": kind, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
