"""Bytes that the scripted model's server would never send, and the connections under them."""

import gzip
import itertools
import json
import re
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import trio

from nursery_guard import Usage, events
from nursery_guard._metering import provider_failures
from nursery_guard._models.loop import http
from nursery_guard.loop import ModelLoop, ProviderError
from nursery_guard.meter import async_client
from nursery_guard.tools import Toolset
from tests.helpers import of_kind
from tests.models.loop import answer, chunk, tree

OK = json.dumps(chunk("stop", content="é ok"), ensure_ascii=False).encode()
EVENTS = b"data: %b\n\ndata: [DONE]\n\n" % OK
TWO_LINES = EVENTS.replace(b'"delta"', b'\ndata: "delta"')


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(provider_failures, "FIRST_DELAY", 0)


def response(*pieces, status=200, endless=None, **headers):
    """The parts of a chunked response. After its pieces, it may repeat `endless` for ever."""
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    yield f"HTTP/1.1 {status} X\r\nTransfer-Encoding: chunked\r\n{''.join(lines)}\r\n".encode()
    for piece in itertools.chain(pieces, itertools.repeat(endless) if endless else [b""]):
        yield b"%x\r\n%b\r\n" % (len(piece), piece)


@asynccontextmanager
async def server(*responses):
    """Sends the responses in turn, and then good ones. It keeps connections open."""
    left = list(responses)
    seen = SimpleNamespace(heads=[], connections=0, hung_up=trio.Event())

    async def handle(stream):
        seen.connections += 1
        seen.stream = stream
        data = b""
        with suppress(trio.BrokenResourceError):
            async for more in stream:
                data += more
                head, blank, body = data.partition(b"\r\n\r\n")
                if blank and len(body) == int(re.search(rb"Length: (\d+)", head)[1]):
                    seen.heads.append(head.decode())
                    data = b""
                    for part in left.pop(0) if left else response(EVENTS):
                        await stream.send_all(part)
        seen.hung_up.set()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    seen.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/v1"
    async with trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, handle, listeners)
        yield seen
        nursery.cancel_scope.cancel()


async def test_the_loops_and_clients_of_a_tree_share_a_connection_which_closes_with_it():
    async with server(response(b"busy", status=500)) as seen:
        async with tree(url=seen.url) as (root, loop):
            await loop.run(root, "One")
            await ModelLoop(Toolset(root), "other", seen.url).run(root, "Two")
            await async_client().post(f"{seen.url}/chat/completions", json={"model": "other"})
            assert (len(seen.heads), seen.connections, seen.hung_up.is_set()) == (4, 1, False)
            assert not root.observed
        with trio.fail_after(30):
            await seen.hung_up.wait()


async def test_the_endless_body_of_a_redirect_is_not_read():
    async with server(response(status=307, location="/v1/other", endless=b"x" * 2**16)) as seen:
        assert await answer(url=seen.url) == "é ok"
    assert seen.heads[1].startswith("POST /v1/other ")


async def test_a_cost_in_a_header_is_charged():
    reply = response(EVENTS, x_litellm_response_cost=0.25)
    async with server(reply) as seen, tree(url=seen.url) as (root, loop):
        assert (await loop.complete(root, "Lead")).usage.usd == 0.25


