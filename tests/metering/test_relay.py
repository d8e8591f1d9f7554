"""The relay, called over real connections."""

import json
import os
import sys

import httpx2
import pytest
import trio

from nursery_guard import Budget, Usage, open_session
from nursery_guard._metering import relay, wire
from nursery_guard.loop import ModelLoop
from nursery_guard.meter import MeterError, async_client, open_relay
from nursery_guard.tools import Toolset
from tests.metering.helpers import HELLO
from tests.metering.provider import Provider

ASKED = {"model": "gpt-4o", "messages": HELLO, "max_tokens": 1000}
PROGRAM = """
import anthropic, openai
asked = dict(messages=[{"role": "user", "content": "Hello"}], max_tokens=500)
for stream in (False, True):
    list(openai.OpenAI().chat.completions.create(model="gpt-4o", stream=stream, **asked))
    list(anthropic.Anthropic().messages.create(model="gpt-4o", stream=stream, **asked))
"""


@pytest.fixture
def provider(monkeypatch):
    provider = Provider()
    with provider.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        yield provider


@pytest.fixture
async def http():
    async with httpx2.AsyncClient(verify=False, trust_env=False, timeout=30) as http:
        yield http


def chat_url(environment):
    return environment["OPENAI_BASE_URL"] + "/chat/completions"


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110 (the provider is in another thread)
            await trio.sleep(0.01)


async def exchange(environment, sent):
    """Send these bytes, with the relay's path in place of `PATH`, and give the first that come."""
    url = httpx2.URL(environment["OPENAI_BASE_URL"])
    async with await trio.open_tcp_stream(url.host, url.port) as stream:
        await stream.send_all(sent.replace(b"PATH", url.raw_path))
        with trio.fail_after(30):
            return await stream.receive_some()


@pytest.mark.integration
async def test_a_program_on_the_official_sdks_is_charged_what_it_was_billed(provider):
    keys = {"OPENAI_API_KEY": "made-up-1", "ANTHROPIC_API_KEY": "made-up-2"}
    async with open_session() as root, open_relay(root) as environment:
        await trio.run_process([sys.executable, "-c", PROGRAM], env=os.environ | keys | environment)
    assert len(provider.bodies) == 4
    assert root.statistics().own.usd == pytest.approx(provider.usd)
    assert provider.headers[1]["Authorization"] == "Bearer made-up-2"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_passes_with_its_key_and_is_charged(provider, http, stream):
    async with open_session() as root, open_relay(root) as environment:
        headers = {"Authorization": "Bearer made-up"}
        asked = ASKED | {"stream": stream}
        reply = await http.post(chat_url(environment), json=asked, headers=headers)
        assert root.statistics().own.usd == pytest.approx(provider.usd)
    assert (reply.status_code, reply.text.count("word")) == (200, 100)
    assert provider.headers[0]["Authorization"] == "Bearer made-up"
    assert provider.headers[0]["Host"] == httpx2.URL(os.environ["OPENAI_BASE_URL"]).netloc.decode()


async def test_a_metered_client_at_its_own_trees_relay_is_charged_once(provider, monkeypatch):
    upstream = httpx2.URL(os.environ["OPENAI_BASE_URL"])
    async with open_session() as root, open_relay(root) as outer:
        monkeypatch.setenv("OPENAI_BASE_URL", outer["OPENAI_BASE_URL"])
        async with open_relay(root) as inner:
            for environment in (outer, inner):
                await async_client().post(chat_url(environment), json=ASKED)
    assert [headers["Host"] for headers in provider.headers] == [upstream.netloc.decode()] * 2
    assert root.statistics().subtree.usd == pytest.approx(provider.usd)


async def test_a_model_loop_at_its_own_trees_relay_is_charged_once(provider):
    async with open_session() as root, open_relay(root) as environment:
        await ModelLoop(Toolset(root), "gpt-4o", environment["OPENAI_BASE_URL"]).run(root, "Hello")
    assert root.statistics().subtree.usd == pytest.approx(provider.usd)


