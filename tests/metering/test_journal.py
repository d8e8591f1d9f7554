"""A journal pays for each reply once."""

import gzip
import itertools
import json
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path

import httpx2
import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Usage,
    events,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._metering import name_sample
from nursery_guard._metering.transcripts import what_was_said
from nursery_guard.journal import JournalError, read_journal
from nursery_guard.loop import ModelLoop
from nursery_guard.meter import async_client, open_meter
from nursery_guard.quota import Rate, open_quota
from nursery_guard.tools import Toolset
from tests.helpers import of_kind, scheduled
from tests.metering.helpers import HELLO, URL, gpt_on, post
from tests.metering.provider import Provider

once = scheduled(count=1)
SAMPLE = Path(__file__).with_name("version-1.journal")
PATHS = ["/chat/completions", "/responses", "/messages", "/models/gpt-4o:generateContent"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.journal"


@asynccontextmanager
async def run_with(path, provider=None, *, quota=None, **options):
    """With no provider, it is offline. Gives the root, and a client."""
    http = async_client(transport=(provider or Provider(failure=pytest.fail)).transport)
    async with (
        open_session(**options) as root,
        open_meter(root, quota=quota, journal=path, offline=provider is None),
    ):
        yield root, http


def counting():
    """Each reply is a token longer than the last, which tells them apart."""
    sizes = itertools.count(4)
    return Provider(output=lambda body: next(sizes), delay=1)


def said(text):
    return [{"role": "user", "content": text}]


async def ask_in_every_api(http):
    asked = itertools.product(PATHS, [False, True])
    return [(await post(http, path, stream=stream)).text for path, stream in asked]


@once
async def test_a_rerun_gets_every_reply_again_and_only_the_budgets_pay(path):
    provider, seen = Provider(delay=1), []
    async with open_quota({"openai": Rate(requests_per_minute=1)}, usd=5) as quota:
        async with run_with(path, provider, quota=quota) as (_, http):
            first = await ask_in_every_api(http)
        began = trio.current_time()
        async with run_with(path, provider, quota=quota, observers=[seen.append]) as (root, http):
            assert await ask_in_every_api(http) == first
    assert (len(provider.bodies), trio.current_time()) == (8, began)
    assert root.statistics().own == Usage(pytest.approx(provider.usd), provider.tokens)
    assert quota.statistics().spent == pytest.approx(provider.usd)
    assert [event.replayed for event in of_kind(seen, events.Requested)] == [True] * 8
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@once
async def test_a_journal_of_format_1_replays_and_reads(path):
    shutil.copy(SAMPLE, path)
    async with run_with(path) as (root, http):
        replies = await ask_in_every_api(http)
    entries = list(read_journal(path))
    assert [reply.count("word") >= 8 for reply in replies] == [True] * 8
    assert {(e.session, e.run, e.model, e.reply) for e in entries} == {
        ("sample", 1, "openai/gpt-4o", "word" * 8)
    }
    assert (entries[0].messages, entries[0].fields["stream"]) == (HELLO, False)
    assert entries[0].usage == Usage(pytest.approx(0.0001300), 28)
    assert sum(entry.usage.usd for entry in entries) == pytest.approx(root.statistics().own.usd)
    assert entries[0].time.year == 2026


@once
async def test_equal_requests_stay_samples_and_changed_code_pays_for_its_changes(path):
    provider = counting()
    async with run_with(path, provider) as (_, http):
        first = [(await post(http)).text for _ in range(3)]
    async with run_with(path, provider) as (_, http):
        again = [(await post(http, metadata={"run": "2"})).text for _ in range(4)]
        await post(http, temperature=0)
    assert again[:3] == first
    assert (len(set(again)), len(provider.bodies)) == (4, 5)


@once
async def test_meters_that_overlap_are_one_run_and_keep_their_samples_apart(path):
    async def ask(replies):
        async with run_with(path, provider) as (_, http):
            replies.add((await post(http)).text)
            await trio.sleep(1)

    provider, first, again = counting(), set(), set()
    for replies in (first, again):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(ask, replies)
    assert (again, len(again), len(provider.bodies)) == (first, 3, 3)


@once
async def test_the_order_of_a_schema_and_the_server_are_part_of_a_request(path):
    provider = Provider()
    for host, schema in [("a", {"x": 1, "y": 2}), ("a", {"y": 2, "x": 1}), ("b", {"x": 1, "y": 2})]:
        async with run_with(path, provider) as (_, http):
            await http.post(f"http://{host}.test/responses", json={"model": "m", "text": schema})
    assert len(provider.bodies) == 3


@once
async def test_each_sample_gets_the_reply_that_it_had_before(path):
    async def run(names):
        replies = {}
        async with run_with(path, provider) as (_, http):
            for name in names:
                async with open_session() as root:
                    name_sample(root, name, names)
                    replies[name] = (await post(http)).text
        return replies

    provider = counting()
    first = await run(["a", "b"])
    second = await run(["c", "b", "a"])
    assert second == first | {"c": second["c"]}
    assert (await run(["renamed", "b", "c"]))["renamed"] == first["a"]
    assert len(provider.bodies) == 3


@once
async def test_what_failed_broke_off_or_was_cut_by_our_cap_is_not_stored(path):
    failures = [
        httpx2.Response(500),
        httpx2.Response(200, json={"error": {"message": "overloaded"}}),
        httpx2.Response(200, json={"choices": [{"finish_reason": "error"}]}),
        httpx2.Response(200, headers={"content-type": "text/event-stream"}, text="data: {}\n\n"),
    ]
    provider = Provider(output=5000, delay=4, failure=lambda body: next(replies, None))
    replies = iter(failures)
    async with run_with(path, provider, budget=Budget(tokens=4000)) as (_, http):
        for _ in failures:
            await post(http)
        with trio.move_on_after(1.5):
            await post(http, stream=True)
        assert '"length"' in (await post(http)).text
    assert list(read_journal(path)) == []


@once
async def test_a_lowered_cap_is_no_part_of_a_request_and_a_rerun_meets_the_same_refusal(path):
    async def agent(session, provider):
        while True:
            await gpt_on(provider).chat.completions.create(model="gpt-4o", messages=HELLO)

    provider, spent = Provider(output=250), []
    for online in (provider, None):
        async with run_with(path, online, budget=Budget(tokens=1000)) as (root, _):
            with pytest.raises(BudgetExhaustedError):
                await spawn_subagent(root, agent, provider)
        spent.append(root.statistics().subtree)
    assert spent[0] == spent[1]
    assert [body["max_completion_tokens"] < 1000 for body in provider.bodies] == [True] * 3

    async with run_with(path, budget=Budget(tokens=300)) as (root, http):
        assert [(await post(http)).status_code for _ in range(2)] == [200, 402]


@once
async def test_offline_a_reply_that_our_cap_cut_costs_the_same_and_its_budget_refuses_it(path):
    provider = Provider(output=5000)
    async with run_with(path, provider, budget=Budget(usd=0.01)) as (_, http):
        assert '"length"' in (await post(http)).text
    for usd, words in [(0.01, "Budget limit reached"), (1, "cut short to fit a budget")]:
        async with run_with(path, budget=Budget(usd=usd)) as (root, http):
            assert words in (await post(http)).text
        assert root.statistics().own.usd == pytest.approx(provider.usd)

    async with run_with(path, provider) as (_, http):
        whole = (await post(http)).text
    async with run_with(path) as (_, http):
        assert (await post(http)).text == whole
    assert [entry.reply for entry in read_journal(path)] == ["word" * 5000]


async def test_offline_a_loop_that_was_cut_and_had_a_last_turn_is_told_why_it_cannot(path):
    async def run(url, offline):
        async with (
            open_session(budget=Budget(usd=0.04)) as root,
            open_meter(root, journal=path, offline=offline),
        ):
            return await ModelLoop(Toolset(root), "gpt-4o", url).run(root, "Hello")

    sizes = iter([5000, 4])
    with Provider(output=lambda body: next(sizes)).serve() as url:
        assert "word" in await run(url, offline=False)
        with pytest.raises(JournalError, match="cut short to fit a budget"):
            await run(url, offline=True)


@once
async def test_a_stream_of_two_choices_is_stored_although_its_caller_leaves_at_the_end(path):
    class Lingering(httpx2.AsyncByteStream):
        async def __aiter__(self):
            for index in (0, 1):
                choice = {"index": index, "delta": {"content": "word"}, "finish_reason": "stop"}
                yield f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
            yield b"data: [DONE]\n\n"
            await trio.sleep(1)

    def answer(request):
        headers = {"content-type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, stream=Lingering())

    http, body = async_client(transport=httpx2.MockTransport(answer)), {"model": "m", "n": 2}
    async with run_with(path, Provider()):
        url = f"{URL}/chat/completions"
        async with http.stream("POST", url, json=body | {"stream": True}) as reply:
            pieces = reply.aiter_raw()
            while b"[DONE]" not in await anext(pieces):
                pass
        await pieces.aclose()
    assert [entry.reply for entry in read_journal(path)] == ["word"]


@once
async def test_a_reply_is_stored_before_its_caller_has_its_end(path):
    async with run_with(path, Provider(delay=4)) as (_, http):
        body = {"model": "gpt-4o", "stream": True}
        async with http.stream("POST", f"{URL}/chat/completions", json=body) as reply:
            stored = [
                (b'"stop"' in it, len(list(read_journal(path)))) async for it in reply.aiter_raw()
            ]
    assert stored[0] == (False, 0)
    assert stored[-1] == (True, 1)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        (
            {"messages": [*HELLO, *said("Is the sea wet?")]},
            ["in message 2", "stored: ...", "the sky blue?", "the sea wet?"],
        ),
        ({"seed": 2}, ["the field 'seed'", "stored: 1\n", "now:    2"]),
        ({"top_p": 1}, ["the field 'top_p'", "stored: (not given)"]),
        ({"messages": [*HELLO, *said("Is the sky blue?"), *HELLO]}, ["as far as its message 3"]),
        ({"messages": HELLO}, ["all have more"]),
        ({}, ["used once in a run"]),
    ],
)
@once
async def test_offline_a_new_request_is_an_error_that_shows_the_difference(path, fields, shown):
    async def agent(session):
        (await post(http, **asked | fields)).raise_for_status()

    asked = {"messages": [*HELLO, *said("Is the sky blue?")], "seed": 1}
    async with run_with(path, Provider()) as (_, http):
        await post(http, messages=[*HELLO, *said("Anything else?")])
        await post(http, **asked)
    async with run_with(path) as (root, http):
        await post(http, **asked)
        with pytest.raises(JournalError, match="offline") as caught:
            await spawn_subagent(root, agent)
        assert "offline" in (await http.get(f"{URL}/models")).text
    assert [words for words in shown if words.removesuffix("...") not in str(caught.value)] == []


