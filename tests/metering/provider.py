"""A provider that keeps its own bill, in each API that the meter understands.

It counts a token for four bytes of a request. A reply has `output` tokens, or its request's cap if
that is lower, and each token is four characters. A reply that is not streamed is billed as its
request arrives. A stream is billed piece by piece, until its caller hangs up.
"""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import trio

PRICES = {
    "gpt-4o": (2.5, 10),
    "text-embedding-3-small": (0.02, 0),
    "claude-sonnet-4-5": (3, 15),
    "gemini-2.0-flash": (0.1, 0.4),
}
"""Dollars for a million tokens, in and out, as their makers list them."""
PIECES = 4


class Provider:
    """`output` may be a function of the request's body. `failure(body)` may give a `Response`."""

    def __init__(self, *, output=100, delay=0.0, failure=lambda body: None, prices=PRICES):
        self.output, self.delay, self.failure, self.prices = output, delay, failure, prices
        self.usd = self.tokens = self.in_flight = self.peak = 0
        self.bodies, self.headers = [], []
        self.reports_cost = False
        self._lock = threading.Lock()

    @property
    def transport(self):
        """For trio's clock, which may be virtual."""

        async def handle(request):
            status, headers, pieces = self._answer(
                request.url.path, request.headers, request.content
            )
            return httpx2.Response(status, headers=headers, stream=_Pieces(pieces, self.delay))

        return httpx2.MockTransport(handle)

    @contextlib.contextmanager
    def serve(self):
        """Gives the address, without `/v1`."""
        provider = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                content = self.rfile.read(int(self.headers["Content-Length"]))
                status, headers, pieces = provider._answer(
                    self.path.partition("?")[0], self.headers, content
                )
                self.send_response(status)
                for name, value in {**headers, "Transfer-Encoding": "chunked"}.items():
                    self.send_header(name, value)
                self.end_headers()
                with contextlib.closing(pieces):
                    for pause, piece in pieces:
                        time.sleep(pause * provider.delay)
                        if piece:
                            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                self.wfile.write(b"0\r\n\r\n")

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *args):  # a caller has hung up
                pass

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    def _answer(self, path, headers, content):
        body = json.loads(content)
        self.bodies.append(body)
        self.headers.append(headers)
        failure = self.failure(body)
        if failure is not None:
            return failure.status_code, failure.headers, (each for each in [(0, failure.content)])
        streams = body.get("stream") or "streamGenerate" in path
        kind = "text/event-stream" if streams else "application/json"
        pieces = self._pieces(path, body, len(content) // 4, streams)
        next(pieces)
        return 200, {"content-type": kind}, pieces

    def _pieces(self, path, body, read, streams):
        """Each with the share of `delay` that comes before it."""
        model = body.get("model") or path.rpartition("/")[2].partition(":")[0]
        fields = body | body.get("generationConfig", {})
        wanted = self.output(body) if callable(self.output) else self.output
        caps = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
        written = min(wanted, *(fields.get(cap) or wanted for cap in caps))
        written *= not path.endswith("/embeddings")
        sizes = [written // PIECES] * (PIECES - 1)
        sizes.append(written - sum(sizes))
        api = next(api for end, api in APIS.items() if path.endswith(end))
        whole, before, delta, after = api(body, model, read, written, written < wanted)
        if self.reports_cost:
            whole["usage"]["cost"] = self._cost(model, read, written)

        self._bill(model, read, 0 if streams else written, flights=1)
        try:
            yield
            if not streams:
                yield 1, json.dumps(whole).encode()
                return
            yield 0, _events(before)
            for size in sizes:
                yield 1 / PIECES, b""
                self._bill(model, 0, size)
                yield 0, _events([delta("word" * size)])
            yield 0, _events(after)
        finally:
            self._bill(model, 0, 0, flights=-1)

    def _cost(self, model, read, written):
        to_read, to_write = self.prices.get(model, (0, 0))
        return (read * to_read + written * to_write) / 1e6

    def _bill(self, model, read, written, flights=0):
        with self._lock:
            self.usd += self._cost(model, read, written)
            self.tokens += read + written
            self.in_flight += flights
            self.peak = max(self.peak, self.in_flight)


class _Pieces(httpx2.AsyncByteStream):
    def __init__(self, pieces, delay):
        self._pieces, self._delay = pieces, delay

    def __aiter__(self):
        return self

    async def __anext__(self):
        pause, piece = next(self._pieces, (0, None))
        if piece is None:
            raise StopAsyncIteration
        if pause:
            await trio.sleep(pause * self._delay)
        return piece

    async def aclose(self):
        self._pieces.close()


def _events(events):
    def frame(event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n"

    return "".join(map(frame, events)).encode()


# Each API gives its whole reply, and for a stream its first events, a delta and its last events.


def chat(body, model, read, written, is_cut):
    head = {"id": "c", "created": 1, "model": model}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    end = {"index": 0, "finish_reason": "length" if is_cut else "stop"}
    message = {"role": "assistant", "content": "word" * written}
    whole = head | {"object": "chat.completion", "choices": [end | {"message": message}]}
    head |= {"object": "chat.completion.chunk"}
    after = [head | {"choices": [end | {"delta": {}}]}]
    if body.get("stream_options", {}).get("include_usage"):
        after.append(head | {"choices": [], "usage": usage})

    def delta(text):
        return head | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]}

    return whole | {"usage": usage}, [], delta, [*after, "[DONE]"]


def responses(body, model, read, written, is_cut):
    part = {"type": "output_text", "text": "word" * written, "annotations": []}
    item = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    usage = {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": read + written,
    }
    head = {"id": "r", "object": "response", "created_at": 1, "model": model}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    status = "incomplete" if is_cut else "completed"
    whole = head | {"status": status, "output": [item | {"content": [part]}], "usage": usage}
    begun = head | {"status": "in_progress", "output": []}

    def delta(text):
        place = {"item_id": "m", "output_index": 0, "content_index": 0, "logprobs": []}
        return {"type": "response.output_text.delta", "delta": text, "sequence_number": 1, **place}

    return (
        whole,
        [{"type": "response.created", "response": begun, "sequence_number": 0}],
        delta,
        [{"type": f"response.{status}", "response": whole, "sequence_number": 2}],
    )


def embeddings(body, model, read, written, is_cut):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    usage = {"prompt_tokens": read, "total_tokens": read}
    return {"object": "list", "model": model, "data": data, "usage": usage}, [], None, []


def messages(body, model, read, written, is_cut):
    head = {"id": "m", "type": "message", "role": "assistant", "model": model}
    usage = {"input_tokens": read, "output_tokens": written}
    reason = {"stop_reason": "max_tokens" if is_cut else "end_turn"}
    whole = (
        head | reason | {"content": [{"type": "text", "text": "word" * written}], "usage": usage}
    )
    begun = head | {"content": [], "usage": usage | {"output_tokens": 1}}
    before = [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ]
    after = [
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": reason, "usage": {"output_tokens": written}},
        {"type": "message_stop"},
    ]

    def delta(text):
        piece = {"type": "text_delta", "text": text}
        return {"type": "content_block_delta", "index": 0, "delta": piece}

    return whole, before, delta, after


def generate_content(body, model, read, written, is_cut):
    def delta(text, **more):
        content = {"role": "model", "parts": [{"text": text}]}
        return {"candidates": [{"content": content, **more}], "modelVersion": model}

    usage = {"usageMetadata": {"promptTokenCount": read, "candidatesTokenCount": written}}
    reason = "MAX_TOKENS" if is_cut else "STOP"
    whole = delta("word" * written, finishReason=reason) | usage
    return whole, [], delta, [delta("", finishReason=reason) | usage]


APIS = {
    "/chat/completions": chat,
    "/responses": responses,
    "/embeddings": embeddings,
    "/messages": messages,
    "enerateContent": generate_content,
}
