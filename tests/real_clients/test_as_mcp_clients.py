"""Each program starts the server from the entry that `--print-config` prints for it."""

import json
import re
import subprocess
import time

import pytest

from nursery_guard import events
from nursery_guard.store import Store, project_name
from nursery_guard.trace import read_trace
from tests.helpers import cli as nursery_guard
from tests.helpers import of_kind
from tests.real_clients.model_apis import TOKENS, Guard
from tests.real_clients.sandbox import PROGRAMS, other_processes, wait_until

pytestmark = pytest.mark.integration
each_client = pytest.mark.parametrize("client", PROGRAMS)

APPROVE = 'default_tools_approval_mode = "approve"\n'
ARGUMENTS = {
    "claude": [
        *("--mcp-config", "mcp.json", "--permission-mode", "default"),
        *("--allowedTools", "mcp__nursery-guard"),
    ],
    "codex": ["--skip-git-repo-check"],
    "opencode": [],
}
SUBCOMMANDS = {"claude": "-p", "codex": "exec", "opencode": "run"}


def install(client, home, config, *options, edit=lambda entry: entry + APPROVE):
    """Put the printed entry in the client's settings. `edit` is for Codex's."""
    (home.project / "ng.toml").write_text(config)
    options = ["--config", "ng.toml", "--store", home.path / "store", *options]
    entry = nursery_guard("mcp", *options, "--print-config", client, cwd=home.project, check=True)
    if client == "claude":
        (home.project / "mcp.json").write_text(entry.stdout)
    elif client == "codex":
        # A busy machine can take this long to start the server. Claude Code has MCP_TIMEOUT.
        patient = entry.stdout.replace("startup_timeout_sec = 30", "startup_timeout_sec = 120")
        home.codex_config.write_text(home.codex_config.read_text() + edit(patient))
    else:
        with home.opencode_settings() as settings:
            settings.update(json.loads(entry.stdout))


def converse(client, home, prompt="Go."):
    command = [client, SUBCOMMANDS[client], *ARGUMENTS[client]]
    with (home.path / "log").open("w+") as log:  # a pipe would wait for the server too
        streams = {"input": prompt.encode(), "stdout": log, "stderr": log}
        status = subprocess.run(command, cwd=home.project, timeout=200, **streams).returncode
    assert status == 0, (home.path / "log").read_text()
    wait_until(lambda: not other_processes(), seconds=10)


class Steps:
    """A model that makes each call that the generator yields, and sends it what came back."""

    def __init__(self, steps):
        self._steps = steps()
        self._begun = False
        self.seen = []

    def __call__(self, request):
        if self._begun:
            self.seen.append(request.last.replace("\\", ""))
        self._begun = True
        try:
            return [self._steps.send(self.seen[-1] if self.seen else None)]
        except StopIteration:
            return ["Finished."]


def shell_agent(script):
    return f"[agents.a]\naccess = ['read']\ncommand = {json.dumps(['sh', '-c', script])}\n"


def task(prompt="p", **more):
    return Guard("task", {"description": "d", "prompt": prompt, "subagent_type": "a", **more})


def id_in(result):
    return re.search(r'(?:<task id="|<task-id>)([\w-]+)', result)[1]


@each_client
def test_a_slow_task_goes_on_in_its_slot_and_a_notice_comes_once(client, offline):
    def steps():
        slow = id_in((yield task()))
        yield task()
        (home.project / "go").touch()
        while "<task-notification>" not in (yield Guard("delegation_list")):
            time.sleep(0.3)
        yield Guard("delegation_list")
        yield Guard("task_wait", {"task_id": slow})

    model = Steps(steps)
    home = offline(model)
    agent = shell_agent("until [ -e go ]; do sleep 0.1; done; echo high tide")
    install(client, home, agent, "--reply-within", "1", "--breadth", "1")
    converse(client, home)
    assert 'state="running"' in model.seen[0]
    assert "Breadth limit reached" in model.seen[1]
    assert sum("<task-notification>" in result for result in model.seen) == 1
    assert "<task_result>high tide" in model.seen[-1]