@pytest.mark.parametrize(("headers", "status"), [({}, 402), ({"thread-id": "t"}, 400)])
async def test_a_refusal_has_the_status_that_stops_its_caller(provider, http, headers, status):
    async with open_session(budget=Budget(usd=0.0001)) as root, open_relay(root) as environment:
        reply = await http.post(chat_url(environment), json=ASKED, headers=headers)
    assert (reply.status_code, provider.bodies) == (status, [])
    assert "Budget limit" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("target", "status"),
    [
        (b"/v1/chat/completions", 403),
        (b"/", 403),
        (b"*", 403),
        (b"http://127.0.0.1/v1/chat/completions", 403),
        (b"PATHS/chat/completions", 404),
        (b"PATH/../chat/completions", 404),
        (b"PATH/%2e%2e/chat/completions", 404),
    ],
)
async def test_only_the_secret_and_the_upstreams_are_served(provider, target, status):
    body = json.dumps(ASKED).encode()
    sent = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (
        target,
        len(body),
        body,
    )
    async with open_session() as root, open_relay(root) as environment:
        assert (await exchange(environment, sent)).startswith(b"HTTP/1.1 %d" % status)
    assert not provider.bodies


async def test_a_huge_a_slow_and_a_malformed_caller_are_turned_away(provider, monkeypatch):
    monkeypatch.setattr(wire, "MOST_BYTES", 1000)
    monkeypatch.setattr(relay, "UPLOAD_TIME", 0.2)
    head = b"POST PATH/responses HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999999\r\n\r\n"
    upgrade = (
        b"GET PATH/responses HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: bWFkZS11cC1rZXktMDAwMA==\r\n\r\n"
    )
    async with open_session() as root, open_relay(root) as environment:
        for sent, status in [
            (head + b"x" * 1001, 413),
            (head, 408),
            (b"\0\r\n\r\n", 400),
            (upgrade, 426),
        ]:
            assert (await exchange(environment, sent)).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_that_hangs_up_ends_its_request(provider, http, stream):
    provider.delay, budget = 3600, Budget(usd=1)
    async with open_session(budget=budget) as root, open_relay(root) as environment:
        async with trio.open_nursery() as nursery:
            asked = ASKED | {"stream": stream}
            nursery.start_soon(lambda: http.post(chat_url(environment), json=asked))
            await until(lambda: provider.usd)
            nursery.cancel_scope.cancel()
        await until(lambda: budget.held == Usage())
        assert budget.spent.usd >= provider.usd


async def test_leaving_the_block_ends_open_requests_and_keeps_its_error(provider, http):
    async def ask(url):
        with pytest.raises(httpx2.TransportError):
            await http.post(url, json=ASKED | {"stream": True})

    async def fail_while_it_asks():
        async with open_relay(root) as environment:
            nursery.start_soon(ask, chat_url(environment))
            await until(lambda: provider.usd)
            raise KeyError("mine")

    provider.delay, budget = 3600, Budget(usd=1)
    async with open_session(budget=budget) as root, trio.open_nursery() as nursery:
        with pytest.raises(KeyError, match="mine"):
            await fail_while_it_asks()
        assert (budget.held, budget.spent.usd > 0) == (Usage(), True)


async def test_an_upstream_that_is_gone_is_named(http, monkeypatch):
    with trio.socket.socket() as closed:
        await closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        async with open_session() as root, open_relay(root) as environment:
            reply = await http.post(chat_url(environment), json=ASKED)
    assert (reply.status_code, root.statistics().own) == (502, Usage())
    assert "no answer from 127.0.0.1" in reply.text


async def test_the_environment_keeps_proxies_away_and_a_bad_address_is_named(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    monkeypatch.setenv("no_proxy", "example.test")
    async with open_session() as root:
        async with open_relay(root) as environment:
            assert environment["NO_PROXY"] == "example.test,127.0.0.1"
        monkeypatch.setenv("ANTHROPIC_BASE_URL", "nowhere")
        with pytest.raises(MeterError, match="ANTHROPIC_BASE_URL"):
            async with open_relay(root):
                pass


def test_a_ctrl_c_that_lands_in_the_server_is_not_swallowed(monkeypatch):
    async def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    async def main():
        async with open_session() as root, open_relay(root):
            await trio.sleep(30)

    monkeypatch.setattr(trio, "serve_listeners", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
