"""Claude Code under `nursery-guard guard`: headless, or in a terminal whose screen can be read."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
import traceback
from pathlib import Path

import pyte

from nursery_guard.events import Admitted, Ended, Refused
from nursery_guard.trace import read_trace
from tests.real_clients.model_apis import Call

PROJECT = Path(__file__).parents[2]
ALLOW = ["--permission-mode", "default", "--allowedTools", "Bash,Monitor,Workflow"]


def agent(job, *, background=True, reason=None, **more):
    prompt = f"JOB-{job}" if reason is None else f"Over-limit reason: {reason}\nJOB-{job}"
    arguments = {"description": job, "prompt": prompt, "run_in_background": background}
    return Call("Agent", arguments | more)


def job_of(request):
    """The job of the subagent that asks, or None for the main conversation."""
    found = re.search(r"JOB-([\w.]+)", json.dumps(request.turns[0]))
    return found and found[1]


def turn_of(request):
    return sum(turn["role"] == "assistant" for turn in request.turns)


def owning_up(model):
    """A script that fails says why as its answer. The client would otherwise retry for minutes."""

    def script(request):
        try:
            return model(request)
        except Exception:
            return [traceback.format_exc()]

    return script


def write_settings(home, settings):
    file = home.path / ".claude/settings.json"
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(settings))
    return file


def shell_hook(command, matcher=""):
    return [{"matcher": matcher, "hooks": [{"type": "command", "command": command}]}]


class Guarded:
    """One run, and what its trace has so far."""

    def __init__(self, home, *options):
        self.home, self.trace = home, home.path / "trace.jsonl"
        guard = [sys.executable, "-m", "nursery_guard", "guard", "--trace", self.trace]
        self.command = [*map(str, [*guard, *options]), "--", "claude"]
        self.place = {"cwd": home.project, "env": {**os.environ, "PYTHONPATH": str(PROJECT)}}

    @contextlib.contextmanager
    def start(self, *arguments):
        command, pipe = [*self.command, *ALLOW, *arguments, "-p", "Go"], subprocess.PIPE
        streams = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe}
        with subprocess.Popen(command, text=True, **streams, **self.place) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, *arguments):
        with self.start(*arguments) as process:
            out, err = process.communicate(timeout=120)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def events(self, kind):
        events = read_trace(self.trace) if self.trace.exists() else ()
        return [event for event in events if isinstance(event, kind)]

    def refusals(self):
        return [event.gate for event in self.events(Refused)]

    def runs(self):
        """Each run's name, with how it ended, or None while it holds its slot."""
        ends = {(each.session_id, each.run): each.state.value for each in self.events(Ended)}
        return {
            each.name + " again" * (each.run > 1): ends.get((each.session_id, each.run))
            for each in self.events(Admitted)
        }

    def holders(self):
        return {name for name, end in self.runs().items() if end is None}

    def wait_for_holders(self, *names):
        deadline = time.monotonic() + 45
        while not self.runs() or self.holders() != set(names):
            assert time.monotonic() < deadline, self.runs()
            time.sleep(0.2)

    @contextlib.contextmanager
    def terminal(self, *arguments):
        state = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [os.environ["ANTHROPIC_API_KEY"][-20:]]},
            "projects": {str(self.home.project): {"hasTrustDialogAccepted": True}},
        }
        (self.home.path / ".claude.json").write_text(json.dumps(state))
        ours, theirs = pty.openpty()
        terminal = Terminal(ours)
        self.place["env"]["TERM"] = "xterm-256color"
        command = ["setsid", "--ctty", *self.command, *ALLOW, *arguments]
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        with subprocess.Popen(command, **streams, **self.place) as terminal.process:
            os.close(theirs)
            try:
                yield terminal
            finally:
                terminal.process.terminate()
                with contextlib.closing(os.fdopen(ours)):
                    terminal.wait_for(lambda: terminal.process.poll() is not None)


class Terminal:
    def __init__(self, fd):
        self.fd, self.screen = fd, pyte.Screen(150, 60)
        self._stream = pyte.ByteStream(self.screen)
        self.resize(150)

    def resize(self, columns):
        self.screen.resize(60, columns)
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", 60, columns, 0, 0))

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def press(self, keys):
        os.write(self.fd, keys.encode())

    def answer(self, key, question="Do you want to proceed?"):
        """Claude Code ignores a key that comes just as its question does, so try until it goes."""
        self.wait_for(question)
        for _ in range(20):
            self.press(key)
            again = time.monotonic() + 3
            self.wait_for(lambda at=again: question not in self.text or time.monotonic() > at)
            if question not in self.text:
                return
        raise AssertionError(f"the question stays on this screen:\n{self.text}")

    def say(self, words):
        self.press(words)
        self.wait_for(words)
        self.press("\r")

    def wait_for(self, wanted, seconds=60):
        """Read until the screen has this text, or this function is true."""
        deadline = time.monotonic() + seconds
        while not (wanted() if callable(wanted) else wanted in self.text):
            assert time.monotonic() < deadline, f"no {wanted!r} on this screen:\n{self.text}"
            while select.select([self.fd], [], [], 0.05)[0]:
                try:
                    data = os.read(self.fd, 65536)
                except OSError:  # the program has gone
                    break
                # pyte would print the ends of these sequences, which set the keyboard's mode.
                self._stream.feed(re.sub(rb"\x1b\[[<>=][\d;]*[a-z]", b"", data))
