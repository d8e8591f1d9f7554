import logging
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import trio

from nursery_guard import open_session
from nursery_guard.quota import QuotaError, open_quota
from tests.helpers import cli
from tests.policy.quota.helpers import Traffic, until
from tests.policy.quota.servers import QUOTED_PASSWORD, Server, free_port

SAMPLE = Path(__file__).with_name("version-1.json")
KEY = "nursery_guard:quota:survey"


async def refusal(url, log):
    """Its message, once it is sure that no password is in a traceback or a log."""
    log.set_level(logging.DEBUG)
    with pytest.raises((QuotaError, ValueError)) as caught:
        async with open_quota(store=url, name="survey"):
            pass
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + log.text
    return str(caught.value)


def test_without_the_extra_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "coredis", None)
    with pytest.raises(ImportError, match=r"\.\[valkey\]"):
        open_quota(store="valkey://127.0.0.1")


@pytest.mark.integration
@pytest.mark.parametrize(
    "url",
    [
        "postgres://user:s3cret@127.0.0.1/0",
        "redis://:s3cret/more@127.0.0.1",
        "redis://127.0.0.1:1?s3cret@127.0.0.1",
        "redis://:s3cret@127.0.0.1:port",
        "redis://:s3cret@127.0.0.1/name",
        "redis://:s3cret@",
        Path("redis://:s3cret@127.0.0.1"),
        " Redis:/:s3cret@127.0.0.1",
    ],
)
async def test_a_bad_url_is_refused_and_not_repeated(url, log):
    assert (await refusal(url, log)).startswith("store ")


@pytest.mark.integration
async def test_a_wrong_password_or_a_dead_server_is_explained(server, log):
    wrong = server.url.replace(QUOTED_PASSWORD, "s3cret-but-wrong")
    assert "invalid username-password" in await refusal(wrong, log)
    server.kill()
    words = f"cannot use the quota store valkey://127.0.0.1:{server.port}/1: "
    assert (await refusal(server.url, log)).startswith(words)


@pytest.mark.integration
async def test_a_server_that_quotes_the_password_is_not_repeated(tmp_path, log):
    with Server(tmp_path / "server", "--rename-command", "HELLO", "") as server:
        assert "cannot use the quota store" in await refusal(server.url, log)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        (["--maxmemory-policy", "allkeys-lru"], 1),
        (["--maxmemory-policy", "volatile-lru"], 0),
        (["--rename-command", "INFO", ""], 0),
    ],
)
async def test_a_policy_that_can_evict_the_quota_is_warned_of(tmp_path, log, options, warnings):
    with Server(tmp_path / "server", "--maxmemory", "64mb", *options) as server:
        async with open_quota(store=server.url) as quota, open_session() as root:
            await Traffic(quota).ask(root)
    assert ["from allkeys-lru to noeviction" in each for each in log.messages] == [True] * warnings


@pytest.mark.integration
@pytest.mark.parametrize("certified", ["IP:127.0.0.1", "DNS:elsewhere.invalid"])
def test_tls_needs_a_certificate_for_the_host(certified, tmp_path, log):
    async def use(url):
        async with open_quota(store=url, usd=1) as quota:
            return quota.statistics().usd

    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName={certified}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    options = ["--tls-port", port, "--tls-key-file", key, "--tls-cert-file", certificate]
    url = f"valkeys://:{QUOTED_PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    with Server(tmp_path / "server", *options, "--tls-auth-clients", "no"):
        if certified.startswith("IP"):
            assert trio.run(use, url) == 1
        else:
            assert "certificate verify failed" in trio.run(refusal, url, log)


@pytest.mark.integration
async def test_a_store_of_version_1_opens_whole_and_a_newer_one_is_refused(server, log):
    async with server.client() as client:
        await client.hset(KEY, {"format": 1, "state": SAMPLE.read_text(encoding="utf-8")})
        assert cli("quota", server.url).stdout.startswith("survey: $1.50 of $5.00 spent")
        async with open_quota(store=server.url.replace("valkey", "redis"), name="survey") as quota:
            assert quota.statistics().spent == 1.5
        await client.hset(KEY, {"format": 2})
    assert "has format version 2" in await refusal(server.url, log)


@pytest.mark.integration
async def test_leaving_a_request_does_not_wait_for_a_frozen_server(server, log):
    async with open_quota(store=server.url) as quota, open_session() as root:
        async with quota.request(root, "acme/big"):
            server.process.send_signal(signal.SIGSTOP)
            root.charge(usd=1)
            frozen_at = time.monotonic()
        with trio.move_on_after(0.1):
            await Traffic(quota).ask(root)
        assert time.monotonic() - frozen_at < 2
        await until(lambda: log.records)
        server.process.send_signal(signal.SIGCONT)
        await Traffic(quota).ask(root, charge={"usd": 1})
    [warning] = log.messages
    assert warning.endswith("no answer in 5 s")
    async with open_quota(store=server.url) as quota:
        assert quota.statistics().spent == 2


@pytest.mark.integration
def test_ctrl_c_inside_the_stores_client_loses_no_spending(server, monkeypatch):
    async def interrupted_send(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    async def spend():
        async with open_quota(store=server.url) as quota, open_session() as root:
            async with quota.request(root, "acme/big"):
                monkeypatch.setattr("anyio._backends._trio.SocketStream.send", interrupted_send)
                root.charge(usd=1)
            await trio.sleep(30)

    async def spent():
        async with open_quota(store=server.url, usd=5) as quota:
            return quota.statistics().spent

    with pytest.raises(KeyboardInterrupt):
        trio.run(spend)
    assert trio.run(spent) == 1
