"""The clients' own subagents, under a `cli` agent and under `nursery-guard guard`."""

import base64
import collections
import functools
import json
import os
import re
import subprocess
import sys
import threading
import time

import pytest
import trio

from nursery_guard import Limits, State, events, open_session, spawn_subagent
from nursery_guard._programs.guard import client_for, open_guard
from nursery_guard.commands import run_coding_agent
from tests.helpers import PROJECT, of_kind
from tests.real_clients.model_apis import PRICES, TOKENS, USD, Call, Refusal, Shell
from tests.real_clients.sandbox import ALLOW_SHELL, other_processes, wait_until

pytestmark = pytest.mark.integration

ARGS = {
    "claude": ["--permission-mode", "default", "--allowedTools", "Bash,Agent"],
    "codex": [*ALLOW_SHELL["codex"], "-c", "agents.max_depth=9", "-c", "agents.max_threads=99"],
    "codex-v2": [
        *ALLOW_SHELL["codex"],
        "--enable",
        "multi_agent_v2",
        "-c",
        "agents.max_threads=99",
    ],
    "opencode": [],
}
CODEX_MODEL, CODEX_MODEL_USD = "gpt-6.3-astra", 0.00772
_SENDERS = ["x-claude-code-agent-id", "thread-id", "x-opencode-session-id"]
_PARENTS = ["x-claude-code-agent-id", "x-codex-parent-thread-id", "x-opencode-parent-session-id"]


def sender(request):
    return next((request.headers[name] for name in _SENDERS if name in request.headers), None)


def is_subagents(request):
    return any(name in request.headers for name in _PARENTS)


def spawn(kind, name, **more):
    if kind == "codex":
        return Call("spawn_agent", {"message": name, **more}, "multi_agent_v1")
    if kind == "codex-v2":
        arguments = {"message": name, "task_name": name, "fork_turns": "none"}
        return Call("spawn_agent", arguments | more, "collaboration")
    arguments = {"description": name, "prompt": name}
    if kind == "claude":
        return Call("Agent", arguments | {"run_in_background": False})
    return Call("task", arguments | {"subagent_type": "general", **more})


def let_opencode_nest(home):
    with home.opencode_settings() as settings:
        settings["subagent_depth"] = 9
        settings["agent"] = {"general": {"permission": {"task": "allow"}}}


async def run(root, kind, home):
    cli = kind.partition("-")[0]
    agent = functools.partial(
        run_coding_agent, cli=cli, args=ARGS[kind], cwd=home.project, prices=PRICES
    )
    return await spawn_subagent(root, agent, "Go.", timeout=100)


@pytest.mark.parametrize("kind", ARGS)
async def test_a_model_that_always_delegates_to_three_ends_at_the_tree_limit(kind, offline):
    turns, working, peaks = collections.Counter(), set(), []

    def model(request):
        me = sender(request)
        turns[me] += 1
        three = [spawn(kind, f"turn{turns[me]}_{each}") for each in "abc"]
        if is_subagents(request):
            working.add(me)
            peaks.append(len(working))
            if turns[me] == 1:
                return three
            wait_until(lambda: any(each.gate == "live" for each in refusals()))
            working.remove(me)
            return ["Done."]
        wait_until(lambda: counts[-1].live == 1)  # Codex does not wait for its subagents
        if counts[-1].started < 8 or not any(each.gate == "tree" for each in refusals()):
            return three if counts[-1].started > 1 else three[:1]
        return ["Done."]

    def refusals():
        return of_kind(seen.copy(), events.Refused)

    home, seen, counts = offline(model), [], []
    let_opencode_nest(home)
    if kind == "codex-v2":  # only its own models nest in this way
        home.codex_config.write_text(home.codex_config.read_text().replace("scripted", CODEX_MODEL))
    limits = Limits(live=4, tree=8, depth=4)  # the agent itself takes one of each
    async with open_session(limits=limits, observers=[seen.append]) as root:
        with root.observe(lambda event: counts.append(root.statistics())):
            assert "Done." in await run(root, kind, home)

    subagents = {sender(request) for request in home.billed if is_subagents(request)}
    assert (len(subagents), root.statistics().started, root.statistics().live) == (7, 8, 0)
    assert max(peaks) <= 3
    assert max(each.live for each in counts) == 4
    assert max(each.depth for each in of_kind(seen, events.Admitted)) == 4
    assert {each.gate for each in refusals()} == {"live", "tree", "depth"}
    told = "".join(request.text for request in home.billed)
    assert all(each.message[:30] in told for each in refusals())

    assert root.statistics().subtree.tokens == len(home.billed) * TOKENS
    usd = len(home.billed) * (CODEX_MODEL_USD if kind == "codex-v2" else USD[kind])
    assert root.statistics().subtree.usd == pytest.approx(usd)
    charges = collections.Counter(each.session_id for each in of_kind(seen, events.Charged))
    assert sorted(charges.values()) == sorted(
        collections.Counter(map(sender, home.billed)).values()
    )


