"""`nursery-guard guard` around any program."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
import trio

from nursery_guard._programs.guard.foreground import PASSED_ON, run_in_foreground
from nursery_guard.events import Closed, Requested
from nursery_guard.trace import read_trace
from tests.metering.provider import PRICES, Provider

GUARD = [sys.executable, "-m", "nursery_guard", "guard"]
ASK = """
import json, os, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor

def ask(model):
    body = {"model": model, "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    try:
        urllib.request.urlopen(url, json.dumps(body).encode()).read()
    except urllib.error.HTTPError as error:
        print(error.code, json.load(error)["error"]["message"])

list(ThreadPoolExecutor(20).map(ask, sys.argv[1:]))
"""
LIST_PORTS = """
import contextlib, os, socket, sys
ports = []
for fd in range(3, 256):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as each:
        ports += [each.getsockname()] * (each.family == socket.AF_INET)
os.write(int(sys.argv[1]), str(ports).encode())
"""
LEAVE_ON_SIGNAL = """
import os, signal, time
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda number, frame: os._exit(7))
print("ready", flush=True)
time.sleep(60)
"""
COUNT_SIGNALS = """
import signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: got.append(number))
print("ready", sys.stdin.isatty(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(10 * len(got) + got[0])
"""


@pytest.fixture(autouse=True)
def _own_signal_handlers():
    """The guard expects its process to end, and leaves these signals ignored."""
    before = {name: signal.getsignal(getattr(signal, name)) for name in PASSED_ON}
    yield
    for name, handler in before.items():
        signal.signal(getattr(signal, name), handler)


@pytest.fixture
def provider(monkeypatch):
    provider = Provider(prices={**PRICES, "homemade": (1, 1)})
    with provider.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        yield provider


def asking(*models):
    return "--", sys.executable, "-IS", "-c", ASK, *models


def test_the_closing_line_and_the_trace_have_what_the_provider_billed(run, provider, tmp_path):
    status, _, err = run("guard", "--trace", tmp_path / "trace", *asking("gpt-4o", "gpt-4o"))
    assert status == 0
    assert err == f"nursery-guard: 2 requests, {provider.tokens} tokens, ${provider.usd:.4f}\n"
    requests = [each for each in read_trace(tmp_path / "trace") if isinstance(each, Requested)]
    assert sum(each.usd for each in requests) == pytest.approx(provider.usd)


def test_parallel_requests_keep_to_the_budget(run, provider):
    _, _, err = run("guard", "--budget", 0.005, *asking(*["gpt-4o"] * 12))
    assert 0.003 < provider.usd <= 0.005
    assert "refusals" in err
    assert "of $0.0050" in err


def test_two_runs_share_a_quota(run, provider, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text(f"[quota]\nusd = 0.003\nstore = '{tmp_path}/quota.db'\n")
    errors = [run("guard", "--config", config, *asking(*["gpt-4o"] * 4))[2] for _ in range(2)]
    assert 0.001 < provider.usd <= 0.003
    assert errors[1] == "nursery-guard: 4 refusals, no request fitted the budget\n"


def test_the_default_capacity_holds_up_no_request(run, provider):
    provider.delay = 0.3
    run("guard", *asking(*["gpt-4o"] * 8))
    assert provider.peak > 5


def test_a_capacity_in_the_config_holds_even_if_it_is_the_default(run, provider, tmp_path):
    (tmp_path / "c.toml").write_text("[capacity]\ndefault = 5\n")
    provider.delay = 0.3
    run("guard", "--config", tmp_path / "c.toml", *asking(*["gpt-4o"] * 8))
    assert provider.peak == 5


def test_a_config_without_a_capacity_holds_up_no_request(run, provider, tmp_path):
    (tmp_path / "c.toml").write_text("[limits]\ndepth = 2\n")
    provider.delay = 0.3
    run("guard", "--config", tmp_path / "c.toml", *asking(*["gpt-4o"] * 8))
    assert provider.peak > 5


def test_an_unknown_cost_is_not_shown_as_nothing(run, provider):
    _, _, err = run("guard", *asking("homemade"))
    assert "cost unknown for 1 request" in err
    assert "$" not in err


def test_a_config_gives_prices(run, provider, tmp_path):
    (tmp_path / "c.toml").write_text("[prices.homemade]\ninput = 1\noutput = 1\n")
    _, _, err = run("guard", "--config", tmp_path / "c.toml", *asking("homemade"))
    assert err.endswith(f"${provider.usd:.5f}\n")


def test_the_program_keeps_its_arguments_environment_and_status(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "kept")
    script = 'printf \'["%s", "%s", "%s"]\' "$MY_TOKEN" "$1" "$2" > "$0"; exit 7'
    status, _, err = run("guard", "sh", "-c", script, tmp_path / "out", "--", "--budget")
    assert status == 7
    assert json.loads((tmp_path / "out").read_text()) == ["kept", "--", "--budget"]
    assert err == "nursery-guard: no request came through the relay, so none was metered\n"


def test_the_program_inherits_the_files_that_the_guard_did_and_not_the_relays_port(run, tmp_path):
    with (tmp_path / "out").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        assert run("guard", sys.executable, "-IS", "-c", LIST_PORTS, file.fileno())[0] == 0
    assert (tmp_path / "out").read_text() == "[]"


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ([], 1, "name a program"),
        (["--", "no-such-program"], 127, "no-such-program: no such program"),
        (["--budget", "nan", "true"], 1, "--budget must be"),
        (["--budget=-1", "true"], 1, "--budget must be"),
        (["--live", "0", "true"], 1, "--live must be"),
        (["--live", "2", "true"], 0, "the subagents of true cannot be seen"),
    ],
)
def test_a_mistake_is_named(run, args, status, words):
    got, _, err = run("guard", *args)
    assert got == status
    assert words in err


@pytest.mark.integration
def test_a_program_that_a_signal_ends_ends_the_guard_alike():
    done = subprocess.run([*GUARD, "sh", "-c", "kill -TERM $$"], capture_output=True, text=True)
    assert done.returncode == -signal.SIGTERM
    assert "no request" in done.stderr


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_guard_reaches_the_program(number):
    command = [*GUARD, sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as guard:
        guard.stdout.readline()
        guard.send_signal(number)
        assert guard.wait() == 10 + number


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_signals_that_outlast_the_program_cost_no_status_trace_or_closing_line(number, tmp_path):
    command = [*GUARD, "--trace", tmp_path / "trace", "--", sys.executable, "-c", LEAVE_ON_SIGNAL]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams, start_new_session=True) as guard:
        guard.stdout.readline()
        while guard.poll() is None:
            guard.send_signal(number)
            time.sleep(0.002)
        assert (guard.returncode, b"no request" in guard.stderr.read()) == (7, True)
    assert isinstance(list(read_trace(tmp_path / "trace"))[-1], Closed)


def test_a_signal_that_comes_as_the_program_starts_reaches_it(monkeypatch):
    async def open_process(*args, real=trio.lowlevel.open_process, **options):
        signal.raise_signal(signal.SIGINT)
        return await real(*args, **options)

    monkeypatch.setattr(trio.lowlevel, "open_process", open_process)
    assert trio.run(run_in_foreground, ["sleep", "60"], os.environ) == -signal.SIGINT


def test_the_program_inherits_a_signal_that_is_ignored(run):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert run("guard", "sh", "-c", "kill -HUP $$; exit 3")[0] == 3


@pytest.mark.integration
def test_ctrl_c_at_the_terminal_reaches_the_program_once():
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *GUARD, sys.executable, "-c", COUNT_SIGNALS]
    with (
        open(ours, "r+b", buffering=0) as terminal,
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as guard,
    ):
        os.close(theirs)
        assert terminal.readline() == b"ready True\r\n"
        terminal.write(b"\x03")
        assert guard.wait() == 10 + signal.SIGINT


def test_a_journal_replays_a_program_and_the_closing_line_says_so(run, provider, tmp_path):
    journal = "--journal", tmp_path / "run.journal"
    assert run("guard", *journal, *asking("gpt-4o"))[0] == 0
    usd = provider.usd
    _, _, err = run("guard", *journal, *asking("gpt-4o", "gpt-4o"))
    assert err.endswith(f", ${2 * usd:.4f}, 1 request replayed and ${usd:.4f} paid\n")
    _, _, err = run("guard", *journal, "--offline", *asking("gpt-4o", "gpt-4o"))
    assert "2 requests replayed and $0" in err
    assert len(provider.bodies) == 2
