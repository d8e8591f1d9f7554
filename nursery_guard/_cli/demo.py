"""Count the files and lines in a folder, with one subagent for each subfolder."""

import argparse
import os
import sys
import sysconfig
import time
from collections import Counter

import attrs
import trio

from nursery_guard import Session, SpawnRefusedError, start_subagent, wait_any
from nursery_guard._cli.common import UsageError, add_config_options, config_from
from nursery_guard._cli.watching import add_trace_options, open_observers
from nursery_guard.config import Config

_PULSE_SECONDS = 0.05


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        default=sysconfig.get_path("stdlib"),
        metavar="DIR",
        help="the folder to survey (default: Python's standard library)",
    )
    add_config_options(parser)
    add_trace_options(parser)


def main(args: argparse.Namespace) -> int:
    config = config_from(args)
    try:
        os.scandir(args.folder).close()
    except OSError as error:
        raise UsageError(f"cannot survey {args.folder!r}: {error.strerror}") from None
    trio.run(_demo, args, config)
    return 0


async def _demo(args: argparse.Namespace, config: Config) -> None:
    async with (
        open_observers(args, sys.stdout) as observers,
        config.open_session(observers=observers) as root,
    ):
        totals = await survey(root, args.folder)
    print(f"Total: {totals['files']} files, {totals['lines']} lines", end="")
    print(f" ({totals['unreadable']} could not be read)" if totals["unreadable"] else "")


async def survey(session: Session, top: str) -> Counter[str]:
    """Hand each subfolder to a subagent, and on a refusal do what its message says."""
    totals: Counter[str] = Counter()
    children = []
    mine = [top]
    while mine:
        session.heartbeat()
        for folder in await trio.to_thread.run_sync(_scan, mine.pop(), totals, _Pulse(session)):
            while True:
                try:
                    name = os.path.basename(folder)
                    children.append(start_subagent(session, survey, folder, name=name))
                    break
                except SpawnRefusedError as refusal:
                    if not refusal.retryable:
                        mine.append(folder)
                        break
                await wait_any(session.children)
    for child in children:
        totals += await child.result()
    return totals


@attrs.define
class _Pulse:
    """A worker thread's sign of life. Calling into trio costs more than a small file does."""

    session: Session
    last: float = attrs.Factory(time.monotonic)

    def __call__(self) -> None:
        trio.from_thread.check_cancelled()
        if time.monotonic() - self.last >= _PULSE_SECONDS:
            trio.from_thread.run_sync(self.session.heartbeat)
            self.last = time.monotonic()


def _scan(folder: str, totals: Counter[str], pulse: _Pulse) -> list[str]:
    """Count one folder's regular files, and return its subfolders. Links are not followed."""
    subfolders = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                pulse()
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    totals["files"] += 1
                    try:
                        totals["lines"] += _count_lines(entry.path, pulse)
                    except OSError:
                        totals["unreadable"] += 1
    except OSError:
        totals["unreadable"] += 1
    return sorted(subfolders)


def _count_lines(path: str, pulse: _Pulse) -> int:
    lines, last = 0, b"\n"
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            pulse()
            lines, last = lines + chunk.count(b"\n"), chunk[-1:]
    return lines + (last != b"\n")