@each_client
@pytest.mark.parametrize(
    ("lines", "filler"), [(3000, ""), (300, "潮" * 100)], ids=["short lines", "wide characters"]
)
def test_the_model_can_read_all_of_a_long_result(client, lines, filler, offline):
    def steps():
        page = yield task()
        id = id_in(page)
        while more := re.search(r"offset=(\d+)", page):
            page = yield Guard("delegation_read", {"id": id, "offset": int(more[1])})

    model = Steps(steps)
    home = offline(model)
    (home.project / "long").write_text("".join(f"L{n:04}{filler}\n" for n in range(lines)))
    install(client, home, shell_agent("cat long"))
    converse(client, home)
    assert len(set(re.findall(r"L\d{4}", "".join(model.seen)))) == lines


@each_client
def test_its_exit_ends_a_deaf_command_and_the_delegation_is_saved(client, offline):
    def steps():
        yield Guard("delegate", {"prompt": "p", "agent": "a"})
        wait_until((home.project / "spoken").exists)

    home = offline(Steps(steps))
    deaf = "trap '' TERM; echo first; sleep 0.2; echo second; touch spoken; setsid sleep 600 & wait"
    install(client, home, shell_agent(deaf), "--depth", "10")
    converse(client, home)
    store = Store(home.path / "store", project=project_name(home.project), session="mcp")
    [record] = store.list().delegations
    assert (record.status, store.read(record.id)[1].split()) == ("cancelled", ["first", "second"])
    assert "Traceback" not in (home.path / "log").read_text()


@pytest.mark.parametrize(
    ("client", "passes_depth"), [*((client, True) for client in PROGRAMS), ("codex", False)]
)
def test_a_program_that_is_its_own_subagent_stops_at_the_depth_and_is_charged(
    client, passes_depth, offline
):
    levels, results = [], {}

    def always_delegates(request):
        level = int(re.search(r"LEVEL(\d)", request.text)[1])
        if "I will hand this on" in request.text:
            results[level] = request.last
            return [f"Level {level} is done."]
        levels.append(level)
        if level == 4:
            return ["That is deep enough."]
        return ["I will hand this on.", task(f"LEVEL{level + 1}")]

    def edit(entry):
        return (entry if passes_depth else entry.replace("NURSERY_GUARD", "ANOTHER")) + APPROVE

    home = offline(always_delegates)
    config = f"[limits]\ndepth = 2\n[agents.a]\ncli = '{client}'\nargs = {ARGUMENTS[client]}\n"
    config += "access = ['shell']\n"  # a read-only agent has no MCP servers
    trace = home.path / "trace"
    install(client, home, config, "--trace", trace, "--trace-append", edit=edit)
    converse(client, home, "LEVEL1")
    assert levels == [1, 2]
    assert "Level 2 is done." in results[1]
    titles = client == "opencode"
    charges = of_kind(read_trace(trace), events.Charged)
    assert sum(charge.tokens for charge in charges) == (2 + titles) * TOKENS


def test_codex_calls_the_read_only_tools_without_approval_and_no_others(offline):
    def steps():
        yield Guard("delegation_list")
        yield task()

    model = Steps(steps)
    home = offline(model)
    install("codex", home, shell_agent("touch ran"), edit=str)
    converse("codex", home)
    assert "There are no delegations" in model.seen[0]
    assert (len(model.seen), (home.project / "ran").exists()) == (2, False)


def test_a_task_that_outlasts_codexs_timeout_leaves_its_id_and_its_work(offline):
    def steps():
        yield task()
        time.sleep(0.5)
        yield Guard("delegation_list")

    def impatient(entry):
        return re.sub(r"tool_timeout_sec = \d+", "tool_timeout_sec = 3", entry) + APPROVE

    model = Steps(steps)
    home = offline(model)
    install("codex", home, shell_agent("echo half-way; sleep 600"), edit=impatient)
    converse("codex", home)
    assert id_in(model.seen[1]).startswith("task-")
    assert "<partial>half-way" in model.seen[1]
