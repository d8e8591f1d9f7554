"""How each is set up for a run. tests/real_clients has the runs themselves."""

import json
import os

import httpx2
import pytest

from nursery_guard import Budget, Limits, open_session
from nursery_guard._programs.client_settings import codex_upstream
from nursery_guard._programs.guard import GuardError, client_for, open_guard

OPENAI, CHATGPT = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
GATEWAY = "https://gateway.test:8443/v1"

ASKING = "Use 9 subagents."


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    for name in ("CODEX_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in [name for name in os.environ if name.startswith("OPENCODE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


def guarded(root, line, **environment):
    command = line.split()
    return open_guard(root, client_for(command[0]), command, environment, has_person=True)


@pytest.mark.parametrize(
    ("line", "environment", "named"),
    [
        ("opencode run --pure", {}, "--pure"),
        ("opencode run --attach=x", {}, "--attach"),
        ("opencode attach x", {}, "attach"),
        ("opencode", {"OPENCODE_PURE": "true"}, "OPENCODE_PURE"),
        ("codex --disable hooks", {}, "--disable hooks"),
        ("codex exec -c hooks.PreToolUse=[]", {}, "-c hooks.PreToolUse"),
        ("codex --remote x", {}, "--remote"),
        ("codex exec --cloud", {}, "--cloud"),
    ],
)
async def test_what_would_switch_the_guard_off_is_refused_by_name(line, environment, named):
    async with open_session() as root:
        with pytest.raises(GuardError, match=f"'s {named} would switch the guard off"):
            async with guarded(root, line, **environment):
                pass


@pytest.mark.parametrize(
    ("line", "settings", "sign_in", "upstream"),
    [
        ("codex", "", {"OPENAI_API_KEY": "made-up"}, OPENAI),
        ("codex", "", {"OPENAI_API_KEY": "made-up", "tokens": {"id_token": "x"}}, CHATGPT),
        ("codex", f'openai_base_url = "{GATEWAY}"', {}, GATEWAY),
        ("codex -c model_provider=g", f'model_providers.g.base_url = "{GATEWAY}"', {}, GATEWAY),
        ("codex exec --ignore-user-config", 'model_provider = "g"', {"tokens": {"a": 1}}, CHATGPT),
        ("codex", "", {}, None),
        ("codex", 'cli_auth_credentials_store = "keyring"', {"tokens": {"a": 1}}, None),
        ("codex", 'model_provider = "amazon-bedrock"', {}, None),
        ("codex --oss", "", {"OPENAI_API_KEY": "made-up"}, None),
    ],
)
async def test_codex_is_relayed_to_where_it_would_go_or_else_has_no_budget(
    line, settings, sign_in, upstream, tmp_path
):
    (tmp_path / "config.toml").write_text(settings)
    (tmp_path / "auth.json").write_text(json.dumps(sign_in))
    _, url = codex_upstream(line.split()[1:], {}) or (None, None)
    assert url == upstream
    if upstream is None:
        async with open_session(budget=Budget(usd=1)) as root:
            with pytest.raises(GuardError, match="cannot be relayed"):
                async with guarded(root, line):
                    pass


@pytest.mark.parametrize(
    ("before", "after"),
    [("codex", "exec -- -c"), ("codex -c a=1 exec -c features.hooks=false", "resume x")],
)
async def test_our_settings_for_codex_follow_the_users_last(before, after):
    async with open_session() as root, guarded(root, f"{before} {after}") as client:
        line = " ".join(client.command)
    assert line.startswith(f"{before} -c features.hooks=true")
    assert line.endswith(f"}} {after}")


async def test_a_subagent_that_ends_just_before_codex_exits_is_not_called_cancelled(tmp_path):
    transcript = tmp_path / "thread.jsonl"
    start = {"hook_event_name": "SubagentStart", "agent_id": "t", "turn_id": "1"}
    start["transcript_path"] = str(transcript)
    headers = {"thread-id": "t", "x-openai-subagent": "collab_spawn"}
    headers["x-codex-turn-metadata"] = '{"turn_id": "1"}'
    async with open_session() as root, guarded(root, "codex") as client:
        await client.pages()["hook"](json.dumps(start).encode())
        async with client.mirror.paying(*await client.sender(httpx2.Headers(headers))) as child:
            pass
        transcript.write_text('{"payload": {"type": "task_complete", "turn_id": "1"}}\n')
    assert child.state == "completed"


async def test_opencode_is_relayed_to_its_own_servers_and_refuses_others_under_a_budget(tmp_path):
    provider = {"a": {"options": {"baseURL": GATEWAY}}, "b": {"api": "{env:THERE}/v1"}}
    (tmp_path / "opencode.json").write_text(json.dumps({"provider": provider}))
    (tmp_path / "opencode").mkdir()
    (tmp_path / "opencode/models.json").write_text('{"c": {"api": "https://c.test/v1"}}')
    environment = {"THERE": "http://[::1]:9", "OPENCODE_CONFIG_CONTENT": '{plugin: ["own"]}'}
    unrelayed = {"type": "unrelayed", "host": "other.test", "session": "s", "parent": None}
    async with (
        open_session(budget=Budget(usd=1)) as root,
        guarded(root, "opencode", **environment) as client,
    ):
        answer = await client.pages()["hook"](json.dumps(unrelayed).encode())
    own, (_, options) = json.loads(client.environment["OPENCODE_CONFIG_CONTENT"])["plugin"]
    assert own == "own"
    assert {"https://gateway.test:8443", "http://[::1]:9", "https://c.test"} < {*options["relays"]}
    assert "other.test cannot be relayed" in json.loads(answer)["refusal"]


@pytest.mark.parametrize(
    ("at_terminal", "argument", "live"), [(True, "-", 9), (True, ASKING, 1), (False, "-", 1)]
)
async def test_a_flag_wins_over_a_prompt_that_came_with_it(
    at_terminal, argument, live, monkeypatch
):
    monkeypatch.setattr(os, "isatty", lambda fd: at_terminal)
    command, flagged = ["program", argument], {"has_person": True, "flagged_limits": ["live"]}
    async with (
        open_session(Limits(live=1, breadth=1)) as root,
        open_guard(root, client_for("program"), command, {}, **flagged) as client,
    ):
        client.raise_limits(ASKING)
    assert (root.limits.live, root.limits.breadth) == (live, 9)
