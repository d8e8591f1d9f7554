"""A request belongs to the session in which it is made, wherever that runs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    aio,
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._metering import Network, connections_of
from nursery_guard.bridge import open_bridge, to_asyncio
from nursery_guard.meter import async_client, client, open_meter
from nursery_guard.portals import in_process, in_thread, on_asyncio
from tests.helpers import forever, scheduled, sleep
from tests.metering import far_code
from tests.metering.helpers import HELLO, URL, config_of, gpt_on, post
from tests.metering.provider import Provider


@pytest.fixture
def provider():
    provider = Provider()
    with provider.serve() as provider.url:
        yield provider


async def in_a_trio_thread(session, url):
    return await trio.to_thread.run_sync(far_code.ask_blocking, session, url)


async def through_the_bridge(session, url):
    return await to_asyncio(far_code.ask, session, url)


async def in_an_asyncio_thread(portal, url):
    return await asyncio.to_thread(far_code.ask_blocking, portal, url)


def on_a_loop_in_a_thread(portal, url):
    return asyncio.run(far_code.ask(portal, url))


def in_a_pool(portal, url):
    with ThreadPoolExecutor() as pool:
        return pool.submit(far_code.ask_blocking, portal, url, client(portal)).result()


async def in_a_pool_under_trio(session, url):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(far_code.ask_blocking, session, url, client(session))
        return await trio.to_thread.run_sync(future.result)


PLACES = [
    far_code.ask,
    in_a_trio_thread,
    through_the_bridge,
    in_a_pool_under_trio,
    on_asyncio(far_code.ask),
    on_asyncio(in_an_asyncio_thread),
    in_thread(far_code.ask_blocking),
    in_thread(on_a_loop_in_a_thread),
    in_thread(in_a_pool),
    pytest.param(in_process(far_code.ask), marks=pytest.mark.integration),
    pytest.param(in_process(far_code.ask_blocking), marks=pytest.mark.integration),
]


@pytest.mark.parametrize("agent", PLACES)
async def test_one_client_made_at_import_serves_every_place(provider, agent):
    async with open_bridge(), open_session() as root:
        child = start_subagent(root, agent, provider.url)
        assert await child.result() == ["word" * 100] * 2
    assert child.session.statistics().own.usd == pytest.approx(provider.usd)


@pytest.mark.parametrize(
    "place", [in_thread, pytest.param(in_process, marks=pytest.mark.integration)]
)
async def test_a_refusal_elsewhere_reaches_the_parent_typed(provider, place):
    async with open_session(budget=Budget(usd=0.0001)) as root:
        with pytest.raises(BudgetExhaustedError):
            await spawn_subagent(root, place(far_code.ask_blocking), provider.url)
    assert not provider.bodies


@pytest.mark.parametrize("agent", [on_asyncio(far_code.ask), in_thread(far_code.ask_blocking)])
async def test_a_stop_ends_a_request_elsewhere_at_once(provider, agent):
    provider.delay, budget = 3600, Budget(usd=1)
    async with open_bridge(), open_session(budget=budget) as root:
        child = start_subagent(root, agent, provider.url)
        while not provider.bodies:  # noqa: ASYNC110 (the server is in another thread)
            await trio.sleep(0.01)
        child.cancel()
    assert budget.spent.usd >= provider.usd
    assert (child.state, budget.held.usd) == ("cancelled", 0)


def test_the_block_of_an_asyncio_tree_is_its_root(provider):
    async def main():
        async with aio.open_session() as root:
            await far_code.ask(root, provider.url)
            return await root.call(lambda session: session.statistics().own.usd)

    assert asyncio.run(main()) == pytest.approx(provider.usd)


def test_a_request_outside_every_tree_is_not_sent(provider):
    claude = anthropic.Anthropic(base_url=provider.url, api_key="made-up", http_client=client())
    with pytest.raises(anthropic.APIStatusError, match=r"no tree.*open_session"):
        claude.messages.create(model="gpt-4o", messages=HELLO, max_tokens=9)
    with pytest.raises(openai.APIStatusError, match=r"no tree.*open_session"):
        asyncio.run(far_code.ask(None, provider.url))
    assert not provider.bodies


@scheduled(count=1)
async def test_a_bound_client_charges_its_session_for_as_long_as_that_lives():
    provider = Provider()
    async with open_session() as root:
        payer = start_subagent(root, sleep)
        http = async_client(payer.session, transport=provider.transport)
        await post(http, stream=True)
        await payer.wait()
        assert "has ended" in (await post(http)).text
    assert payer.session.statistics().own.usd == pytest.approx(provider.usd)


@scheduled(count=1)
async def test_closing_a_stream_ends_it_at_the_provider():
    provider = Provider(output=1000, delay=8)
    http = async_client(transport=provider.transport)
    async with open_session() as root:
        body = {"model": "gpt-4o", "stream": True}
        async with http.stream("POST", "http://provider.test/chat/completions", json=body):
            await trio.sleep(3)
        assert (provider.in_flight, trio.current_time()) == (0, 3)
        assert 250 < root.statistics().own.tokens < 400


@scheduled(count=2)
async def test_no_subagent_outlives_its_meter():
    async with open_session() as root:
        older = start_subagent(root, sleep, 100)
        async with open_meter(root):
            start_subagent(root, sleep, 5)
        assert trio.current_time() == 5
        with trio.move_on_after(1):
            async with open_meter(root):
                child = start_subagent(root, forever)
        assert (child.state, older.state) == ("cancelled", "running")


@scheduled(count=1)
async def test_two_tasks_may_leave_their_meters_in_any_order(tmp_path):
    async def hold(config, begin, end):
        await trio.sleep(begin)
        async with open_meter(root, config):
            await trio.sleep_until(end)

    dear = config_of(tmp_path, "[prices.gpt-4o]\ninput = 0\noutput = 1000")
    provider, costs = Provider(), []
    async with open_session() as root:
        root.start_soon(hold, dear, 0, 2)
        root.start_soon(hold, dear, 1, 4)
        for time in (3, 5):
            await trio.sleep_until(time)
            await post(async_client(transport=provider.transport))
            costs.append(root.statistics().own.usd)
    assert costs == pytest.approx([0.1, 0.1 + provider.usd / 2])


async def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="session or a portal"):
        async_client("root")
    with pytest.raises(TypeError, match="must be async"):
        client(transport=httpx2.HTTPTransport())
    async with open_session():
        assert "async_client" in client().get("http://provider.test").text


def test_a_model_has_minutes_to_answer_unless_the_caller_says_otherwise():
    assert (client().timeout.read, async_client(timeout=7).timeout.read) == (600, 7)


async def test_a_tree_that_ends_leaves_another_its_connections(provider):
    http, provider.delay = async_client(transport=httpx2.AsyncHTTPTransport()), 0.1
    url, body = f"{provider.url}/chat/completions", far_code.ASKED | {"stream": True}
    used, streaming = trio.Event(), trio.Event()

    async def short_tree():
        async with open_session():
            await http.post(url, json=body)
            used.set()
            await streaming.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(short_tree)
        await used.wait()
        async with open_session(), http.stream("POST", url, json=body) as response:
            streaming.set()
            assert b"[DONE]" in await response.aread()


async def test_clients_with_equal_options_share_their_connections():
    async with open_session() as root:
        first, same, other = (
            connections_of(root, Network.of({"proxy": f"http://127.0.0.1:{port}"}))
            for port in (1, 1, 2)
        )
        assert first is same is not other


@scheduled(count=1)
async def test_a_forgotten_download_does_not_keep_its_tree_open():
    download = httpx2.Response(200, stream=httpx2.ByteStream(bytes(2**21)))
    http = async_client(transport=httpx2.MockTransport(lambda request: download))
    with trio.fail_after(1):
        async with open_session():
            await http.send(http.build_request("GET", f"{URL}/files/1/content"), stream=True)
    await trio.sleep(1)
    assert download.is_closed


@scheduled(count=1)
async def test_a_redirect_is_followed_and_charged_once():
    moves = [httpx2.Response(307, headers={"location": "/v2/chat/completions"})]
    provider = Provider(failure=lambda body: moves.pop() if moves else None)
    async with open_session() as root:
        await gpt_on(provider).chat.completions.create(**far_code.ASKED)
    assert root.statistics().own.usd == pytest.approx(provider.usd)


async def test_a_loop_with_no_way_to_the_tree_is_told_what_to_do(provider):
    async with open_session():
        with pytest.raises(openai.APIStatusError, match="in_thread"):
            await trio.to_thread.run_sync(asyncio.run, far_code.ask(None, provider.url))


@pytest.mark.parametrize("seconds", [3, 100])
@scheduled(count=1)
async def test_no_stream_outlives_its_meter(seconds):
    provider = Provider(delay=8)
    async with open_session() as root:
        with trio.move_on_after(seconds):
            async with open_meter(root):
                await gpt_on(provider).chat.completions.create(**far_code.ASKED, stream=True)
        assert (provider.in_flight, trio.current_time()) == (0, min(seconds, 8))
        assert root.statistics().own.tokens >= provider.tokens


@scheduled(count=1)
async def test_no_redirect_takes_a_prompt_to_another_origin():
    def redirect(request):
        hosts.append(request.url.host)
        return httpx2.Response(307, headers={"location": "http://other.test/v1/messages"})

    hosts = []
    async with open_session():
        reply = await post(async_client(transport=httpx2.MockTransport(redirect)), "/v1/messages")
    assert (hosts, reply.status_code) == (["provider.test"], 402)
    assert "redirects this request to another server" in reply.text


@pytest.mark.parametrize(
    ("method", "sent", "is_followed"),
    [
        ("POST", {"json": {"messages": ["A prompt"]}}, False),
        ("GET", {"headers": {"x-api-key": "made-up-key"}}, False),
        ("GET", {"headers": {"authorization": "Bearer made-up-key"}}, True),
    ],
)
async def test_a_free_call_is_redirected_elsewhere_only_with_no_prompt_or_key(
    method, sent, is_followed
):
    def redirect(request):
        if request.url.host == "provider.test":
            return httpx2.Response(307, headers={"location": "http://other.test/v1/files"})
        elsewhere.append(str(request.headers.raw))
        return httpx2.Response(200)

    elsewhere, http = [], async_client(transport=httpx2.MockTransport(redirect))
    async with open_session():
        reply = await http.request(method, f"{URL}/messages/count_tokens", **sent)
    assert (reply.status_code, len(elsewhere)) == ((200, 1) if is_followed else (402, 0))
    assert "made-up-key" not in "".join(elsewhere)