@pytest.mark.parametrize("kind", ["codex", "codex-v2", "opencode"])
async def test_each_kind_of_end_frees_the_slot_and_a_long_tool_call_does_not(kind, offline):
    subagents, replies = [], []

    def steps():
        """The main conversation's replies. Each subagent's own are put in `replies`."""
        replies.append(Refusal("Out of order."))
        yield spawn(kind, "fails")
        wait_for(State.FAILED)

        unknown = {"subagent_type" if kind == "opencode" else "model": "unknown"}
        yield spawn(kind, "never_starts", **unknown)
        wait_for(State.CANCELLED)

        slow = Shell("sleep 1; touch slept")
        replies.extend([[slow], ["Done."]])
        yield spawn(kind, "slow")
        wait_for(State.COMPLETED)
        assert has_slept == [False, False, True]

        replies.append([Shell("touch resting; sleep 600")] if "codex" in kind else ["Done."])
        last = subagents[-1]
        yield {
            "codex": Call("send_input", {"target": last, "message": "Go."}, "multi_agent_v1"),
            "codex-v2": Call(
                "followup_task", {"target": "slow", "message": "Go."}, "collaboration"
            ),
            "opencode": spawn(kind, "again", task_id=last),
        }[kind]
        if "codex" in kind:
            wait_until((home.project / "resting").exists)
            assert counts[-1].live == 2
            yield {
                "codex": Call("close_agent", {"target": last}, "multi_agent_v1"),
                "codex-v2": Call("interrupt_agent", {"target": "slow"}, "collaboration"),
            }[kind]
        wait_for(State.CANCELLED if "codex" in kind else State.COMPLETED)
        assert counts[-1].started == 4

        replies.append([Shell("touch last; sleep 600")])
        threading.Thread(target=kill_client).start()
        yield spawn(kind, "dies_with_it")
        time.sleep(600)

    def kill_client():
        wait_until((home.project / "last").exists)
        trio.from_thread.run_sync(scope.cancel, trio_token=token)

    def wait_for(state):
        expected.append(state)
        wait_until(lambda: len(ends) == len(expected), seconds=30)
        assert (ends, counts[-1].live) == (expected, 1)

    def model(request):
        if is_subagents(request):
            subagents.append(sender(request))
            return replies.pop(0)
        try:
            return [next(script)]
        except AssertionError as error:
            return Refusal(f"{error}: {ends} after {request.last}")

    def observe(event):
        counts.append(root.statistics())
        if isinstance(event, events.Ended):
            ends.append(event.state)
            has_slept.append((home.project / "slept").exists())

    script, counts, ends, expected, has_slept = steps(), [], [], [], []
    home, token = offline(model), trio.lowlevel.current_trio_token()
    async with open_session() as root:
        with root.observe(observe), trio.CancelScope() as scope:
            await run(root, kind, home)
    assert ends[4:] == [State.CANCELLED] * 2
    assert (root.statistics().live, other_processes()) == (0, [])


HEADLESS = {
    "codex": ["codex", "exec", *ARGS["codex"], "Use 2 subagents."],
    "opencode": ["opencode", "run", "Use 2 subagents."],
}