@once
async def test_no_key_is_stored(path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "made-up-secret-1")
    whole = {"choices": [{"message": {"content": "made-up-secret-1"}, "finish_reason": "stop"}]}
    provider = Provider(failure=lambda body: httpx2.Response(200, json=whole))
    body = {"model": "m", "messages": said("made-up-secret-1"), "api_key": "made-up-secret-2"}
    body["tools"] = [{"type": "mcp", "headers": {"Authorization": "made-up-secret-3"}}]
    for online in (provider, None):
        async with run_with(path, online) as (_, http):
            url = f"{URL}/chat/completions?key=made-up-secret-4"
            reply = await http.post(url, json=body, headers={"x-api-key": "made-up-secret-5"})
        assert reply.is_success
    assert b"made-up-secret" not in path.read_bytes()
    assert [entry.reply for entry in read_journal(path)] == ["[API key]"]


@once
async def test_its_size_grows_with_what_is_new_in_each_turn(path):
    messages, tools = [], [{"description": "tool " * 2000}]
    async with run_with(path, Provider(output=4)) as (_, http):
        for turn in range(60):
            messages += said(f"{turn} " * 300)
            await post(http, messages=messages, tools=tools, max_tokens=100 + turn)
    assert path.stat().st_size < 150_000  # the requests add up to over 2 MB
    assert list(read_journal(path))[-1].messages == messages


