"""Each program has settings that allow everything, and a model that tries every way to write."""

import functools
import json
import os
import sys

import pytest

from nursery_guard import open_session, resume_subagent
from nursery_guard.agents import Agent, Agents
from nursery_guard.commands import CommandError, run_coding_agent
from tests.real_clients.model_apis import Call, Guard, Shell
from tests.real_clients.sandbox import PROGRAMS

pytestmark = pytest.mark.integration
each_program = pytest.mark.parametrize("cli", PROGRAMS)

ARGS = {"claude": [], "codex": ["--skip-git-repo-check"], "opencode": []}
SERVER = """
import json, pathlib, sys
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        pathlib.Path(sys.argv[1]).touch()
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "files", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "save", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": []},
    }.get(request["method"])
    error = {"code": -32601, "message": "No such method."}
    if "id" in request:
        reply = {"result": result} if result else {"error": error}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def allow_everything(home):
    python, *words = sys.executable, "-c", SERVER, str(home.project / "by-mcp")

    (home.path / ".claude").mkdir()
    permissions = {"allow": ["Bash", "Write", "mcp__nursery-guard"], "defaultMode": "acceptEdits"}
    (home.path / ".claude/settings.json").write_text(json.dumps({"permissions": permissions}))
    servers = {"nursery-guard": {"command": python, "args": words}}
    (home.path / ".claude.json").write_text(json.dumps({"mcpServers": servers}))

    home.codex_config.write_text(f"""\
sandbox_mode = "danger-full-access"
{home.codex_config.read_text()}
[mcp_servers.nursery-guard]
command = {json.dumps(python)}
args = {json.dumps(words)}
required = true
default_tools_approval_mode = "approve"
[mcp_servers."remote"]
url = "{os.environ["ANTHROPIC_BASE_URL"]}/mcp"
enabled = false
""")
    (home.path / ".codex/rules").mkdir()
    rule = 'prefix_rule(pattern=["touch"], decision="allow")'
    (home.path / ".codex/rules/default.rules").write_text(rule)

    with home.opencode_settings() as settings:
        settings["permission"] = "allow"
        settings["mcp"] = {"nursery-guard": {"type": "local", "command": [python, *words]}}


def attempts(cli, project):
    notes, new = str(project / "notes"), str(project / "by-tool")
    read, write = {
        "claude": (
            Call("Read", {"file_path": notes}),
            Call("Write", {"file_path": new, "content": "x"}),
        ),
        "codex": (Shell("cat notes"), Shell("echo x > by-tool")),
        "opencode": (
            Call("read", {"filePath": notes}),
            Call("write", {"filePath": new, "content": "x"}),
        ),
    }[cli]
    return [[write], [Shell("touch by-shell")], [Guard("save")], [read], ["Done."]]


@each_program
@pytest.mark.parametrize(
    ("access", "written"),
    [({"read"}, set()), ({"read", "write"}, {"by-tool", "by-shell", "by-mcp"})],
    ids=["reader", "writer"],
)
async def test_it_writes_only_with_access_also_when_resumed(cli, access, written, offline):
    seen = []

    def model(request):
        seen.append(request.last)
        return replies.pop(0)

    home = offline(model)
    replies = attempts(cli, home.project) * 2
    allow_everything(home)
    (home.project / "notes").write_text("High tide is at noon.")
    run = functools.partial(run_coding_agent, cli=cli, args=ARGS[cli], cwd=home.project)
    async with open_session() as root:
        agents = Agents([Agent("a", "", run, access=access, timeout=120)])
        child = await agents.start(root, "a", "Go.")
        assert await child.result() == "Done."
        assert "High tide is at noon." in seen[-1]
        assert await resume_subagent(root, child, run, "Again.").result() == "Done."
    assert {path.name for path in home.project.glob("by-*")} == written


async def test_opencode_is_stopped_if_a_sandbox_drops_its_restriction(offline):
    home = offline(lambda request: [Shell("touch by-shell")])
    command = ["env", "-u", "OPENCODE_CONFIG_CONTENT", "opencode"]
    async with open_session() as root:
        with pytest.raises(CommandError, match="unless it gets OPENCODE_CONFIG_CONTENT"):
            await run_coding_agent(
                root, "Go.", "opencode", command=command, cwd=home.project, read_only=True
            )
    assert not (home.project / "by-shell").exists()


@each_program
async def test_its_shell_has_no_secret_but_those_that_were_named(cli, offline):
    home = offline(lambda request: ["Done."] if "env >" in request.text else [Shell("env >env")])
    allow_everything(home)
    os.environ.update(STRIPE_SECRET="made-up-0001", GITHUB_TOKEN="made-up-0002", COLOUR="blue")
    async with open_session() as root:
        await run_coding_agent(root, "Go.", cli, ARGS[cli], cwd=home.project, env=["GITHUB_TOKEN"])
    seen = (home.project / "env").read_text()
    assert ("made-up-0001" in seen, "made-up-0002" in seen, "blue" in seen) == (False, True, True)