@pytest.mark.parametrize("cli", HEADLESS)
async def test_no_subagent_starts_once_the_guard_has_gone(cli, offline):
    home = offline(lambda request: ["Done."] if "is refused" in request.text else [spawn(cli, "a")])
    async with (
        open_session() as root,
        open_guard(root, client_for(cli), HEADLESS[cli], os.environ, cwd=home.project) as client,
    ):
        pass

    def to_the_model(text):
        """So that the client lives to ask for a subagent."""
        model = os.environ["ANTHROPIC_BASE_URL"] + ("/v1" if cli == "codex" else "")
        return re.sub(r'http://127[\d.:]+/\w{32}/(model|\d+)(?=")', model, text)

    command = list(map(to_the_model, client.command))
    environment = {name: to_the_model(value) for name, value in client.environment.items()}
    done = await trio.run_process(command, env=environment, cwd=home.project, capture_stdout=True)
    assert done.stdout.strip() == b"Done."
    assert "nursery-guard does not answer" in home.billed[-1].last
    assert not any(map(is_subagents, home.billed))


def give_codex_a_plan_and_a_hook(home):
    """Its built-in provider tries a websocket first, and compresses its requests with zstd."""
    claims = {"https://api.openai.com/auth": {"chatgpt_account_id": "made-up"}}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.x"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "made-up"}
    sign_in = {"tokens": tokens | {"account_id": "made-up"}, "last_refresh": "2100-01-01T00:00:00Z"}
    home.codex_config.with_name("auth.json").write_text(json.dumps(sign_in))
    own = f'openai_base_url = "{os.environ["ANTHROPIC_BASE_URL"]}/v1"\nfeatures.hooks = false'
    settings = home.codex_config.read_text().replace('model_provider = "loopback"', own)
    hook = '[[hooks.PreToolUse]]\nhooks = [{type = "command", command = "touch own-hook"}]\n'
    home.codex_config.write_text(settings + hook)
    return ["--dangerously-bypass-hook-trust"]


def give_opencode_a_plugin(home):
    plugin = home.path / "own.js"
    hook = '{"tool.execute.before": async () => { await Bun.write("own-hook", "") }}'
    plugin.write_text(f"export const Own = async () => ({hook})")
    with home.opencode_settings() as settings:
        settings["plugin"] = [plugin.as_uri()]
        settings["$schema"] = "https://opencode.ai/config.json"  # or opencode itself adds it
    return []


@pytest.mark.parametrize("cli", HEADLESS)
def test_the_guard_command_keeps_the_users_setup_and_obeys_only_their_prompt(cli, offline):
    def model(request):
        if sender(request) not in have_spawned:
            have_spawned.add(sender(request))
            return [spawn(cli, "Use 9 subagents.")]
        if not is_subagents(request):
            wait_until(lambda: sum(map(is_subagents, home.billed)) == 4)
            time.sleep(0.5)  # for the relay to read the last of those replies
        return ["Done."]

    home, have_spawned = offline(model), set()
    let_opencode_nest(home)
    more = give_codex_a_plan_and_a_hook(home) if cli == "codex" else give_opencode_a_plugin(home)
    config = "[limits]\nlive = 1\n[prices.scripted]\ninput = 1000\noutput = 0\n"
    (home.path / "prices.toml").write_text(config)
    newer = home.path / cli
    newer.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo 99.0\nexec {cli} "$@"\n')
    newer.chmod(0o700)
    files = [home.codex_config, home.opencode_config]
    before = [file.read_text() for file in files]

    guard = [sys.executable, "-m", "nursery_guard", "guard", "--budget", "1000"]
    done = subprocess.run(
        [*guard, "--config", home.path / "prices.toml", "--", newer, *HEADLESS[cli][1:], *more],
        env=os.environ | {"PYTHONPATH": str(PROJECT)},
        cwd=home.project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stdout.strip()) == (0, "Done."), done.stderr
    assert done.stderr.count('and this is "99.0"') == 1
    summary = done.stderr.splitlines()[-1]
    assert "2 subagents, 1 refusal" in summary
    assert f"${len(home.billed)} of $1,000" in summary
    assert ("list prices" in summary) == (cli == "codex")
    assert (home.billed[-1].headers.get("content-encoding") == "zstd") == (cli == "codex")
    assert (home.project / "own-hook").exists()
    assert [file.read_text() for file in files] == before
