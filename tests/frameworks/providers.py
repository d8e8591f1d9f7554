"""One scripted model on loopback, behind Anthropic's, Gemini's and both of OpenAI's APIs.

A model with a tool to delegate by calls it twice at once, and then answers with the two results.
A model without one answers "leaf". Every reply costs 100 tokens of input and 10 of output.
"""

import itertools
import json
import select
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs

from tests.places.bridge.helpers import LONG

END_OF_WORDS = object()
"""Where a stream can be made to hang."""

_ids = map("id_{}".format, itertools.count())


@attrs.frozen
class Asked:
    """A request, in no API's terms."""

    body: dict
    tools: list[str]
    results: list[str]

    @property
    def level(self):
        """Each job is one "deeper" longer than its parent's."""
        messages = self.body.get("messages") or self.body.get("contents") or self.body["input"]
        prompt = next(message for message in messages if message.get("role") == "user")
        return json.dumps(prompt).count("deeper")

    def reply(self):
        """The text, and the calls as names with arguments."""
        job = "deeper " * (self.level + 1)
        if self.results and "final_answer" in self.tools:
            return "", [("final_answer", {"answer": " ".join(self.results)})]
        if self.results:
            return " ".join(self.results), []
        if "delegate" in self.tools and "task" not in self.tools:
            return "", [("delegate", {"job": job})] * 2
        if "task" in self.tools:
            arguments = {"description": "A job", "prompt": job, "subagent_type": "helper"}
            return "", [("task", arguments)] * 2
        return "leaf", []


class Anthropic:
    @staticmethod
    def read(body):
        blocks = [
            b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]
        ]
        results = [json.dumps(b["content"]) for b in blocks if b["type"] == "tool_result"]
        return Asked(body, [tool["name"] for tool in body.get("tools", [])], results)

    @staticmethod
    def stream(model, text, calls):
        usage = {"input_tokens": 100, "output_tokens": 0}
        message = {"id": next(_ids), "type": "message", "role": "assistant", "model": model}
        yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
        blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})] * bool(text)
        for name, arguments in calls:
            block = {"type": "tool_use", "id": next(_ids), "name": name, "input": {}}
            blocks.append(
                (block, {"type": "input_json_delta", "partial_json": json.dumps(arguments)})
            )
        for index, (block, delta) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield END_OF_WORDS
        reason = {"stop_reason": "tool_use" if calls else "end_turn"}
        yield {"type": "message_delta", "delta": reason, "usage": {"output_tokens": 10}}
        yield {"type": "message_stop"}


