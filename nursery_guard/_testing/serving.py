"""A scripted model behind HTTP. It has threads of its own, so a test may block on a subprocess."""

import json
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from math import inf
from socketserver import ThreadingTCPServer
from typing import Any

from nursery_guard._testing.steps import Cut, Hang, HttpError, Reply, chunks

Answer = Callable[[dict[str, Any], dict[str, str]], tuple[Reply | HttpError, int]]

_TICK = 0.01
"""How often a thread that waits looks whether the server is closing."""


@contextmanager
def serving(answer: Answer) -> Iterator[str]:
    with _Server(answer) as server:
        threading.Thread(target=server.serve_forever, args=[_TICK], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/v1"
        finally:
            server.closing = True
            server.shutdown()
            if server.faults:
                raise server.faults[0]


class _Server(ThreadingTCPServer):
    request_queue_size = 256  # a wide tree connects all at once

    def __init__(self, answer: Answer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.closing = False
        self.faults: list[Exception] = []
        """What the script raised, such as a failed assertion, for the test's own thread."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # a client that is cancelled hangs up
            self._wait(inf)
            if not self.server.closing:
                self.handle_one_request()

    def do_POST(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            understood = self.path == "/v1/chat/completions" and body["stream"]
        except (ValueError, TypeError, KeyError):
            understood = False
        if not understood:
            self._refuse(HttpError(400, "only /v1/chat/completions with stream=true is served"))
            return
        try:
            step, number = self.server.answer(body, {k.lower(): v for k, v in self.headers.items()})
        except Exception as error:
            self.server.faults.append(error)
            step = HttpError(400, f"the script raised {error!r}")
        if isinstance(step, HttpError):
            self._refuse(step)
        else:
            self._stream(step, number)

    def _refuse(self, error: HttpError) -> None:
        body = json.dumps({"error": {"message": error.message}}).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        self._begin(error.status, headers | {"Retry-After": error.retry_after})
        self.wfile.write(body)

    def _stream(self, reply: Reply, number: int) -> None:
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for delay, chunk in chunks(reply, number):
            if delay is not None and self._wait(delay):
                return
            self._send(f"data: {json.dumps(chunk)}\n\n")
        if isinstance(reply, Hang):
            self._wait(inf)
        elif not isinstance(reply, Cut):
            self._send("data: [DONE]\n\n")
            self._send("")

    def _begin(self, status: int, headers: dict[str, Any]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def _send(self, text: str) -> None:
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode("ascii"))

    def _wait(self, seconds: float) -> bool:
        """Whether the wait was cut short: the client sent or hung up, or the server is closing."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if self.server.closing or select.select([self.connection], [], [], min(left, _TICK))[0]:
                return True
        return False

    def log_message(self, format: str, *args: object) -> None:
        """Keep standard error for the test's own output."""
