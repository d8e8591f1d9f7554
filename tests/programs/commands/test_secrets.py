"""Which variables a program inherits."""

import json
import os

import pytest

from nursery_guard import open_session
from tests.programs.commands.programs import rows, run, sh

SECRETS = {
    *("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN"),
    *("CODEX_API_KEY", "OPENAI_API_KEY", "ACME_TOKEN", "OTHER_TOKEN", "GROQ_API_KEY"),
}


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    for name in set(os.environ) - {"PATH"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in SECRETS:
        monkeypatch.setenv(name, f"made-up-{len(name)}-for-tests")


async def test_a_command_inherits_only_the_secrets_that_are_named(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://app:made-up@localhost/app")
    monkeypatch.setenv("ACME_LOGIN", "made-up-for-acme")
    monkeypatch.setenv("COLOUR", "blue")
    options = {"env": ["GITHUB_TOKEN", "NOT_SET"], "api_key_envs": iter(["ACME_LOGIN"])}
    seen = dict(line.split("=", 1) for line in (await run(sh("env"), **options)).splitlines())
    assert seen.keys() & {*SECRETS, "DATABASE_URL", "ACME_LOGIN", "NOT_SET"} == {"GITHUB_TOKEN"}
    assert (seen["COLOUR"], seen["GITHUB_TOKEN"]) == ("blue", "[API key]")


@pytest.mark.parametrize("env", ["GITHUB_TOKEN", {"A": "b"}, ["A=b"], [1]])
async def test_env_takes_only_a_list_of_names(env):
    with pytest.raises(TypeError, match="list of the names"):
        await run(["true"], env=env)


CODEX = {
    ".codex/config.toml": """\
model_provider = "acme"
model_providers.acme.env_key = "ACME_TOKEN"
model_providers.other.env_http_headers.X-Key = "OTHER_TOKEN"
""",
    ".codex/work.config.toml": 'model_provider = "other"',
}
OPENCODE = {
    ".config/opencode/opencode.jsonc": """{ // with a comment
        "provider": {"acme": {"options": {"apiKey": "{env:ACME_TOKEN}"}}},
        "mcp": {"other": {"headers": {"X-Key": "{env:OTHER_TOKEN}"}}},
    }""",
    "opencode.json": json.dumps({"model": "acme/m"}),
}


@pytest.mark.parametrize(
    ("cli", "files", "args", "passed_on"),
    [
        ("claude", {}, [], {"ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"}),
        ("codex", {}, [], {"CODEX_API_KEY", "OPENAI_API_KEY"}),
        ("codex", {".codex/config.toml": "not TOML"}, [], {"CODEX_API_KEY", "OPENAI_API_KEY"}),
        ("codex", CODEX, [], {"ACME_TOKEN"}),
        ("codex", CODEX, ["--profile=work"], {"OTHER_TOKEN"}),
        ("codex", CODEX, ["-c", "model_provider=other"], {"OTHER_TOKEN"}),
        ("opencode", {}, [], {"ANTHROPIC_API_KEY", "OPENAI_API_KEY"}),
        ("opencode", OPENCODE, [], {"ACME_TOKEN"}),
        ("opencode", OPENCODE, ["-m", "groq/m"], {"GROQ_API_KEY"}),
    ],
)
async def test_a_coding_agent_gets_what_it_signs_in_with(
    cli, files, args, passed_on, playing, tmp_path
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    agent = playing(cli, rows(cli, "first"), "env >env", args=args, env=["GITHUB_TOKEN"])
    async with open_session() as root:
        await agent(root, "go")
    seen = {line.partition("=")[0] for line in (tmp_path / "env").read_text().splitlines()}
    assert seen & SECRETS == {*passed_on, "GITHUB_TOKEN"}
