"""The real command, with real agent processes. Each start of it takes seconds, so there are few."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import pytest
import trio
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from nursery_guard._app.cli import main
from nursery_guard._app.mcp.stdio import _claim
from nursery_guard.events import Ended
from nursery_guard.store import Store, project_name
from nursery_guard.testing import ScriptedModel
from nursery_guard.trace import read_trace
from tests.app.mcp.harness import MODES, NEW, OLD, URGENT, Person, id_in, job, text
from tests.helpers import PROJECT, of_kind
from tests.programs.commands.programs import is_alive, until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

AGENT = """
import os, signal, sys, time
prompt = sys.stdin.read()
if prompt == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
elif prompt != "hang":
    sys.exit(print("about", prompt))
print("half done by", os.getpid(), flush=True)
time.sleep(120)
"""
PRINTING = """
import atexit, sys
from nursery_guard._app.cli import main
atexit.register(print, "stray")
sys.exit(main())
"""


@pytest.fixture
def documented(tmp_path, capsys):
    """A server, as `--print-config` says to start it."""
    command = json.dumps([sys.executable, "-S", "-c", AGENT])
    config = tmp_path / "nursery-guard.toml"
    config.write_text(f"[agents.researcher]\naccess = ['read']\ncommand = {command}\n")
    options = ["--config", config, "--workspace", tmp_path, "--store", tmp_path / "store"]
    assert main(["mcp", *map(str, options), "--breadth", "1", "--print-config", "claude"]) == 0
    entry = json.loads(capsys.readouterr().out)["mcpServers"]["nursery-guard"]
    return StdioServerParameters(command=entry["command"], args=entry["args"])


def our_part(server):
    return server.args[server.args.index("mcp") :]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", project=project_name(tmp_path), session="mcp")


async def hanging_agents(store, count):
    """The delegation id and the process id of each, once its first output has been saved."""
    with trio.fail_after(60):
        while True:
            bodies = {d.id: store.read(d.id)[1] for d in store.list().delegations}
            found = [(id, re.match(r"half done by (\d+)\n", body)) for id, body in bodies.items()]
            if len(agents := [(id, int(match[1])) for id, match in found if match]) == count:
                return agents
            await trio.sleep(0.02)


def assert_stopped_and_kept(store, id, pid):
    record, body = store.read(id)
    assert (record.status, body.strip()) == ("cancelled", f"half done by {pid}")
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.integration
async def test_a_close_ends_the_tree_and_a_restart_finds_the_results(documented, store, tmp_path):
    @asynccontextmanager
    async def connect(protocol, cwd):
        documented.cwd, log = cwd, tmp_path / "stderr"
        with log.open("w") as errors:
            transport = stdio_client(documented, errlog=errors)
            async with Client(transport, mode=MODES[protocol], elicitation_callback=Person()) as it:
                assert it.protocol_version == protocol
                yield it.call_tool
        assert log.read_text() == ""

    documented.args += ["--trace", str(tmp_path / "trace")]
    async with connect(NEW, tmp_path) as call:
        done = id_in(await call("delegate", {"agent": "researcher", "prompt": "tides ☾"}))
        assert "about tides ☾" in text(await call("task_wait", {"task_id": done}))
        await call("delegate", {"agent": "researcher", "prompt": "hang"})
        [(cut, pid)] = await hanging_agents(store, 1)
        assert "about moons" in text(await call("task", job(f"{URGENT}moons", "researcher")))
    assert_stopped_and_kept(store, cut, pid)
    ends = [event.state for event in of_kind(read_trace(tmp_path / "trace"), Ended)]
    assert ends == ["completed", "completed", "cancelled"]

    async with connect(OLD, PROJECT) as call:
        listing = text(await call("delegation_list"))
        assert f"{done} [complete]" in listing
        assert f"{cut} [cancelled, unread]" in listing
        assert "about tides ☾" in text(await call("delegation_read", {"id": done}))
        assert "half done" in text(await call("delegation_read", {"id": cut}))


def request(id, method, **params):
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    message = {"jsonrpc": "2.0", "id": id, "method": method, "params": {**params, "_meta": meta}}
    return json.dumps(message).encode() + b"\n"


@asynccontextmanager
async def stuck_on_both_streams(args, prompt="hang", program=PRINTING):
    """A server with work under way, whose client neither reads nor writes any more."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    server = await trio.lowlevel.open_process([sys.executable, "-c", program, *args], **pipes)
    async with server.stdin, server.stdout, server.stderr:
        try:
            hang = {"agent": "researcher", "prompt": prompt}
            await server.stdin.send_all(b"\xff not JSON\n")
            await server.stdin.send_all(request(0, "tools/call", name="delegate", arguments=hang))
            for id in range(1, 41):  # more answers than a pipe holds
                await server.stdin.send_all(request(id, "tools/list"))
            yield server
        finally:
            server.kill()
            await server.wait()


