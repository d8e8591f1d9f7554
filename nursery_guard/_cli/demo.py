"""Count the files and lines in a folder, with one subagent for each subfolder."""

import argparse
import os
import sysconfig
from collections import Counter

import attrs
import trio

from nursery_guard import Limits, Session, SpawnRefusedError, open_session, start_subagent, wait_any
from nursery_guard._cli.common import UsageError, show
from nursery_guard._views.history import History
from nursery_guard._views.text import summary_lines, tree_lines

_GATES = ("breadth", "tree", "depth")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        default=sysconfig.get_path("stdlib"),
        metavar="DIR",
        help="the folder to survey (default: Python's standard library)",
    )
    for gate in _GATES:
        parser.add_argument(f"--{gate}", type=int, metavar="N", help=f"the {gate} limit")


def main(args: argparse.Namespace) -> int:
    given = {gate: getattr(args, gate) for gate in _GATES if getattr(args, gate) is not None}
    try:
        limits = attrs.evolve(Limits(), **given)
        os.scandir(args.folder).close()
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    except OSError as error:
        raise UsageError(f"cannot survey {args.folder!r}: {error.strerror}") from None
    trio.run(_demo, args.folder, limits)
    return 0


async def _demo(folder: str, limits: Limits) -> None:
    history, root = History(), None
    try:
        async with open_session(limits, observers=[history]) as root:
            totals = await survey(root, folder)
    finally:
        if root is not None:
            show([*tree_lines(history, 30), *summary_lines(history)])
            print(f"Slots still held: {root.statistics().live}")
    print(f"Total: {totals['files']} files, {totals['lines']} lines", end="")
    print(f" ({totals['unreadable']} could not be read)" if totals["unreadable"] else "")


async def survey(session: Session, top: str) -> Counter[str]:
    """Hand each subfolder to a subagent, and on a refusal do what its message says."""
    totals: Counter[str] = Counter()
    children = []
    mine = [top]
    while mine:
        for folder in await trio.to_thread.run_sync(_scan, mine.pop(), totals):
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


def _scan(folder: str, totals: Counter[str]) -> list[str]:
    """Count one folder's regular files, and return its subfolders. Links are not followed."""
    subfolders = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    totals["files"] += 1
                    try:
                        totals["lines"] += _count_lines(entry.path)
                    except OSError:
                        totals["unreadable"] += 1
    except OSError:
        totals["unreadable"] += 1
    return sorted(subfolders)


def _count_lines(path: str) -> int:
    lines, last = 0, b"\n"
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            trio.from_thread.check_cancelled()
            lines, last = lines + chunk.count(b"\n"), chunk[-1:]
    return lines + (last != b"\n")