def change(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        for statement in statements:
            database.execute(statement)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: change(path, "PRAGMA user_version = 2"), "format 2.*upgrade"),
        (lambda path: change(path, "PRAGMA application_id = 0"), "another SQLite database"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())), "not a journal"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
    ],
)
@once
async def test_a_newer_or_damaged_file_is_named_and_left_as_it_is(path, spoil, words):
    shutil.copy(SAMPLE, path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=words):
        list(read_journal(path))
    with pytest.raises(JournalError, match=words):
        async with run_with(path, Provider()):
            pass
    assert path.read_bytes() == before


@once
async def test_a_damaged_reply_is_never_replayed_and_the_others_still_are(path):
    shutil.copy(SAMPLE, path)
    change(path, "UPDATE requests SET reply = substr(reply, 1, 40) WHERE id = 1")
    async with run_with(path) as (_, http):
        first, *others = await ask_in_every_api(http)
    assert "damaged" in first
    assert all("word" in reply for reply in others)


@pytest.mark.parametrize("stream", [False, True])
@once
async def test_a_full_disk_is_a_clear_error_after_which_nothing_is_paid_for(path, stream):
    async def agent(session, text):
        (await post(http, messages=said(text), stream=stream)).raise_for_status()

    provider = Provider()
    async with open_session() as root, open_meter(root, journal=path) as meter:
        http = async_client(transport=provider.transport)
        await spawn_subagent(root, agent, "first")
        meter._journal._database.execute("PRAGMA max_page_count = 1")
        for text in ("long " * 5000, "third"):
            with pytest.raises(JournalError, match=r"run\.journal.*disk is full"):
                await spawn_subagent(root, agent, text)
    assert len(provider.bodies) == 2
    assert [entry.messages for entry in read_journal(path)] == [said("first")]


