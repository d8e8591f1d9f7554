import json
import sys
import tomllib
from pathlib import Path

import pytest

from nursery_guard._app.cli import main
from nursery_guard._app.cli.client_entries import REPLY_WITHIN

CONFIG = """
[agents.a]
cli = "codex"
[providers.acme]
base_url = "http://127.0.0.1:1/v1"
api_key_env = "ACME_TOKEN"
"""


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    folder = tmp_path / 'a "café" \\ 🌊'
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("ng.toml").write_text(CONFIG)

    def entry(client, *options):
        assert main(["mcp", "--config", "ng.toml", *options, "--print-config", client]) == 0
        text = capsys.readouterr().out
        if client == "codex":
            return tomllib.loads(text)["mcp_servers"]["nursery-guard"]
        return json.loads(text)[{"claude": "mcpServers"}.get(client, "mcp")]["nursery-guard"]

    return entry


@pytest.mark.parametrize("client", REPLY_WITHIN)
def test_an_entry_has_every_option_with_whole_paths(client, printed):
    Path("b.md").write_text("---\ndescription: B\n---\nBe brief.")
    Path("trace").write_text("an earlier run")
    options = ["--agents", "b.md", "--model", "acme/m", "--depth", "2", "--store", "kept"]
    entry = printed(client, *options, "--trace", "trace", "--trace-content")
    words = entry["command"] if client == "opencode" else [entry["command"], *entry["args"]]
    assert words[:5] == [sys.executable, "-P", "-m", "nursery_guard", "mcp"]
    words.remove("--trace-content")
    here = Path.cwd()
    assert dict(zip(words[5::2], words[6::2], strict=True)) == {
        "--config": str(here / "ng.toml"),
        "--agents": str(here / "b.md"),
        "--workspace": str(here),
        "--store": str(here / "kept"),
        "--trace": str(here / "trace"),
        "--model": "acme/m",
        "--depth": "2",
        "--session": "mcp",
        "--reply-within": str(REPLY_WITHIN[client]),
    }
    assert Path("trace").read_text() == "an earlier run"


def test_codex_is_told_the_names_of_the_variables_and_is_given_no_approval(printed, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "sk-0123456789abcdef")
    monkeypatch.setenv("DIARY_PASSWORD", "hunter2")
    entry = printed("codex")
    assert {"NURSERY_GUARD_DEPTH_LEFT", "ACME_TOKEN", "OTHER_API_KEY"} <= set(entry["env_vars"])
    assert "DIARY_PASSWORD" not in entry["env_vars"]
    assert "sk-0123" not in str(entry)
    assert "default_tools_approval_mode" not in entry


def test_codex_passes_on_what_the_agents_need(printed, monkeypatch):
    monkeypatch.setenv("ZETA_TOKEN", "made-up-for-tests")
    Path("ng.toml").write_text("""\
[agents.a]
cli = "codex"
args = ["-c", "model_provider=zeta", "-c", "model_providers.zeta.env_key=ZETA_TOKEN"]
env = ["GITHUB_TOKEN"]
""")
    options = ["--base-url", "http://127.0.0.1:1/v1", "--api-key-env", "LOCAL_TOKEN"]
    names = printed("codex", *options)["env_vars"]
    assert {"ZETA_TOKEN", "GITHUB_TOKEN", "LOCAL_TOKEN"} <= set(names)


def test_codex_waits_for_longer_than_the_server_takes_to_reply(printed):
    entry = printed("codex", "--reply-within", "600")
    assert (entry["args"][-2:], entry["tool_timeout_sec"]) == (["--reply-within", "600"], 660)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        (["--reply-within", "0"], "--reply-within must be"),
        (["--reply-within", "nan"], "--reply-within must be"),
        (["--workspace", "nowhere"], "nowhere"),
    ],
)
def test_no_entry_is_printed_for_a_server_that_could_not_start(options, fault, printed, capsys):
    assert main(["mcp", "--config", "ng.toml", *options, "--print-config", "claude"]) == 1
    out, errors = capsys.readouterr()
    assert (out, fault in errors) == ("", True)
