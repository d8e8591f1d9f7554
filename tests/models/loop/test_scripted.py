import http.client
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from nursery_guard.loop import ProviderError
from nursery_guard.testing import Call, Hang, HttpError, Reply, ScriptedModel
from tests.models.loop import answer


async def test_a_script_that_has_run_out_names_the_prompt():
    with pytest.raises(ProviderError, match="no step left for 'Lead'"):
        await answer(ScriptedModel({"Other": ["ok"]}))


async def test_an_exception_in_a_served_script_reaches_the_test():
    with pytest.raises(ZeroDivisionError), ScriptedModel(lambda request: 1 / 0).serve() as url:
        await answer(url=url)


def connect(url):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)


def test_only_streamed_chat_completions_are_served():
    with ScriptedModel(["ok"]).serve() as url, closing(connect(url)) as client:
        client.request("POST", "/v1/chat/completions", '{"messages": []}')
        with client.getresponse() as response:
            assert (response.status, b"stream=true" in response.read()) == (400, True)


def test_the_server_closes_though_a_request_hangs():
    with ScriptedModel([Hang()]).serve() as url:
        client = connect(url)
        client.request("POST", "/v1/chat/completions", '{"messages": [], "stream": true}')
        response = client.getresponse()
    with response, pytest.raises(http.client.IncompleteRead):
        response.read()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ScriptedModel("ok"), "steps in a list"),
        (lambda: ScriptedModel({"Lead": Call("nap")}), "steps in a list"),
        (lambda: ScriptedModel([429]), "a step must be"),
        (lambda: ScriptedModel([["ok"]]), "each of calls"),
        (lambda: Call("nap", 3), "arguments must be"),
        (lambda: Reply(delay=-1), "delay must be"),
        (lambda: HttpError(200), "status must be"),
    ],
)
def test_a_faulty_script_is_refused_when_it_is_made(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
