"""Show what traced trees did: as text, as JSON, as a page, or live."""

import argparse
import contextlib
import functools
import gc
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence

from nursery_guard._app.cli.common import UsageError, refuse_to_overwrite, show, warn
from nursery_guard._observe.trace import Parser, read_rows
from nursery_guard._observe.views import (
    REDRAW_EVERY,
    History,
    Screen,
    TracedTrees,
    add_conversations,
    as_data,
    render,
    report_lines,
)
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import printable
from nursery_guard.journal import read_journal

_CHUNK = 1 << 20
_PRIVATE = 0o600
_LAST_LOOKS = 5
"""How often an ended run is looked at again, since a sweep has no tree between two items."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="+", metavar="TRACE", help="a file that --trace wrote")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the same as data, with every row")
    form.add_argument("--html", metavar="OUT", help="write a timeline, as one page")
    parser.add_argument("--journal", metavar="FILE", help="take prompts and replies from there")
    parser.add_argument("--follow", action="store_true", help="first watch until the tree ends")
    parser.add_argument("--rows", type=int, default=60, metavar="N", help="fold a tree to N rows")


def main(args: argparse.Namespace) -> int:
    if args.rows < 1:
        raise UsageError(f"--rows must be at least 1, not {args.rows}")
    if args.follow and len(args.traces) > 1:
        raise UsageError("--follow takes one trace")
    if args.journal is not None and not args.json and args.html is None:
        raise UsageError("--journal needs --html or --json, which show what was said")
    for path in filter(None, [*args.traces, args.journal]):
        refuse_to_overwrite("--html", args.html, path)
    if args.follow:
        _present(_follow(args.traces[0]), args)
    else:
        with _no_collection():
            _present(_read(args.traces), args)
    return 0


def _read(paths: Sequence[str]) -> TracedTrees:
    """A file that is named twice, as overlapping patterns do, counts once."""
    distinct = {os.path.realpath(path): path for path in paths}.values()
    traced = TracedTrees()
    for path in distinct:
        traced.begin_file(path if len(distinct) > 1 else "")
        traced.take(read_rows(path))
    return traced


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Every row is kept to the end, so the collector would only walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _present(traced: TracedTrees, args: argparse.Namespace) -> None:
    traced.finish()
    trees = [tree for tree in traced.trees if tree.roots]
    warnings = traced.warnings()
    if args.journal is not None and not add_conversations(trees, read_journal(args.journal)):
        warnings.append(f"{printable(args.journal)} has none of this trace's requests")
    if args.json:
        print(Keys().hide(json.dumps(as_data(trees, traced.lost))))
    elif args.html is not None:
        first, *others = args.traces
        title = os.path.basename(first) + (f" and {len(others):,} more" if others else "")
        _write_privately(args.html, render(trees, title, warnings))
    elif trees:
        show(report_lines(trees, args.rows))
    warn(warnings)


def _write_privately(path: str, page: str) -> None:
    """The page quotes its trace, so it gets the mode that a trace has."""
    opener = functools.partial(os.open, mode=_PRIVATE)
    with open(path, "w", encoding="utf-8", errors="backslashreplace", opener=opener) as file:
        if os.path.isfile(path):
            with contextlib.suppress(PermissionError):  # not every file system has modes
                os.chmod(path, _PRIVATE)
        file.write(page)


def _follow(path: str) -> TracedTrees:
    if not os.path.exists(path) and os.path.isdir(os.path.dirname(path) or "."):
        warn([f"waiting for {printable(path)} to be written"])
        while not os.path.exists(path):
            time.sleep(REDRAW_EVERY)
    screen, traced = Screen(sys.stderr), None
    try:
        while traced is None:
            traced = _follow_until_replaced(path, screen)
    finally:
        screen.clear()
    return traced


def _follow_until_replaced(path: str, screen: Screen) -> TracedTrees | None:
    """Read until the newest run ends. None means that a new run has replaced the file."""
    traced, parser, head, idle_looks = TracedTrees(), Parser(path), b"", 0
    with open(path, "rb", buffering=0) as file:
        while not _replaced(path, file.fileno(), head):
            data = file.read(_CHUNK)
            head += data[: 512 - len(head)]
            traced.take(parser.parse(data))
            if len(data) == _CHUNK:
                continue
            idle_looks = 0 if data or traced.is_under_way() else idle_looks + 1
            if idle_looks == _LAST_LOOKS:
                return traced
            newest = next(
                (tree for tree in reversed(traced.trees) if not tree.has_ended), History()
            )
            silence = max(0, time.time() - os.fstat(file.fileno()).st_mtime)
            screen.draw(newest, newest.now + silence)
            time.sleep(REDRAW_EVERY)
    return None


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
