"""Count the files and lines in a folder, with one subagent for each subfolder."""

import argparse
import os
import sys
import sysconfig
import time
from collections import Counter

import attrs
import trio

from nursery_guard import (
    Capacity,
    Session,
    SessionLocal,
    SpawnRefusedError,
    Subagent,
    open_session,
    spawn_subagent,
    start_subagent,
    wait_any,
)
from nursery_guard._app.cli.common import UsageError, add_config_options, config_from
from nursery_guard._app.cli.watching import add_trace_options, open_observers
from nursery_guard.config import Config

_PULSE_SECONDS = 0.05
_NOT_THE_STANDARD_LIBRARY = frozenset({"site-packages", "__pycache__"})
_SURVEY_ARGUMENTS = ("folder", "config", "breadth", "tree", "depth")

_left_out = SessionLocal[frozenset[str]]("folder names left out", default=frozenset())


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        metavar="DIR",
        help="the folder to survey (default: Python's standard library)",
    )
    parser.add_argument(
        "--deadlock",
        action="store_true",
        help="instead, run a tree that deadlocks under one semaphore and finishes here",
    )
    add_config_options(parser)
    add_trace_options(parser)


def main(args: argparse.Namespace) -> int:
    if args.deadlock:
        if any(getattr(args, name) is not None for name in _SURVEY_ARGUMENTS):
            raise UsageError("--deadlock runs a fixed tree, so it takes no DIR, config or limit")
        trio.run(_compare_supervisors, args)
        return 0
    config = config_from(args)
    folder = sysconfig.get_path("stdlib") if args.folder is None else args.folder
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise UsageError(f"cannot survey {folder!r}: {error.strerror}") from None
    trio.run(_survey_and_report, args, config, folder)
    return 0


async def _compare_supervisors(args: argparse.Namespace) -> None:
    # Imported here, so that the other commands start without them.
    from trio.testing import wait_all_tasks_blocked

    from nursery_guard.testing import NaiveSupervisor, two_parents

    print("Two level-2 parents start together. Each then waits for a level-3 child.")
    print("\nUnder one semaphore with 2 slots:")
    naive = NaiveSupervisor(2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(two_parents, naive.spawn, "root")
        await wait_all_tasks_blocked()  # the scenario has no timer or I/O that could wake a task
        waits = naive.describe_waits()
        nursery.cancel_scope.cancel()
    for wait in waits:
        print(f"  {wait}")
    print("Deadlock: every task is blocked." if waits else "It finished.")

    print("\nUnder nursery_guard with 2 permits, which a parent gives up while it waits:")
    async with (
        open_observers(args, sys.stdout) as observers,
        open_session(id="root", capacity=Capacity(total=2), observers=observers) as root,
    ):
        finished = await two_parents(spawn_subagent, root)
    print(f"Finished: {', '.join(finished)}")


async def _survey_and_report(args: argparse.Namespace, config: Config, folder: str) -> None:
    async with (
        open_observers(args, sys.stdout) as observers,
        config.open_session(observers=observers) as root,
    ):
        if args.folder is None:
            _left_out.set(root, _NOT_THE_STANDARD_LIBRARY)
        totals = await survey(root, folder)
    print(f"Total: {totals['files']} files, {totals['lines']} lines", end="")
    print(f" ({totals['unreadable']} could not be read)" if totals["unreadable"] else "")


async def survey(session: Session, top: str) -> Counter[str]:
    """Hand each subfolder to a subagent, and on a refusal do what its message says."""
    totals: Counter[str] = Counter()
    children = []
    own_work = [top]
    while own_work:
        session.heartbeat()
        subfolders = await trio.to_thread.run_sync(_scan, own_work.pop(), totals, _Pulse(session))
        for folder in subfolders:
            if os.path.basename(folder) in _left_out.get(session.root):
                continue
            child = await _delegate(session, folder)
            if child is None:
                own_work.append(folder)
            else:
                children.append(child)
    for child in children:
        totals += await child.result()
    return totals


async def _delegate(session: Session, folder: str) -> Subagent[Counter[str]] | None:
    """Start a subagent for the folder. Return None if waiting cannot make room for it."""
    while True:
        try:
            return start_subagent(session, survey, folder, name=os.path.basename(folder))
        except SpawnRefusedError as refusal:
            if not refusal.retryable:
                return None
        await wait_any(session.children)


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
