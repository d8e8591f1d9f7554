"""A loopback server that plays one scripted model in the three APIs that the programs speak.

Claude Code uses Anthropic's Messages, Codex uses OpenAI's Responses, and opencode uses chat
completions. Every reply costs the same, so that a test can work out what must be charged.
"""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs
import httpx2

from nursery_guard.config import Price

FRESH, CACHED, WRITTEN = 700, 300, 50
"""Tokens in each reply: read, read from the cache, and written."""
TOKENS = FRESH + CACHED + WRITTEN
PRICES = {"scripted": Price(input=1, output=4, cached_input=0.5)}
USD = {"claude": 0.00386, "codex": 0.00105, "opencode": 0.00105}
"""For each reply. Claude Code's model is at its list price."""

_numbers = itertools.count(1)


@attrs.frozen
class Request:
    path: str
    body: dict
    headers: httpx2.Headers

    @property
    def turns(self):
        turns = self.body.get("messages") or self.body["input"]
        return [turn for turn in turns if turn.get("role") != "system"]

    @property
    def text(self):
        return json.dumps(self.turns)

    @property
    def has_tools(self):
        return bool(self.body.get("tools")) or self.turns[0].get("type") == "additional_tools"

    @property
    def last(self):
        return json.dumps(self.turns[-1])


@attrs.frozen
class Shell:
    """A call of the program's own shell tool."""

    command: str


@attrs.frozen
class Guard:
    """A call of one of the tools of `nursery-guard mcp`."""

    tool: str
    arguments: dict = attrs.Factory(dict)


@attrs.frozen
class Call:
    """A call of any tool, by the name that the program gives it."""

    name: str
    arguments: dict
    namespace: str | None = None


@attrs.frozen
class Cut:
    """A reply that ends after `text`, because of its "length", a "filter" or a broken "stream"."""

    text: str
    by: str


@attrs.frozen
class Refusal:
    """An answer with status 400, in place of a reply."""

    message: str


@contextlib.contextmanager
def serve(script, billed=None):
    """Yield the address. `script(request)` gives a `Refusal`, a `Cut`, or texts and calls.

    Each request that gets a reply is added to the list `billed`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(404, "application/json", "{}")  # Codex would retry the default, a 501

        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            headers = httpx2.Headers(self.headers.items())
            body = httpx2.Response(200, headers=headers, content=content).json()  # it decompresses
            with contextlib.suppress(ConnectionError):  # the program may have been stopped
                self.answer(Request(self.path, body, headers))

        def answer(self, request):
            if "count_tokens" in request.path:
                return self.send(200, "application/json", '{"input_tokens": 1}')
            # A request with no tools is for the conversation's title.
            reply = script(request) if request.has_tools else ["A title"]
            if isinstance(reply, Refusal):
                error = {"type": "invalid_request_error", "message": reply.message}
                return self.send(400, "application/json", json.dumps({"error": error}))
            if billed is not None:
                billed.append(request)
            api = request.path.partition("?")[0].rpartition("/")[2]
            if not isinstance(reply, Cut):
                events = _APIS[api](request, reply)
            elif reply.by == "stream":
                events = _up_to(reply.text, _APIS[api](request, [reply.text]))
            else:
                events = _APIS[api](request, [reply.text], reply.by)
            return self.send(200, "text/event-stream", "".join(events))

        def send(self, status, kind, text):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _up_to(text, events):
    for event in events:
        yield event
        if text in event:
            return


def _has_calls(reply):
    return any(not isinstance(part, str) for part in reply)


def _anthropic_messages(request, reply, cut_by=None):
    usage = {"input_tokens": FRESH, "cache_read_input_tokens": CACHED, "output_tokens": 1}
    message = {"id": f"msg_{next(_numbers)}", "type": "message", "role": "assistant"}
    message |= {"model": request.body["model"], "content": [], "usage": usage}
    yield _event("message_start", message=message)
    for index, part in enumerate(reply):
        if isinstance(part, str):
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": part}
        else:
            if isinstance(part, Shell):
                name, arguments = "Bash", {"command": part.command}
            elif isinstance(part, Call):
                name, arguments = part.name, part.arguments
            else:
                name, arguments = f"mcp__nursery-guard__{part.tool}", part.arguments
            block = {"type": "tool_use", "id": f"toolu_{next(_numbers)}", "name": name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        yield _event("content_block_start", index=index, content_block=block)
        yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    end = {"stop_reason": "tool_use" if _has_calls(reply) else "end_turn"}
    if cut_by:
        end["stop_reason"] = {"length": "max_tokens", "filter": "refusal"}[cut_by]
    yield _event("message_delta", delta=end, usage={"output_tokens": WRITTEN})
    yield _event("message_stop")


def _openai_responses(request, reply, cut_by=None):
    id = f"resp_{next(_numbers)}"
    yield _event("response.created", response={"id": id})
    for part in reply:
        if isinstance(part, str):
            item = {"type": "message", "id": f"msg_{next(_numbers)}", "role": "assistant"}
            item["content"] = [{"type": "output_text", "text": part}]
        else:
            item = {"type": "function_call", "call_id": f"call_{next(_numbers)}"}
            if isinstance(part, Shell):
                arguments = {"cmd": part.command, "yield_time_ms": 30_000}
                item |= {"name": "exec_command", "arguments": json.dumps(arguments)}
            elif isinstance(part, Call):
                item |= {"name": part.name, "arguments": json.dumps(part.arguments)}
                item["namespace"] = part.namespace
            else:
                item |= {"name": part.tool, "arguments": json.dumps(part.arguments)}
                item["namespace"] = "mcp__nursery_guard"
        yield _event("response.output_item.done", item=item)
    usage = {"input_tokens": FRESH + CACHED, "output_tokens": WRITTEN, "total_tokens": TOKENS}
    usage["input_tokens_details"] = {"cached_tokens": CACHED}
    response = {"id": id, "usage": usage}
    if cut_by:
        reason = {"length": "max_output_tokens", "filter": "content_filter"}[cut_by]
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    yield _event("response.incomplete" if cut_by else "response.completed", response=response)


def _chat_completions(request, reply, cut_by=None):
    def chunk(delta, finish=None, **more):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return f"data: {json.dumps({'id': 'chat', 'choices': [choice], **more})}\n\n"

    for index, part in enumerate(reply):
        if isinstance(part, str):
            yield chunk({"content": part})
            continue
        if isinstance(part, Shell):
            name, arguments = "bash", {"command": part.command, "description": "A command"}
        elif isinstance(part, Call):
            name, arguments = part.name, part.arguments
        else:
            name, arguments = f"nursery-guard_{part.tool}", part.arguments
        call = {"index": index, "id": f"call_{next(_numbers)}", "type": "function"}
        call["function"] = {"name": name, "arguments": json.dumps(arguments)}
        yield chunk({"tool_calls": [call]})
    usage = {"prompt_tokens": FRESH + CACHED, "completion_tokens": WRITTEN, "total_tokens": TOKENS}
    usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
    finish = "tool_calls" if _has_calls(reply) else "stop"
    if cut_by:
        finish = {"length": "length", "filter": "content_filter"}[cut_by]
    yield chunk({}, finish, usage=usage)
    yield "data: [DONE]\n\n"


_APIS = {
    "messages": _anthropic_messages,
    "responses": _openai_responses,
    "completions": _chat_completions,
}
