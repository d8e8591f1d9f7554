"""A reply that is endless, huge, malformed, compressed or slow has a quick, clear end."""

import gzip
import itertools
import json
import tracemalloc
import zlib

import httpx2
import pytest
import trio

from nursery_guard import Budget, Usage, open_session
from nursery_guard._metering import receiver, wire
from nursery_guard._metering.frames import FrameSplitter, data_of
from nursery_guard.meter import async_client
from tests.helpers import scheduled
from tests.metering.helpers import URL, post
from tests.metering.provider import Provider

once = scheduled(count=1)
STREAM = {"content-type": "text/event-stream"}
LIMIT = 2**21


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(wire, "MOST_BYTES", LIMIT)
    monkeypatch.setattr(receiver, "MOST_BYTES", LIMIT)
    monkeypatch.setattr(receiver, "MOST_CHARACTERS", LIMIT // 8)


def sending(pieces, headers=STREAM, status=200, pause=0):
    class Body(httpx2.AsyncByteStream):
        def __aiter__(self):
            return self

        async def __anext__(self):
            await trio.sleep(pause)
            piece = next(pieces, None)
            if piece is None:
                raise StopAsyncIteration
            return piece

    reply = httpx2.Response(status, headers=headers, stream=Body())
    return async_client(transport=httpx2.MockTransport(lambda request: reply))


def event(text, reason=None):
    choice = {"delta": {"content": text}, "finish_reason": reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


def bomb():
    packer = zlib.compressobj(wbits=31)
    while True:
        yield packer.compress(b" " * 2**24) + packer.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    ("pieces", "headers", "why"),
    [
        (lambda: itertools.repeat(event("word" * 1000)), STREAM, "characters"),
        (lambda: itertools.repeat(b"data: " + b"x" * 50_000), STREAM, "bytes"),
        (lambda: itertools.repeat(b": ping" * 5000 + b"\n\n"), STREAM, "bytes"),
        (lambda: itertools.repeat(b"[" * 50_000), {}, "bytes"),
        (bomb, {"content-encoding": "gzip"}, "bytes"),
    ],
)
@once
async def test_an_endless_reply_is_ended_and_charged(pieces, headers, why):
    budget = Budget(usd=10)
    async with open_session(budget=budget):
        await post(async_client(transport=Provider().transport))  # this loads the prices
        before = budget.spent.usd
        tracemalloc.start()
        try:
            reply = await post(sending(pieces(), headers), stream=headers is STREAM)
            said = reply.json()["error"]["message"]
            assert (reply.status_code, reply.headers["x-should-retry"]) == (502, "false")
        except httpx2.ReadError as error:
            said = str(error)
        finally:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    assert said.startswith("The meter ended the reply")
    assert said.endswith(f"{why}.")
    assert peak < 2**24 + 5 * LIMIT  # the first is the test's own bomb
    assert budget.spent.usd > before
    assert budget.held == Usage()


@pytest.mark.parametrize("headers", [STREAM, {}])
@once
async def test_a_reply_that_only_keeps_its_connection_open_is_ended(headers):
    async with open_session():
        with pytest.raises(httpx2.ReadError, match="wrote nothing for 600 s"):
            await post(sending(itertools.repeat(b"\n\n"), headers, pause=4), stream=True)
    assert trio.current_time() == 600


@once
async def test_a_server_that_never_ends_a_finished_reply_delays_it_only_a_little():
    pieces = itertools.chain([event("Done.", "stop")], itertools.repeat(b""))
    async with open_session():
        reply = await post(sending(pieces, pause=1), stream=True)
    assert (reply.content, trio.current_time()) == (event("Done.", "stop"), 6)


@once
async def test_an_endless_error_is_cut():
    async with open_session():
        reply = await post(sending(itertools.repeat(b"x" * 999), {}, status=500))
    assert (reply.status_code, len(reply.content)) == (500, receiver.MOST_ERROR_BYTES)


@pytest.mark.parametrize(
    "path", ["/chat/completions", "/responses", "/messages", ":generateContent"]
)
@once
async def test_malformed_events_reach_the_caller_as_they_are(path):
    values = ["null", "7", '"x"', "[[]]", "{", "[" * 5000, "\udcff", '{"usage": 1}']
    values += [
        json.dumps({key: junk, "type": "message_start"})
        for key in ("choices", "response", "delta", "candidates", "output", "message", "status")
        for junk in (5, [5], [{"finish_reason": []}], {"usage": {"input_tokens": "x"}})
    ]
    content = "".join(f"data: {value}\n\n" for value in values).encode(errors="surrogateescape")
    async with open_session() as root:
        asked = {"stream": True, "stream_options": {"include_usage": True}}
        reply = await post(sending(iter([content, b"data: {"])), f"/v1{path}", **asked)
    assert reply.content == content + b"data: {"
    assert root.statistics().own.usd > 0


@once
async def test_compressed_requests_and_replies_are_read_up_to_the_limit():
    whole = {
        "choices": [{"finish_reason": "stop"}],
        "usage": {"prompt_tokens": 7, "total_tokens": 9},
    }
    packed = {"content-encoding": "gzip"}
    http = sending(iter([gzip.compress(json.dumps(whole).encode())]), packed)
    async with open_session() as root:
        url, content = f"{URL}/v1/chat/completions", b'{"model": "gpt-4o"}'
        reply = await http.post(url, content=gzip.compress(content), headers=packed)
        huge = await http.post(url, content=gzip.compress(content + b" " * LIMIT), headers=packed)
    assert (reply.json(), root.statistics().own.tokens) == (whole, 9)
    assert "larger than the limit" in huge.json()["error"]["message"]


@pytest.mark.parametrize("end", [b"\n", b"\r", b"\r\n"])
def test_frames_are_found_whatever_the_line_ends_and_however_the_stream_is_cut(end):
    frames = [b"data: 1" + end + b"data:2" + end * 2, b": ping" + end * 2, b"data: 3" + end * 2]
    content, splitter = b"".join(frames), FrameSplitter()
    assert [frame for byte in content for frame in splitter.feed(bytes([byte]))] == frames
    assert [data_of(frame) for frame in frames] == [b" 1\n2", b"", b" 3"]


@once
async def test_a_whole_reply_that_breaks_off_costs_all_that_it_held():
    def pieces():
        yield b'{"choices": ['
        raise httpx2.ReadError("reset")

    async with open_session() as root:
        with pytest.raises(httpx2.ReadError):
            await post(sending(pieces(), {}), max_tokens=1000)
    assert root.statistics().own.tokens > 1000


@once
async def test_malformed_usage_is_estimated():
    usage = {"promptTokenCount": 9, "promptTokensDetails": [{"modality": 5, "tokenCount": 1}]}
    http = sending(iter([json.dumps({"usageMetadata": usage}).encode()]), {})
    async with open_session() as root:
        assert (await post(http, "/models/gpt-4o:generateContent")).status_code == 200
    assert root.statistics().own.usd > 0


@once
async def test_sound_is_not_counted_as_text():
    sound = {"choices": [{"delta": {"audio": {"data": "A" * (LIMIT // 4)}}}]}
    pieces = [f"data: {json.dumps(sound)}\n\n".encode(), event("", "stop")]
    async with open_session():
        assert (await post(sending(iter(pieces)), stream=True)).content == b"".join(pieces)


@once
async def test_a_key_in_the_address_reaches_no_event():
    seen = []
    async with open_session(observers=[seen.append]):
        await post(sending(iter([b"bad: my-own-key"]), {}, 400), "/completions?key=my-own-key")
    assert "bad: [API key]" in repr(seen)


@once
async def test_an_absurd_rate_header_does_not_stall_a_run():
    reply = httpx2.Response(200, json={}, headers={"x-ratelimit-limit-tokens": "1"})
    http = async_client(transport=Provider(failure=lambda body: reply).transport)
    async with open_session():
        for _ in range(2):
            await post(http, max_tokens=10_000)
    assert trio.current_time() <= 120


@once
async def test_a_streamed_list_that_is_abandoned_costs_what_had_come():
    item = json.dumps({"candidates": [{"content": {"parts": [{"text": "word" * 1000}]}}]})
    http = sending(itertools.repeat(f"[{item},".encode()), {}, pause=1)
    async with open_session() as root:
        with trio.move_on_after(2.5):
            await post(http, "/models/gpt-4o:streamGenerateContent")
    assert root.statistics().own.tokens > 2000
