"""What programs are charged, through the relay and beside it."""

import functools
import os
import shlex
import shutil
import sys

import pytest

from nursery_guard import Budget, BudgetExhaustedError, Usage, open_session, spawn_subagent
from nursery_guard.commands import CommandError, run_command
from nursery_guard.meter import open_meter
from nursery_guard.quota import open_quota
from tests.metering.provider import Provider
from tests.programs.commands.programs import python

ASK = """
import json, os, sys, urllib.error, urllib.request
body = {"model": sys.argv[1], "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
try:
    urllib.request.urlopen(url, json.dumps(body).encode())
except urllib.error.HTTPError as error:
    sys.exit(error.read().decode())
"""


@pytest.fixture
def provider(monkeypatch):
    provider = Provider()
    with provider.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        yield provider


def claude_reports(usd, tokens=0):
    usage = {"m": {"inputTokens": tokens}}
    return [{"type": "result", "result": "Done.", "total_cost_usd": usd, "modelUsage": usage}]


async def test_a_plain_command_is_charged_what_its_provider_bills(provider, log):
    async with open_session(budget=Budget(usd=1)) as root:
        await spawn_subagent(root, run_command, "", [*python(ASK), "gpt-4o"])
    assert root.budget.spent.usd == pytest.approx(provider.usd)
    assert (root.budget.spent.tokens, log.messages) == (provider.tokens, [])
    assert provider.usd > 0


async def test_only_a_failure_that_quotes_a_refusal_becomes_that_refusal(provider):
    async with open_session(budget=Budget(usd=1e-6)) as root:
        with pytest.raises(BudgetExhaustedError):
            await run_command(root, "", [*python(ASK), "gpt-4o"])
        with pytest.raises(CommandError):
            await run_command(root, "", ["false"])
    assert provider.bodies == []


async def test_a_report_counts_against_the_quota_and_a_used_up_cap_starts_nothing(
    playing, tmp_path
):
    agent = playing("claude", claude_reports(usd=6), "echo run >>runs")
    touch = functools.partial(run_command, command=["touch", "touched"], cwd=tmp_path)
    async with open_quota(usd=5) as quota, open_session() as root, open_meter(root, quota=quota):
        await spawn_subagent(root, agent, "go")
        assert quota.statistics().spent == 6
        for refused in (agent, touch):
            with pytest.raises(BudgetExhaustedError, match="quota"):
                await spawn_subagent(root, refused, "go")
    assert (tmp_path / "runs").read_text() == "run\n"
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("model", "times_relayed", "more_usd"),
    [("gpt-4o", 1, 0), ("gpt-4o", 4, 6), ("has-no-price", 1, 8)],
    ids=["all relayed", "a quarter relayed", "relayed with no price"],
)
async def test_only_what_is_reported_beyond_the_relay_is_charged_again(
    model, times_relayed, more_usd, provider, playing, monkeypatch, tmp_path
):
    tokens = 100 + (81 + len(model)) // 4  # as the provider counts them
    (tmp_path / "ask.py").write_text(ASK.replace("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", os.environ["OPENAI_BASE_URL"])
    agent = playing("claude", claude_reports(usd=8, tokens=tokens * times_relayed))
    words = agent.keywords["command"]
    words[2] = f"{shlex.quote(sys.executable)} ask.py {model}; {words[2]}"
    async with open_session() as root:
        await spawn_subagent(root, agent, "go")
    assert provider.tokens == tokens
    assert root.statistics().subtree.tokens == tokens * times_relayed
    assert root.statistics().subtree.usd == pytest.approx(provider.usd + more_usd)


async def test_a_program_in_a_container_is_left_as_it_is_and_charged_its_report(
    playing, tmp_path, log
):
    agent = playing("claude", claude_reports(usd=2, tokens=10))
    (tmp_path / "docker").symlink_to(shutil.which("env"))
    agent.keywords["command"][:0] = ["./docker"]
    async with open_session() as root:
        await spawn_subagent(root, agent, "go")
    assert root.statistics().subtree == Usage(2, 10)
    assert (tmp_path / "args").read_text().startswith("-p\n")
    assert ["out of the guard's reach" in message for message in log.messages] == [True]