@pytest.mark.integration
async def test_two_servers_share_a_session_and_end_on_sigterm_or_a_close(documented, store):
    async with (
        stuck_on_both_streams(our_part(documented)) as one,
        stuck_on_both_streams(our_part(documented)) as other,
    ):
        agents = await hanging_agents(store, 2)
        one.send_signal(signal.SIGTERM)
        await other.stdin.aclose()
        for server in one, other:
            with trio.fail_after(60):
                assert await server.wait() == 0
            *lines, _ = b"".join([chunk async for chunk in server.stdout]).split(b"\n")
            assert {json.loads(line)["jsonrpc"] for line in lines} == {"2.0"}
            assert (await server.stderr.receive_some()).endswith(b"stray\n")
    for agent in agents:
        assert_stopped_and_kept(store, *agent)


PATIENT = f"from nursery_guard._programs.commands import command; command.GRACE = 300\n{PRINTING}"


@pytest.mark.integration
async def test_ctrl_c_in_a_busy_server_cuts_the_grace_short_and_prints_no_traceback(
    documented, store
):
    async def keep_busy():
        with suppress(trio.BrokenResourceError):
            for id in itertools.count(100):
                await server.stdin.send_all(request(id, "tools/call", name="delegation_list"))

    async with (
        stuck_on_both_streams(our_part(documented), "deaf", PATIENT) as server,
        trio.open_nursery() as nursery,
    ):
        [agent] = await hanging_agents(store, 1)
        nursery.start_soon(keep_busy)
        await trio.sleep(0.05)
        with trio.fail_after(60):
            while server.poll() is None:
                server.send_signal(signal.SIGINT)
                await trio.sleep(0.02)
        errors = b"".join([chunk async for chunk in server.stderr])
    assert (server.returncode, b"Traceback" in errors) == (130, False)
    assert errors.endswith(b"nursery-guard: interrupted\nstray\n")
    assert_stopped_and_kept(store, *agent)


@pytest.mark.integration
@pytest.mark.parametrize("end", ["close", "term", "kill"])
async def test_no_end_of_the_server_waits_out_a_commands_usual_grace(documented, store, end):
    async with stuck_on_both_streams(our_part(documented), "deaf", PATIENT) as server:
        [(id, pid)] = await hanging_agents(store, 1)
        if end == "close":
            await server.stdin.aclose()
        else:
            server.send_signal({"term": signal.SIGTERM, "kill": signal.SIGKILL}[end])
        await until(lambda: server.poll() is not None and not is_alive(pid))
    assert store.read(id)[0].status == ("interrupted" if end == "kill" else "cancelled")


def test_a_trace_cannot_share_the_protocols_stream(documented, capsys):
    assert main([*our_part(documented), "--trace", "/dev/stdout"]) == 1
    assert "carries the protocol" in capsys.readouterr().err


def test_a_config_is_required(capsys):
    with pytest.raises(SystemExit):
        main(["mcp"])
    assert "required: --config" in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(documented, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert main(our_part(documented)) == 1
    assert 'pip install ".[mcp]"' in capsys.readouterr().err


@pytest.mark.integration
async def test_a_model_agent_serves_a_client(documented, tmp_path):
    (tmp_path / "nursery-guard.toml").write_text("[agents.thinker]\nmodel = 'm'\n")
    with ScriptedModel(["It is the moon."]).serve() as url:
        documented.args += ["--base-url", url]
        with (tmp_path / "stderr").open("w") as errors:
            async with Client(stdio_client(documented, errlog=errors), mode=MODES[NEW]) as client:
                result = await client.call_tool("task", job("Why tides?", "thinker"))
    assert "<task_result>It is the moon.<" in text(result)


def test_an_answer_never_lies_in_a_buffer_for_the_collector_to_flush():
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    stream = _claim(theirs, "w", instead=ours)
    try:
        stream.write("{}\n")
        assert os.read(ours, 9) == b"{}\n"
    finally:
        for fd in (ours, theirs, stream.fileno()):
            os.close(fd)
