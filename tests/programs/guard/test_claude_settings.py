import json
import subprocess

import httpx2
import pytest
import trio

from nursery_guard import Budget, open_session
from nursery_guard._programs.guard import GuardError, claude_settings, client_for, open_guard


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the client, and the settings that it would be started with."""
    monkeypatch.setattr(claude_settings, "MANAGED_FOLDERS", [tmp_path / "managed"])

    async def start(*arguments, files=(), budget=None, **variables):
        for name, settings in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(json.dumps(settings), encoding="utf-8-sig")
        command, environment = ["claude", *arguments], {"HOME": str(tmp_path), **variables}
        where = {"cwd": tmp_path / "project", "has_person": True}
        async with (
            open_session(budget=budget) as root,
            open_guard(root, client_for("/bin/claude"), command, environment, **where) as client,
        ):
            settings = json.loads(await trio.Path(client.command[2]).read_text())
            hook = settings["hooks"]["PreToolUse"][-1]["hooks"][0]["url"]
            async with httpx2.AsyncClient(trust_env=False) as http:
                without_secret = httpx2.URL(hook).copy_with(path="/guess/hook")
                assert (await http.post(without_secret, json={})).status_code == 403
            return client, settings

    return start


def base_url(url):
    return {"env": {"ANTHROPIC_BASE_URL": url}}


@pytest.mark.parametrize(
    ("arguments", "options", "name"),
    [
        (["--bare"], {}, "--bare"),
        (["-p", "--safe-mode"], {}, "--safe-mode"),
        (["--bg"], {}, "--bg"),
        (['--settings={"disableAllHooks": true}'], {}, "disableAllHooks"),
        (["--settings", "missing.json"], {}, "--settings"),
        ([], {"CLAUDE_CODE_SIMPLE": "1"}, "CLAUDE_CODE_SIMPLE"),
        ([], {"files": {".claude/settings.json": {"disableAllHooks": True}}}, "disableAllHooks"),
        (
            [],
            {"files": {"managed/managed-settings.json": {"allowManagedHooksOnly": True}}},
            "allowManagedHooksOnly",
        ),
        ([], {"CLAUDE_CODE_USE_BEDROCK": "1", "budget": Budget(5)}, "--budget"),
        ([], {"files": {"project/.claude/settings.json": base_url("http://a.test")}}, "trust"),
    ],
)
async def test_what_would_switch_the_guard_off_is_refused_by_name(start, arguments, options, name):
    with pytest.raises(GuardError, match=name):
        await start(*arguments, **options)


async def test_the_persons_settings_flag_is_merged_with_ours(start):
    theirs = {"model": "m", "env": {"A": "b"}, "hooks": {"Stop": [{"hooks": []}]}}
    arguments = "--settings", "mine.json", "-p", "--", "--bare"
    client, settings = await start(*arguments, files={"project/mine.json": theirs})
    assert client.command[3:] == ["-p", "--", "--bare"]
    assert (settings["model"], settings["env"]["A"]) == ("m", "b")
    assert [len(each["hooks"]) for each in settings["hooks"]["Stop"]] == [0, 1]
    assert "statusLine" not in settings


@pytest.mark.parametrize(
    ("sources", "url"),
    [("user,project,local", "local"), ("user,project", "project"), ("user", "user"), ("", "own")],
)
async def test_requests_go_on_to_the_base_url_that_claude_code_would_use(start, sources, url):
    files = {
        ".claude/settings.json": base_url("http://user.test"),
        "project/.claude/settings.json": base_url("http://project.test"),
        "project/.claude/settings.local.json": base_url("http://local.test"),
    }
    arguments = "-p", "--setting-sources", sources
    client, _ = await start(*arguments, files=files, ANTHROPIC_BASE_URL="http://own.test")
    assert client._settings.variables["ANTHROPIC_BASE_URL"] == f"http://{url}.test"


async def test_the_local_settings_at_the_top_of_the_repository_count(start):
    files = {".git": "", ".claude/settings.local.json": base_url("http://top.test")}
    client, _ = await start("-p", files=files)
    assert client._settings.variables["ANTHROPIC_BASE_URL"] == "http://top.test"


def test_the_status_line_follows_the_persons_own_which_still_gets_its_input(tmp_path):
    own = {"statusLine": {"command": 'cat; echo " it\'s $((1 + 1))" # a comment', "padding": 2}}
    arguments, environment = ["--settings", json.dumps(own)], {"HOME": str(tmp_path)}
    (file := tmp_path / "a status").write_text("ours")
    line = claude_settings.read_settings(arguments, environment, tmp_path).status_line(file)
    shown = subprocess.check_output(line["command"], shell=True, input="input", text=True)
    assert (shown, line["padding"]) == ("input it's 2\nours", 2)