class Gemini:
    @staticmethod
    def read(body):
        parts = [part for content in body["contents"] for part in content["parts"]]
        results = [
            json.dumps(p["functionResponse"]["response"]) for p in parts if "functionResponse" in p
        ]
        tools = [
            each["name"] for tool in body.get("tools", []) for each in tool["functionDeclarations"]
        ]
        return Asked(body, tools, results)

    @staticmethod
    def stream(model, text, calls):
        parts = [{"text": text}] * bool(text)
        parts += [{"functionCall": {"name": name, "args": arguments}} for name, arguments in calls]
        yield {
            "modelVersion": model,
            "candidates": [{"content": {"role": "model", "parts": parts}}],
        }
        yield END_OF_WORDS
        last = {"content": {"role": "model", "parts": [{"text": ""}]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
        yield {"modelVersion": model, "candidates": [last], "usageMetadata": usage}


class Responses:
    @staticmethod
    def read(body):
        results = [
            str(i["output"]) for i in body["input"] if i.get("type") == "function_call_output"
        ]
        return Asked(body, [tool["name"] for tool in body.get("tools", [])], results)

    @staticmethod
    def whole(model, text, calls):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items = [{"type": "message", "role": "assistant", "content": content}] * bool(text)
        for name, arguments in calls:
            call = {"call_id": next(_ids), "name": name, "arguments": json.dumps(arguments)}
            items.append({"type": "function_call", **call})
        return {
            "id": next(_ids),
            "object": "response",
            "created_at": 1,
            "model": model,
            "status": "completed",
            "output": [{**item, "id": next(_ids), "status": "completed"} for item in items],
            "usage": {
                "input_tokens": 100,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": 10,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": 110,
            },
        }

    @classmethod
    def stream(cls, model, text, calls):
        whole = cls.whole(model, text, calls)
        begun = {**whole, "status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": begun}
        for index, item in enumerate(whole["output"]):
            place = {"output_index": index, "item_id": item["id"], "content_index": 0}
            if item["type"] == "message":
                yield {
                    "type": "response.output_item.added",
                    "item": {**item, "content": []},
                    **place,
                }
                yield {"type": "response.output_text.delta", "delta": text, **place}
            else:
                yield {"type": "response.output_item.added", "item": item, **place}
            yield {"type": "response.output_item.done", "item": item, **place}
        yield END_OF_WORDS
        yield {"type": "response.completed", "response": whole}


class Chat:
    @staticmethod
    def read(body):
        texts = [(m["role"], _chat_text(m.get("content"))) for m in body["messages"]]
        # smolagents sends results as a user's words.
        results = [
            text
            for role, text in texts
            if role == "tool" or (role == "user" and text.startswith("Observation"))
        ]
        return Asked(body, [tool["function"]["name"] for tool in body.get("tools", [])], results)

    @staticmethod
    def whole(model, text, calls):
        message = {"role": "assistant", "content": text or None}
        if calls:
            message["tool_calls"] = [
                {
                    "id": next(_ids),
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for name, arguments in calls
            ]
        reason = "tool_calls" if calls else "stop"
        return {
            "id": next(_ids),
            "object": "chat.completion",
            "created": 1,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
        }


def _chat_text(content):
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return content or ""


APIS = {
    "/messages": Anthropic,
    ":streamGenerateContent": Gemini,
    "/responses": Responses,
    "/chat/completions": Chat,
}


class Provider(ThreadingHTTPServer):
    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.refusals = []
        """Each is the status of a request to come."""
        self.hang_at_level = None
        """Such a reply does not end before its client goes away, or `go_on` is set."""
        self.go_on = threading.Event()
        self.hanging, self.hung_up = threading.Semaphore(0), threading.Semaphore(0)


def wait_for(semaphore, count):
    assert all(semaphore.acquire(timeout=LONG) for _ in range(count))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        [api] = [api for path, api in APIS.items() if path in self.path]
        asked = api.read(body)
        self.server.asked.append(asked)
        model = body.get("model") or self.path.split("/")[-1].split(":")[0]
        hangs = asked.level == self.server.hang_at_level
        if self.server.refusals:
            status = self.server.refusals.pop(0)
            self._begin(status, "application/json", ("Retry-After", "1"))
            error = {"code": status, "message": "Not now.", "type": "rate_limit_error"}
            self.wfile.write(json.dumps({"error": error}).encode())
        elif api is Gemini or body.get("stream"):
            self._stream(api.stream(model, *asked.reply()), hangs)
        elif not hangs or self._hang():
            self._begin(200, "application/json")
            self.wfile.write(json.dumps(api.whole(model, *asked.reply())).encode())

    def _begin(self, status, kind, *headers):
        self.send_response(status)
        for header in (("Content-Type", kind), *headers):
            self.send_header(*header)
        self.end_headers()

    def _stream(self, events, hangs):
        self._begin(200, "text/event-stream")
        for event in events:
            if event is not END_OF_WORDS:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            elif hangs and not self._hang():
                return

    def _hang(self):
        """Returns whether the client is still there."""
        self.server.hanging.release()
        while not self.server.go_on.is_set():
            closed, _, _ = select.select([self.connection], [], [], 0.02)
            if closed:
                self.server.hung_up.release()
                return False
        return True

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, args=[0.01]).start()
        try:
            yield provider
        finally:
            provider.go_on.set()
            provider.shutdown()
