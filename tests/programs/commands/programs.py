"""Real processes on the real clock. No test asserts how long something took."""

import functools
import json
import os
import sys
from pathlib import Path

import pytest
import trio

from nursery_guard import (
    open_session,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._programs.commands import command as _command
from nursery_guard.commands import run_command
from nursery_guard.config import Price

PRICES = {"acme/m": Price(input=1, output=4, cached_input=0.5)}
STREAMS = Path(__file__).with_name("streams")
VARIABLE = "NURSERY_GUARD_DEPTH_LEFT"
STUBBORN = "(trap '' TERM; exec sh -c 'echo $$; exec sleep 300') &"
"""Starts a grandchild that ignores TERM, and then prints its pid."""
GRACES = _command.GRACE, _command.GRACE_PER_LEVEL
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process controls")


def sh(script):
    return ["sh", "-c", script]


def python(code):
    return [sys.executable, "-c", code]


async def run(command, prompt="", *, observers=(), **options):
    with trio.fail_after(60):
        async with open_session(observers=observers) as root:
            agent = functools.partial(run_command, command=command, **options)
            return await spawn_subagent(root, agent, prompt)


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


async def speaking(root, command):
    """Start it, and wait for its first line."""
    child = start_subagent(root, run_command, "", command)
    await until(lambda: "\n" in (child.partial or ""))
    return child


def is_alive(pid):
    """A zombie is not."""
    try:
        os.kill(int(pid), 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{int(pid)}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


def rows(cli, name):
    return [json.loads(row) for row in (STREAMS / f"{cli}-{name}.jsonl").read_text().splitlines()]


def codex_says(text):
    item = {"type": "agent_message", "text": text}
    return [{"type": "item.completed", "item": item}, {"type": "turn.completed"}]


def own_arguments(folder):
    """What the program of the `playing` fixture was given, without the guard's settings."""
    words = (folder / "args").read_text().splitlines()
    added = ("features.hooks", "hooks.", "openai_base_url", "model_providers.")
    for index in reversed(range(1, len(words))):
        if words[index].startswith(added) or words[index].endswith("/settings.json"):
            words[index - 1 : index + 1] = ["", ""]
    return " ".join(filter(None, words))
