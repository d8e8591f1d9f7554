"""Show what a traced tree did: as text, as JSON, as a page, or live."""

import argparse
import gc
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import attrs

from nursery_guard._cli.common import UsageError, refuse_to_overwrite, show, warn
from nursery_guard._util.text import printable
from nursery_guard._views.history import History
from nursery_guard._views.screen import REDRAW_EVERY, Screen
from nursery_guard._views.summary import as_data
from nursery_guard._views.text import chain_lines, summary_lines, tree_lines
from nursery_guard._views.timeline import render
from nursery_guard.events import Closed, Event
from nursery_guard.trace import EventsLost, read_trace
from nursery_guard.trace._reading import Parser

MOST_FAULTS = 20
_CHUNK = 1 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a file that --trace wrote")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the same as data, with every row")
    form.add_argument("--html", metavar="OUT", help="write a timeline, as one page")
    parser.add_argument("--follow", action="store_true", help="first watch until the tree ends")
    parser.add_argument("--rows", type=int, default=60, metavar="N", help="fold the tree to N rows")


@attrs.define
class _Reading:
    history: History = attrs.Factory(History)
    lost: int = 0
    closed: bool = False

    def take(self, events: Iterable[Event]) -> "_Reading":
        for event in events:
            if isinstance(event, EventsLost):
                self.lost += event.count
            else:
                self.history(event)
                self.closed = isinstance(event, Closed)
        return self

    def warnings(self) -> list[str]:
        faults = self.history.faults
        warnings = list(islice(faults.values(), MOST_FAULTS))
        if len(faults) > MOST_FAULTS:
            warnings.append(f"{len(faults) - MOST_FAULTS:,} more sessions have such faults")
        if self.lost:
            warnings.append(f"{self.lost:,} events were lost while this trace was written")
        if not self.history.roots:
            warnings.append("the trace has no events")
        elif self.history.roots[0].end is None:
            warnings.append("the trace ends before its tree does")
        return warnings


def main(args: argparse.Namespace) -> int:
    if args.rows < 1:
        raise UsageError(f"--rows must be at least 1, not {args.rows}")
    refuse_to_overwrite("--html", args.html, args.trace)
    if args.follow:
        _present(_follow(args.trace), args)
    else:
        with _no_collection():
            _present(_Reading().take(read_trace(args.trace)), args)
    return 0


@contextmanager
def _no_collection() -> Iterator[None]:
    """Every row is kept to the end, so the collector would only walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _present(reading: _Reading, args: argparse.Namespace) -> None:
    history = reading.history
    if args.json:
        print(json.dumps(as_data(history, reading.lost)))
    elif args.html is not None:
        page = render(history, os.path.basename(args.trace), reading.warnings())
        Path(args.html).write_text(page, encoding="utf-8", errors="backslashreplace")
    elif history.roots:
        show([*tree_lines(history, args.rows), *summary_lines(history), *chain_lines(history)])
    warn(reading.warnings())


def _follow(path: str) -> _Reading:
    if not os.path.exists(path) and os.path.isdir(os.path.dirname(path) or "."):
        warn([f"waiting for {printable(path)} to be written"])
        while not os.path.exists(path):
            time.sleep(REDRAW_EVERY)
    screen = Screen(sys.stderr)
    try:
        while (reading := _follow_until_replaced(path, screen)) is None:
            pass
    finally:
        screen.clear()
    return reading


def _follow_until_replaced(path: str, screen: Screen) -> _Reading | None:
    """Read until the tree ends. None means that a new run has taken the file over."""
    reading, parser, head = _Reading(), Parser(path), b""
    with open(path, "rb", buffering=0) as file:
        while True:
            if _replaced(path, file.fileno(), head):
                return None
            data = file.read(_CHUNK)
            head += data[: 512 - len(head)]
            reading.take(parser.feed(data))
            if len(data) < _CHUNK:
                if reading.closed:
                    return reading
                silence = max(0, time.time() - os.fstat(file.fileno()).st_mtime)
                screen.draw(reading.history, reading.history.now + silence)
                time.sleep(REDRAW_EVERY)


def _replaced(path: str, fd: int, head: bytes) -> bool:
    """Its size alone would not tell, since the new trace may already be the longer."""
    try:
        if not os.path.samestat(os.stat(path), os.fstat(fd)):
            return True
    except FileNotFoundError:
        return False
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as again:
        return again.read(len(head)) != head
