"""The real client, against a scripted model on a loopback port."""

import logging
import socket
import traceback

import pytest
import trio

from nursery_guard import Capacity, SubagentTimeoutError, events, spawn_subagent, start_subagent
from nursery_guard._metering import provider_failures
from nursery_guard.config import Config, Provider
from nursery_guard.loop import ProviderError
from nursery_guard.testing import Call, Cut, Hang, HttpError, Reply, ScriptedModel
from tests.helpers import PROJECT, doc_examples
from tests.models.loop import answer, task, tree

KEY, OPENAI_KEY = "acme-0123456789abcdef", "sk-fedcba9876543210"


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(provider_failures, "FIRST_DELAY", 0)


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("ACME_KEY", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI_KEY)


def acme(url, variable="ACME_KEY"):
    return Config(providers={"acme": Provider(url, variable)})


async def test_a_tree_gets_through_a_429_a_500_and_a_cut_stream():
    model = ScriptedModel(
        {
            "Lead": [HttpError(429), [task("One"), task("Two")], "Both: é ✓"],
            "One": [HttpError(500), "first"],
            "Two": [Cut("sec", [task("Never")]), "second"],
        }
    )
    with model.serve() as url:
        async with tree(url=url, capacity=Capacity(total=1)) as (root, loop):
            assert await loop.run(root, "Lead") == "Both: é ✓"
    first, second = (message["content"] for message in model.requests[-1].messages[-2:])
    assert ">first<" in first
    assert ">second<" in second
    assert (root.statistics().started, root.statistics().own.tokens) == (2, 30)


@pytest.mark.parametrize(("status", "attempts"), [(500, 5), (404, 1)])
async def test_the_client_adds_no_retries_of_its_own(status, attempts):
    model = ScriptedModel(lambda request: HttpError(status, "no luck"))
    with model.serve() as url, pytest.raises(ProviderError, match=f"HTTP {status}: no luck$"):
        await answer(url=url)
    assert len(model.requests) == attempts


async def test_the_retry_after_header_sets_the_pause(monkeypatch):
    capacity, pauses = Capacity(), []
    monkeypatch.setattr(capacity, "pause", lambda *args: pauses.append(args))
    with ScriptedModel([HttpError(429, retry_after="0.01"), "ok"]).serve() as url:
        await answer(url=url, capacity=capacity)
    assert pauses == [("acme", 0.01)]


async def test_a_hang_ends_on_the_root_and_in_a_subagent():
    with ScriptedModel(lambda request: Hang()).serve() as url:
        async with tree(url=url, config=Config(stale_after=0.05), stale_after=0.05) as (root, loop):
            with pytest.raises(ProviderError, match="sent nothing"):
                await loop.run(root, "Lead")
            with pytest.raises(SubagentTimeoutError):
                await spawn_subagent(root, loop.run, "Job")


@pytest.mark.parametrize("step", [Hang("so"), Reply("so " * 5000)])
async def test_a_cancel_in_the_middle_of_a_stream_leaves_nothing_open(step):
    def cancel_at_the_first_word(event):
        if isinstance(event, events.Progress):
            child.cancel()

    with ScriptedModel([step]).serve() as url:
        async with tree(url=url, observers=[cancel_at_the_first_word]) as (root, loop):
            child = start_subagent(root, loop.run, "Job")
    assert child.state == "cancelled"
    assert child.partial.startswith("so")


async def test_a_server_that_is_down_is_named():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/v1"
        with pytest.raises(ProviderError, match=f"after 5 attempts: no answer from {url}"):
            await answer(url=url)


