"""Small subagents, and the decorator that runs a test in several task orders."""

import functools
import gc
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import trio

from nursery_guard.testing import run_seeds

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
ORDERS = 8 if os.environ.get("NURSERY_GUARD_LONG") == "1" else 3


def scheduled(test=None, *, count=ORDERS):
    """Run an async test on a virtual clock, in `count` task orders, failing on a deadlock."""
    if test is None:
        return functools.partial(scheduled, count=count)

    @functools.wraps(test)
    def run(**fixtures):
        async def once():
            if "log" in fixtures:
                gc.collect(1)
                fixtures["log"].clear()
            await test(**fixtures)

        run_seeds(once, count=count)

    return run


async def sleep(session, seconds=1, value=None):
    await trio.sleep(seconds)
    return value


async def forever(session):
    await trio.sleep_forever()


async def fail(session, error, after=0):
    await trio.sleep(after)
    raise error


async def slow_cleanup(session, seconds):
    try:
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def cli(*args, **options):
    command = [sys.executable, "-m", "nursery_guard", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def doc_examples(page):
    """Each Python block's `code`, with the `output` in a text block straight after it.

    One that needs a server follows `<!-- run by tests/... -->`, and has that as `elsewhere`.
    """
    pattern = (
        r"(?:<!-- run by (?P<elsewhere>\S+) -->\n)?```python\n(?P<code>.*?)```\n"
        r"(?:\n```text\n(?P<output>.*?)```)?"
    )
    return list(re.finditer(pattern, page.read_text(encoding="utf-8"), re.DOTALL))


def output_after_ctrl_c(program, timeout):
    """Run a program, press Ctrl-C once it prints "ready", and return the rest of its output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-W", "error", "-c", program], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        return process.communicate(timeout=timeout)[0]