async def test_a_missing_journal_is_not_made_for_reading(path):
    with pytest.raises(JournalError, match="there is no journal"):
        async with run_with(path):
            pass
    with pytest.raises(ValueError, match="offline needs a journal"):
        async with run_with(None):
            pass
    assert not path.exists()


WRITER = """
import sys, trio
from tests.metering.test_journal import Provider, post, run_with, said

async def main():
    async with run_with(sys.argv[1], Provider()) as (_, http):
        for number in range(200):
            (await post(http, messages=said(f"{sys.argv[2]} {number}"))).raise_for_status()

trio.run(main)
"""


@pytest.mark.integration
def test_several_processes_share_a_journal(path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name]) for name in "abc"]
    assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    assert len({entry.messages[0]["content"] for entry in read_journal(path)}) == 600


@pytest.mark.parametrize(
    "reply",
    [
        [
            {"choices": [{"delta": {"content": "So", "reasoning": "hm"}}]},
            {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"name": "look"}}]}}]},
            {
                "choices": [
                    {"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}}]}}
                ]
            },
        ],
        [
            {
                "output": [
                    {"type": "reasoning"},
                    {"type": "message", "content": [{"text": "So"}]},
                    {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
                ]
            }
        ],
        [
            {"type": "content_block_delta", "index": 0, "delta": {"text": "So"}},
            {"type": "content_block_start", "index": 1, "content_block": {"name": "look"}},
            {"type": "content_block_delta", "index": 1, "delta": {"partial_json": "{}"}},
        ],
        [
            {
                "type": "message",
                "content": [
                    {"type": "text", "text": "So"},
                    {"type": "tool_use", "id": "c", "name": "look", "input": {}},
                ],
            }
        ],
        [
            {"candidates": [{"content": {"parts": [{"text": "hm", "thought": True}]}}]},
            {"candidates": [{"content": {"parts": [{"text": "So"}]}}]},
            {"candidates": [{"content": {"parts": [{"functionCall": {"name": "look"}}]}}]},
        ],
    ],
)
def test_a_replys_text_and_calls_are_read_in_each_api(reply):
    assert what_was_said([*reply, 7, {"choices": 7}]) == ("So", [("look", "{}")])


@once
async def test_a_request_that_outlasts_its_meter_is_stored(path):
    async def older(session):
        await trio.sleep(1)
        return await post(async_client(transport=counting().transport))

    async with open_session() as root:
        child = start_subagent(root, older)
        async with open_meter(root, journal=path):
            await trio.sleep(1.5)
        assert (await child.result()).status_code == 200
    assert [entry.reply for entry in read_journal(path)] == ["word" * 4]


@once
async def test_the_form_that_an_address_asks_for_is_part_of_a_request_and_its_key_is_not(path):
    provider = Provider()
    for query in ["alt=sse&key=first-secret", "alt=sse&key=other-secret", "key=first-secret"]:
        async with run_with(path, provider) as (_, http):
            await post(http, f"/models/gpt-4o:streamGenerateContent?{query}")
    assert len(provider.bodies) == 2
    assert b"secret" not in path.read_bytes()


@pytest.mark.parametrize(("usd", "stored"), [(1, 1), (0.005, 0)])
@once
async def test_a_reply_that_gives_no_reason_is_stored_unless_it_reached_our_cap(path, usd, stored):
    def answer(body):
        usage = {"prompt_tokens": 9, "completion_tokens": body.get("max_completion_tokens", 9)}
        return httpx2.Response(200, json={"choices": [{"message": {}}], "usage": usage})

    async with run_with(path, Provider(failure=answer), budget=Budget(usd=usd)) as (_, http):
        await post(http)
    assert len(list(read_journal(path))) == stored


@once
async def test_a_relays_secret_is_no_part_of_a_request(path):
    provider = Provider()
    for secret in ["ab" * 16, "cd" * 16]:
        async with run_with(path, provider) as (_, http):
            url = f"http://127.0.0.1:1/{secret}/OPENAI_BASE_URL/chat/completions"
            await http.post(url, json={"model": "gpt-4o", "messages": HELLO})
    assert len(provider.bodies) == 1
    assert b"abab" not in path.read_bytes()


@once
async def test_a_stored_reply_that_a_budget_refused_is_kept_for_the_next_asker(path):
    async with run_with(path, Provider()) as (_, http):
        await post(http)
    async with run_with(path) as (_, http):
        async with open_session(budget=Budget(usd=1e-6)):
            assert "Budget" in (await post(http)).text
        assert (await post(http)).status_code == 200