async def test_a_request_that_reached_no_server_is_free():
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        with pytest.raises(ProviderError, match="no answer from") as caught:
            await answer(url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
    assert caught.value.usage == Usage()


async def test_a_connection_that_the_server_closed_while_it_was_idle_costs_no_attempt():
    events_seen = []
    async with server() as seen, tree(url=seen.url, observers=[events_seen.append]) as (root, loop):
        await loop.run(root, "One")
        await seen.stream.send_eof()
        await loop.run(root, "Two")
    assert [each.attempt for each in of_kind(events_seen, events.Requested)] == [1, 1]
    assert seen.connections == 2


WHOLE = {"choices": [{"message": {"content": "é ok"}, "finish_reason": "stop"}]}
NO_REASON = {"object": "chat.completion", "choices": [{"message": {"content": "é ok"}}]}


@pytest.mark.parametrize(
    "reply",
    [
        response(*(bytes([byte]) for byte in EVENTS)),
        response(b"\xef\xbb\xbf" + EVENTS.replace(b"\n", b"\r\n")),
        response(EVENTS.replace(b"\n", b"\r")),
        response(*(bytes([byte]) for byte in TWO_LINES.replace(b"\n", b"\r\n"))),
        response(b": waiting\n\nevent: chunk\nid: 1\ndata:" + OK),
        response(TWO_LINES),
        response(gzip.compress(EVENTS), content_encoding="gzip"),
        response(EVENTS, content_type="application/json"),
        response(b"\n\n", json.dumps(WHOLE, indent=2).encode()),
        response(json.dumps(NO_REASON).encode()),
        response(EVENTS, endless=b": still here\n\n"),
        response(b"data: %b\n\n" % OK, endless=b": still here\n\n"),
    ],
    ids=[
        "bytewise",
        "CRLF",
        "CR",
        "split CRLF",
        "loose",
        "two lines",
        "gzip",
        "mislabelled",
        "no stream",
        "no stream or finish reason",
        "no end",
        "no end or [DONE]",
    ],
)
async def test_a_reply_is_read_however_it_is_framed(reply, monkeypatch):
    monkeypatch.setattr(http, "_GRACE", 0.01)
    monkeypatch.setattr(http, "LAST_EVENTS", 0.01)
    async with server(reply) as seen:
        with trio.fail_after(30):
            assert await answer(url=seen.url) == "é ok"
    assert len(seen.heads) == 1


BLOCK = b"x" * 2**16


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (response(b'data: {"choices": "', endless=BLOCK), "one piece of its answer ran past"),
        (response(endless=b"data: %b\n" % BLOCK), "one piece of its answer ran past"),
        (response(b'{"choices": "', endless=BLOCK), "one piece of its answer ran past"),
        (response(endless=b": %b\n\n" % BLOCK), "its answer ran past 5,000,000"),
        (
            response(gzip.compress(b": %b\n\n" % BLOCK * 80), content_encoding="gzip"),
            "its answer ran past 5,000,000",
        ),
        (response(status=400, endless=BLOCK), "HTTP 400: xxx"),
        (response(b'{"error": {"code": 400, "message": "inside"}}'), "HTTP 400: inside"),
        (response(b'error: {"code": 400, "message": "inside"}\n\n'), "HTTP 400: inside"),
        (response(status=500, x_should_retry="false"), "HTTP 500"),
        (response(b'{"error": {"code": "insufficient_quota"}}', status=429), "insufficient_quota"),
    ],
)
async def test_what_can_never_pass_ends_after_one_request(reply, words, monkeypatch):
    monkeypatch.setattr(http, "MOST_BYTES", 5_000_000)
    async with server(reply) as seen:
        with pytest.raises(ProviderError, match=words):
            await answer(url=seen.url)
    assert len(seen.heads) == 1


async def test_an_error_whose_body_stalls_is_taken_by_its_status(monkeypatch):
    monkeypatch.setattr(http, "LAST_EVENTS", 0.01)
    async with server(itertools.islice(response(b"no such", status=404), 2)) as seen:
        with trio.fail_after(30), pytest.raises(ProviderError, match="HTTP 404"):
            await answer(url=seen.url)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [(400, {"x_should_retry": "true"}, 0), (503, {"retry_after_ms": 50, "retry_after": 999}, 0.05)],
)
async def test_the_official_clients_hints_are_obeyed(status, headers, seconds):
    events_seen = []
    async with server(response(status=status, **headers)) as seen:
        await answer(url=seen.url, observers=[events_seen.append])
    first, second = of_kind(events_seen, events.Requested)
    assert (first.status, second.status) == (status, 200)
    assert second.time - first.time >= seconds


async def test_an_address_keeps_its_query_and_openais_variables_apply(monkeypatch):
    monkeypatch.setenv("OPENAI_PROJECT_ID", "p1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: k1")
    async with server() as seen:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{seen.url}?api-version=1")
        await answer()
    lines = seen.heads[0].splitlines()
    assert lines[0] == "POST /v1/chat/completions?api-version=1 HTTP/1.1"
    assert {"OpenAI-Project: p1", "api-key: k1"} <= set(lines)
