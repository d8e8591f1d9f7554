import functools
import subprocess
import sys

import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    open_session,
    resume_subagent,
    start_subagent,
)
from nursery_guard.commands import CommandError, run_coding_agent
from tests.real_clients.model_apis import PRICES, TOKENS, USD, Shell
from tests.real_clients.record import tides
from tests.real_clients.sandbox import ALLOW_SHELL, PROGRAMS, other_processes, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.parametrize("cli", PROGRAMS)]


def agent(cli, home, args=None):
    args = ALLOW_SHELL[cli] if args is None else args
    return functools.partial(run_coding_agent, cli=cli, args=args, cwd=home.project, prices=PRICES)


def start(root, cli, home, prompt="Go."):
    return start_subagent(root, agent(cli, home), prompt, timeout=120)


def sleeps_twice(request):
    if "And now" in request.text:
        return ["I was resting." if "I will rest" in request.text else "I forget."]
    python = "python3 -c 'import time; time.sleep(600)'"
    return ["I will rest.", Shell(f"setsid {python} & {python}")]


def both_asleep():
    return sum(line.startswith("python3 -c import time") for line in other_processes()) >= 2


async def test_it_answers_is_charged_and_remembers(cli, offline):
    home = offline(tides)
    async with open_session() as root:
        child = start(root, cli, home)
        assert await child.result() == "High tide is at noon."
        assert root.statistics().subtree.tokens == len(home.billed) * TOKENS
        again = resume_subagent(root, child, agent(cli, home), "And low?")
        assert await again.result() == "Low tide is at six."
    assert root.statistics().subtree.tokens == len(home.billed) * TOKENS
    assert root.statistics().subtree.usd == pytest.approx(len(home.billed) * USD[cli])
    assert other_processes() == []
    async with open_session() as root:
        with pytest.raises(CommandError, match="No credit is left"):
            await start(root, cli, home, "Work for free.").result()


async def test_a_cancel_leaves_no_process_and_keeps_the_work_and_the_conversation(cli, offline):
    home = offline(sleeps_twice)
    async with open_session() as root:
        child = start(root, cli, home)
        await trio.to_thread.run_sync(wait_until, lambda: child.partial and both_asleep())
        child.cancel()
        await child.wait()
        assert (child.partial, other_processes()) == ("I will rest.", [])
        again = resume_subagent(root, child, agent(cli, home), "And now?")
        assert await again.result() == "I was resting."


def test_the_supervisors_sigkill_leaves_no_process(cli, offline):
    home = offline(sleeps_twice)
    code = f"""
import trio
from nursery_guard import open_session
from nursery_guard.commands import run_coding_agent
async def main():
    async with open_session() as root:
        await run_coding_agent(root, "Go.", {cli!r}, {ALLOW_SHELL[cli]})
trio.run(main)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=home.project) as supervisor:
        try:
            wait_until(both_asleep)
        finally:
            supervisor.kill()
    wait_until(lambda: not other_processes(), seconds=10)


async def test_a_budget_stops_it_in_mid_run_with_our_own_error(cli, offline):
    def busy(request):
        if len(home.billed) == 3:
            trio.from_thread.run_sync(root.charge, 5, trio_token=token)
        return [Shell(f"echo {len(home.billed)}")]

    home, token = offline(busy), trio.lowlevel.current_trio_token()
    async with open_session(budget=Budget(usd=5)) as root:
        with pytest.raises(BudgetExhaustedError) as caught:
            await start(root, cli, home).result()
    assert (caught.value.limit, len(home.billed), other_processes()) == (5, 4, [])
    assert root.budget.spent.usd - 5 == pytest.approx(4 * USD[cli])


async def test_it_keeps_its_own_permissions_and_works_in_the_given_folder(cli, offline):
    home = offline(
        lambda request: ["Done."] if "touch made" in request.text else [Shell("touch made")]
    )
    async with open_session() as root:
        forbidding = {"claude": ["--permission-mode", "default"], "opencode": []}
        args = forbidding.get(cli, ["--skip-git-repo-check"])
        with home.opencode_settings() as settings:
            settings["permission"] = {"bash": "ask"}
        refused = start_subagent(root, agent(cli, home, args), "Go.", timeout=120)
        if cli == "opencode":  # which ends its run at a refusal
            with pytest.raises(CommandError, match="gave no final answer"):
                await refused.result()
        else:
            await refused.result()
        assert not (home.project / "made").exists()

        with home.opencode_settings() as settings:
            del settings["permission"]
        await start(root, cli, home).result()
        assert (home.project / "made").exists()