@pytest.mark.parametrize(
    ("kind", "body", "words"),
    [
        ("502 Bad Gateway", "<h1>Down</h1>\x1b[2J", r"HTTP 502: <h1>Down</h1>\\x1b"),
        ("403 Forbidden", "", "HTTP 403: Forbidden"),
        ("200 OK", "<h1>Welcome</h1>", "ended before the answer did"),
        ("200 OK", "data: {broken\n\n", "JSONDecodeError"),
        ("200 OK", 'data: {"error": "overloaded"}\n\n', "attempts: overloaded"),
        ("200 OK", 'data: {"error": {"code": 400, "message": "long"}}\n\n', "HTTP 400: long"),
    ],
)
async def test_whatever_else_a_server_sends_is_a_provider_error(kind, body, words, nursery):
    async def respond(stream):
        await stream.send_all(f"HTTP/1.1 {kind}\r\n\r\n{body}".encode())
        await stream.send_eof()
        async for _ in stream:
            pass

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, respond, listeners)
    with pytest.raises(ProviderError, match=words):
        await answer(url=f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/v1")


async def test_each_provider_gets_its_own_key_and_nothing_of_openais(keys, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "admin-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: private\nauthorization: private")
    first, second = ScriptedModel([task("Job", "outsider"), "ok"]), ScriptedModel(["done"])
    with first.serve() as url, second.serve() as keyless:
        providers = {"acme": Provider(url, "ACME_KEY"), "other": Provider(keyless)}
        await answer(config=Config(providers=providers))
    lead, job = first.requests[0], second.requests[0]
    assert (lead.body["model"], lead.headers["authorization"]) == ("big", f"Bearer {KEY}")
    assert (job.body["model"], job.headers.get("authorization")) == ("small", None)
    assert "private" not in f"{lead.headers}{job.headers}"


async def test_a_base_url_gets_only_the_key_that_is_named_for_it(keys, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: private")
    model = ScriptedModel([HttpError(401), HttpError(401, f"{KEY} is wrong")])
    with model.serve() as url:
        with pytest.raises(ProviderError, match=r"No key was sent.* --api-key-env"):
            await answer(url=url)
        with pytest.raises(ProviderError, match=r"\] is wrong.* the one in ACME_KEY"):
            await answer(url=url, loop={"api_key_env": "ACME_KEY"})
    keyless, named = (request.headers for request in model.requests)
    assert (keyless.get("authorization"), named["authorization"]) == (None, f"Bearer {KEY}")
    assert "private" not in f"{keyless}{named}"


async def test_a_key_in_place_of_its_variable_is_refused_and_not_shown():
    with pytest.raises(ValueError, match="not a key") as caught:
        await answer(ScriptedModel([]), loop={"api_key_env": KEY})
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_to_another_server_is_not_followed(status, nursery):
    async def redirect(stream):
        head = f"HTTP/1.1 {status} Moved\r\nLocation: {other}/chat/completions\r\n\r\n"
        await stream.send_all(head.encode())
        await stream.send_eof()
        async for _ in stream:
            pass

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, redirect, listeners)
    model = ScriptedModel(["ok"])
    with model.serve() as other, pytest.raises(ProviderError, match=f"failed: .* to {other}"):
        await answer(url=f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/v1")
    assert not model.requests


async def test_a_key_that_comes_back_reaches_no_error_log_event_or_file(keys, log, tmp_path):
    async def read_env(session):
        """Read a file of secrets."""
        return f"OPENAI_API_KEY={OPENAI_KEY}"

    log.set_level(logging.DEBUG)
    delegate = Call("delegate", {"agent": "worker", "prompt": f"Job with {KEY}"})
    refusal = HttpError(401, "x" * 280 + KEY)  # where a message is cut
    model = ScriptedModel(
        {
            "Lead": [HttpError(500, KEY), [Call("read_env"), delegate], KEY, *[refusal] * 2],
            "Job": [Cut(f"{KEY} and {KEY[:-1]}"), refusal],
        }
    )
    seen = []
    with model.serve() as url:
        async with tree(config=acme(url), tools=[read_env], observers=[seen.append]) as (
            root,
            loop,
        ):
            with pytest.raises(ProviderError) as caught:  # noqa: PT012 (a notice may come first)
                await loop.run(root, "Lead")
                await loop.run(root, "Again")
    error = caught.value
    assert error.__context__ is error.__cause__ is None
    files = [path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.md")]
    sent = [request.body for request in model.requests]
    for place in traceback.format_exception(error), error.partial, log.text, seen, files, sent:
        assert KEY[:8] not in str(place)
        assert OPENAI_KEY[:8] not in str(place)
    assert "[API key] and [API key]" in files[0]


async def test_a_short_key_is_hidden_in_errors_and_spoils_no_answer(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "any")
    with ScriptedModel(["any time", HttpError(401, "company key 'any'")]).serve() as url:
        assert await answer(url=url) == "any time"
        with pytest.raises(ProviderError, match=r"company key '\[API key\]'"):
            await answer(url=url)


def test_the_example_in_the_docs(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [each for each in doc_examples(PROJECT / "docs/models.md") if each["elsewhere"]]
    model = ScriptedModel({"Explain": [task("Look", "explore"), "The moon."], "Look": ["Moon"]})
    with model.serve() as url:
        exec(example["code"].replace("http://127.0.0.1:8080/v1", url), {})
    assert capsys.readouterr().out == "The moon.\n"
    assert ">Moon<" in model.requests[-1].last
