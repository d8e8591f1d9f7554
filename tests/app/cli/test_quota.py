import json
import os
import shutil
import socket
from pathlib import Path

import pytest
import trio

from nursery_guard import open_session, start_subagent
from nursery_guard.quota import Rate, open_quota
from tests.policy.quota.conftest import server, store  # noqa: F401
from tests.policy.quota.helpers import Traffic, until

SAMPLE = Path(__file__).parents[2] / "policy/quota" / "version-1.db"


async def test_it_shows_use_holders_and_waiters(run, store):  # noqa: F811
    rate = Rate(concurrent=1, tokens_per_minute=200_000)
    async with (
        open_quota({"acme": rate}, store=store, usd=5) as quota,
        open_session() as root,
        quota.request(root, "acme/big", usd=1),
    ):
        root.charge(usd=0.125)
        quota.pause("\x1b[2J", 1000)
        for _ in range(2):
            start_subagent(root, Traffic(quota).ask)
        [process] = quota._gate.state["processes"]
        await until(lambda: len(quota._gate.state["processes"][process]["waiters"]) == 2)
        _, text, _ = await trio.to_thread.run_sync(run, "quota", store)
        status, data, errors = await trio.to_thread.run_sync(run, "quota", store, "--json")

    here = f"{socket.gethostname()}:{os.getpid()}"
    lines = text.splitlines()
    assert lines.pop(2).startswith(r"  \x1b[2J is paused for ")
    assert lines == [
        "default: $0.125 of $5.00 spent, $0.875 held",
        f"  processes: {here}",
        "  acme: 1 of 1 in flight, 2 waiting, at most 200,000 tokens a minute",
        f"    holders: {here} (1)",
        f"    waiters: {here} (2)",
    ]
    assert (status, errors) == (0, "")
    report = json.loads(data)["quotas"]["default"]
    assert (report["usd"], report["spent"], report["held"]) == (5, 0.125, 0.875)
    assert report["rates"]["acme"] == {
        "concurrent": 1,
        "tokens_per_minute": 200_000,
        "burst": 1,
        "refund": False,
        "in_use": 1,
        "queued": 2,
        "holders": {here: 1},
        "waiters": {here: 2},
    }


def test_a_run_that_died_long_ago_holds_nothing_and_looking_changes_nothing(run, tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    assert run("quota", path) == (
        0,
        "survey: $1.50 of $5.00 spent, $0.00 held\n"
        "  processes: none\n"
        "  acme: 0 of 1 in flight, 0 waiting, at most 60 requests a minute, "
        "at most 6,000 tokens a minute\n",
        "",
    )
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_a_missing_store_is_not_created(run, tmp_path):
    path = tmp_path / "quota.db"
    assert run("quota", path) == (1, "", f"nursery-guard: there is no quota store at {path}\n")
    assert not path.exists()


def test_an_empty_store_says_so(run, tmp_path):
    path = tmp_path / "quota.db"
    path.touch()
    assert run("quota", path) == (0, f"There is no quota in {path}.\n", "")


def test_a_mistyped_url_is_not_repeated(run):
    status, _, errors = run("quota", "redis:/:s3cret@127.0.0.1")
    assert status == 1
    assert errors == "nursery-guard: store looks like a URL, so it must be a str with '://' in it\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_secret_in_a_name_is_not_shown(run, tmp_path, monkeypatch, options):
    async def create():
        async with open_quota({secret: Rate(concurrent=1)}, store=tmp_path / "db", name=secret):
            pass

    monkeypatch.setenv("ACME_API_KEY", secret := "sk-live-0123456789abcdef")
    trio.run(create)
    status, out, _ = run("quota", tmp_path / "db", *options)
    assert (status, out.count("[API key]"), "sk-live" in out) == (0, 2, False)
