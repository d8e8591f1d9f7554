"""When a coding agent is read-only. tests/real_clients shows that the flags hold."""

import json

import pytest

from nursery_guard import open_session
from nursery_guard._util.read_only import undoing_argument
from nursery_guard.agents import Agent, Agents
from tests.programs.commands.programs import rows


@pytest.mark.parametrize(
    ("access", "tools"),
    [
        (set(), "Read,Grep,Glob"),
        ({"read"}, "Read,Grep,Glob"),
        ({"read", "network"}, "Read,Grep,Glob,WebFetch,WebSearch"),
        ({"write"}, None),
        ({"shell"}, None),
    ],
)
async def test_it_is_read_only_without_write_or_shell(access, tools, playing, tmp_path):
    agents = Agents([Agent("a", "", playing("claude", rows("claude", "first")), access=access)])
    async with open_session() as root:
        await agents.start(root, "a", "go")
    flags = (tmp_path / "args").read_text().partition("--include-partial-messages")[2].split()
    assert flags == (["--tools", tools, "--strict-mcp-config"] if tools else [])


async def test_codex_gets_no_flag_twice(playing, tmp_path):
    args = ["--sandbox", "read-only", "--ignore-rules"]
    async with open_session() as root:
        await playing("codex", rows("codex", "first"), args=args, read_only=True)(root, "go")
    given = (tmp_path / "args").read_text().split()
    assert [given.count(word) for word in (*args, 'approval_policy="never"')] == [1, 1, 1, 1]


async def test_opencode_keeps_the_users_own_inline_settings(playing, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"model": "a/b", "agent": {"mine": {}}}')
    then = 'echo "$OPENCODE_CONFIG_CONTENT" >content'
    async with open_session() as root:
        await playing("opencode", rows("opencode", "first"), then, read_only=True)(root, "go")
    content = json.loads((tmp_path / "content").read_text())
    assert (content["model"], [*content["agent"]]) == ("a/b", ["mine", "nursery-guard-read-only"])


async def test_an_undoing_argument_is_refused_before_the_start(playing, tmp_path):
    async with open_session() as root:
        with pytest.raises(ValueError, match="its --yolo would undo"):
            await playing("codex", [], args=["--yolo"], read_only=True)(root, "go")
    assert not (tmp_path / "args").exists()


@pytest.mark.parametrize(
    ("cli", "words", "option"),
    [
        ("claude", "--model opus --tools Read,Grep --permission-mode default", None),
        ("claude", "--tools Read Bash", "--tools"),
        ("claude", "--tools=default", "--tools"),
        ("claude", "--mcp-config servers.json", "--mcp-config"),
        ("claude", "--dangerously-skip-permissions", "--dangerously-skip-permissions"),
        ("codex", "--sandbox read-only -c model=x -c approval_policy='never'", None),
        ("codex", "timeout -s KILL 60 codex", None),
        ("codex", "--sandbox workspace-write", "--sandbox"),
        ("codex", "-sdanger-full-access", "-s"),
        ("codex", "-c approval_policy=on-request", "-c"),
        ("codex", '--config=sandbox_mode="workspace-write"', "--config"),
        ("codex", "-c mcp_servers.files.enabled=true", "-c"),
        ("opencode", "-m a/b --variant high", None),
        ("opencode", "--agent build", "--agent"),
        ("opencode", "--attach=http://localhost:4096", "--attach"),
    ],
)
def test_an_undoing_argument_is_found_in_each_spelling(cli, words, option):
    assert undoing_argument(cli, words.split()) == option
