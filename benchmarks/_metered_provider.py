"""A chat completions server on loopback, which answers 429 past any of three limits."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BURST = 2
"""The seconds' worth that its buckets hold. The room beyond a quota's 1 is for network delay."""


class Meter:
    """Counts a request's `max_tokens` as it arrives, and refunds nothing."""

    def __init__(self, rate, latency):
        self.rate, self.latency = rate, latency
        self.per_second = [rate.requests_per_minute / 60, rate.tokens_per_minute / 60]
        self.levels = [each * BURST for each in self.per_second]
        self.filled_at = time.monotonic()
        self.accepted, self.refused = [], 0
        self.lock = threading.Lock()

    def wait_for(self, tokens):
        """Accept a request and return 0, or return the seconds to put in Retry-After."""
        with self.lock:
            now = time.monotonic()
            for index, speed in enumerate(self.per_second):
                level = self.levels[index] + (now - self.filled_at) * speed
                self.levels[index] = min(level, speed * BURST)
            self.filled_at = now

            buckets = list(zip((1, tokens), self.levels, self.per_second, strict=True))
            waits = [(cost - level) / speed for cost, level, speed in buckets]
            ends = [at + self.latency - now for at, _ in self.accepted if at + self.latency > now]
            if len(ends) >= self.rate.concurrent:
                waits.append(min(ends))
            if max(waits) > 0:
                self.refused += 1
                return max(waits)
            self.levels = [level - cost for cost, level, _ in buckets]
            self.accepted.append((now, tokens))
            return 0

    def share_used(self, limit, start, end):
        """Of "requests", "tokens" or "concurrency", between two readings of `time.monotonic`."""
        if limit == "concurrency":
            spans = (min(at + self.latency, end) - max(at, start) for at, _ in self.accepted)
            return sum(max(span, 0) for span in spans) / (end - start) / self.rate.concurrent
        sizes = [tokens for at, tokens in self.accepted if start <= at < end]
        if limit == "requests":
            return len(sizes) / (end - start) / self.per_second[0]
        return sum(sizes) / (end - start) / self.per_second[1]


class Provider(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.meter = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client hangs up in the middle of a request when its time is over."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        meter = self.server.meter
        wait = meter.wait_for(body["max_tokens"])
        limits = zip(("requests", "tokens"), meter.per_second, meter.levels.copy(), strict=True)
        if wait:
            self.send_response(429)
            self.send_header("Retry-After", str(math.ceil(wait)))
            answer = {"error": {"message": "Rate limit reached"}}
        else:
            time.sleep(meter.latency)
            self.send_response(200)
            message = {"role": "assistant", "content": "ok"}
            answer = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        for unit, per_second, level in limits:
            self.send_header(f"x-ratelimit-limit-{unit}", str(round(per_second * 60)))
            self.send_header(f"x-ratelimit-remaining-{unit}", str(int(level)))
        data = json.dumps(answer).encode()
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass
