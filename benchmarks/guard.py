"""What `nursery-guard guard` adds: to a program's start-up, and to each start of a subagent.

Start-up is the time until `true` has run and the guard has ended, beside Python importing trio. A
hook is timed from a program under the guard that posts Claude Code's or opencode's event, beside
such a post to a server that answers at once. The targets are 1 s and 20 ms.
"""

import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks._measure import medians, table, timed

ROUNDS = 7
STARTS = 100
GUARD = [sys.executable, "-m", "nursery_guard", "guard", "--"]


class Bare(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\n{}")


def post(url, **event):
    began, parts = time.perf_counter(), urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request("POST", parts.path, json.dumps({"session_id": "s", **event}).encode())
    assert connection.getresponse().read() in (b"{}", b'{"message": null}')
    connection.close()
    return time.perf_counter() - began


def time_hooks(url, starts):
    """The median seconds in which a start is decided. Each subagent ends before the next."""
    seconds = []
    for number in range(starts):
        call = {"tool_name": "Agent", "tool_use_id": f"call-{number}"}
        seconds.append(post(url, hook_event_name="PreToolUse", tool_input={"prompt": "Go"}, **call))
        result = {"agentId": f"agent-{number}", "status": "completed"}
        post(url, hook_event_name="PostToolUse", tool_response=result, **call)
    return statistics.median(seconds)


def play_claude_code(starts, flag, settings=None):
    if flag == "--settings":
        hooks = json.loads(Path(settings).read_text())["hooks"]
        print(time_hooks(hooks["PreToolUse"][0]["hooks"][0]["url"], starts))


def play_opencode(starts, flag):
    if flag == "--version":
        return
    [(_, options)] = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["plugin"]
    seconds = []
    for number in range(starts):
        call = {"callID": f"call-{number}", "sessionID": "s"}
        seconds.append(post(options["hook"], type="task", args={"prompt": "Go"}, **call))
        post(options["hook"], type="call", status="completed", **call)
    print(statistics.median(seconds))


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def main():
    cases = {
        "python -c 'import trio'": timed(run, sys.executable, "-c", "import trio"),
        "guard -- true": timed(run, *GUARD, "true"),
    }
    start_up = medians(cases, ROUNDS)

    with HTTPServer(("127.0.0.1", 0), Bare) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = {"a bare server": time_hooks(f"http://127.0.0.1:{server.server_port}/", STARTS)}
        server.shutdown()
        environment = {"HOME": folder, "PYTHONPATH": str(Path(__file__).parents[1])}
        for name, play in {"claude": "play_claude_code", "opencode": "play_opencode"}.items():
            (program := Path(folder, name)).write_text(
                f"#!{sys.executable}\nimport sys\nfrom benchmarks.guard import {play}\n"
                f"{play}({STARTS}, *sys.argv[1:3])\n"
            )
            program.chmod(0o700)
            seconds = run(*GUARD, program, "run", env=environment, cwd=folder)
            hook[f"the guard, for {name}"] = float(seconds)

    for title, seconds in {"Start-up": start_up, "A start's hook": hook}.items():
        peer = next(iter(seconds.values()))
        rows = [(name, f"{s * 1000:.1f} ms", f"{s / peer:.1f}x") for name, s in seconds.items()]
        table((title, "Time", "Ratio"), rows)
